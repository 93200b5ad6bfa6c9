"""QKClip on transformers' models, against the inputs of their own eager softmax."""

import copy
import gc
import math

import pytest
import torch
import transformers
from attention_models import softmax_maxima, stacked, tokens
from peft import LoraConfig, get_peft_model
from torch.nn.attention.flex_attention import create_block_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from muon_adamw import QKClip

SIZES = {
    **{"vocab_size": 17, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    **{"intermediate_size": 16, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0},
    "use_cache": False,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 8, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4}
FALCON_REASON = (
    "rows of its queries and keys are not known"
    if hasattr(transformers.models.falcon.modeling_falcon, "ALL_ATTENTION_FUNCTIONS")
    else "computes attention in its own way"
)
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
MODELS = {
    "gpt2": ("gpt2", {**NO_DROPOUT, "scale_attn_by_inverse_layer_idx": True}),
    "llama": ("llama", {"attention_bias": True}),
    "llama-grouped": ("llama", GROUPED),
    "qwen2-grouped-biased": ("qwen2", GROUPED),
    "mistral-window": ("mistral", {**GROUPED, "sliding_window": 3}),
    "phi3-fused": ("phi3", GROUPED),
    "bigcode-multi-query": ("gpt_bigcode", NO_DROPOUT),
    "neox-interleaved": ("gpt_neox", {}),
    "deepseek": ("deepseek_v3", {**LATENT, "v_head_dim": 5, "q_lora_rank": 12}),
    "deepseek-lite": ("deepseek_v3", {**LATENT, "v_head_dim": 5, "q_lora_rank": None}),
    "bert": ("bert", {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
}
PADDING = torch.tensor([[1] * 9, [0] * 4 + [1] * 5])


def build(kind, options, attention="eager"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.train()


@pytest.mark.parametrize("padding", [None, PADDING], ids=["full", "padded"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", MODELS)
def test_records_what_softmax_sees_and_changes_no_output(name, attention, padding):
    expected = softmax_maxima(build(*MODELS[name]), tokens(0), attention_mask=padding)
    model = build(*MODELS[name], attention)
    before = model(tokens(0), attention_mask=padding).last_hidden_state
    keys = list(model.state_dict())
    clip = QKClip(model)
    assert torch.equal(model(tokens(0), attention_mask=padding).last_hidden_state, before)
    torch.testing.assert_close(stacked(clip), expected, rtol=1e-5, atol=0)
    assert list(model.state_dict()) == keys


def assert_clips_to_threshold(model, **inputs):
    """Each layer, replayed on its own input, has its hot heads at the threshold."""
    clip = QKClip(model)
    calls = {}
    for name in clip.max_logits:
        model.get_submodule(name).register_forward_pre_hook(
            lambda layer, args, kwargs: calls.setdefault(layer, (args, kwargs)), with_kwargs=True
        )
    model(tokens(0), **inputs)

    def replay():
        return torch.cat(
            [softmax_maxima(layer, *args, **kw) for layer, (args, kw) in calls.items()]
        )

    before = replay()
    clip.threshold = float(before.flatten().quantile(0.5))
    hot = before > clip.threshold
    assert clip.apply() == hot.sum() > 0
    after = replay()
    torch.testing.assert_close(
        after[hot], torch.full_like(after[hot], clip.threshold), rtol=1e-5, atol=0
    )
    assert torch.equal(after[~hot], before[~hot])


@pytest.mark.parametrize("name", MODELS)
def test_hot_heads_land_on_the_threshold_and_others_stay(name):
    assert_clips_to_threshold(build(*MODELS[name]), attention_mask=PADDING)


def test_gpt2_cross_attention():
    model = build("gpt2", {**NO_DROPOUT, "add_cross_attention": True})
    assert_clips_to_threshold(model, encoder_hidden_states=torch.randn(2, 5, 32))


def eager_attention_forward(module, query, key, value, attention_mask, **_):
    """Like GPT-2's before transformers 5.1, it finds its own scale and trims its mask."""
    logits = query @ key.mT / query.shape[3] ** 0.5 / (module.layer_idx + 1)
    logits = logits.where(CAUSAL, -math.inf) + attention_mask[..., : key.shape[2]]
    return logits.softmax(-1) @ value, None


class OlderAttention(torch.nn.Module):
    """It picks its kernel as models do before transformers 5.1."""

    head_dim, layer_idx, is_cross_attention = 8, 2, False
    scale_attn_weights = scale_attn_by_inverse_layer_idx = True

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj = torch.nn.Linear(4, 16), torch.nn.Linear(4, 16)

    def forward(self, x, kernel):
        query, key = (f(x).unflatten(2, (2, 8)).transpose(1, 2) for f in (self.q_proj, self.k_proj))
        if kernel == "eager":
            return eager_attention_forward(self, query, key, key, torch.zeros(1, 1, 9, 10))
        return ALL_ATTENTION_FUNCTIONS[kernel](self, query, key, key, None, scaling=72**-0.5)


@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
def test_the_kernel_look_up_of_older_versions(kernel):
    attention, x = OlderAttention(), torch.randn(2, 9, 4)
    expected = softmax_maxima(attention, x, "eager")
    clip = QKClip(attention)
    attention(x, kernel)
    torch.testing.assert_close(stacked(clip), expected)
    clip.remove()


def test_removing_the_last_clip_leaves_transformers_as_it_was():
    def kernels():
        return eager_attention_forward, ALL_ATTENTION_FUNCTIONS["sdpa"], look_up("sdpa")

    gc.collect()  # Earlier tests' clips.
    llama = build(*MODELS["llama"])
    first, second = QKClip(OlderAttention()), QKClip(llama)
    first.remove()
    llama(tokens(0))
    assert stacked(second).isfinite().all()
    second.remove()
    assert [kernel.__name__ for kernel in kernels()] == [
        "eager_attention_forward",
        *["sdpa_attention_forward"] * 2,
    ]
    assert "__getitem__" not in vars(transformers.AttentionInterface)
    again = QKClip(llama)
    llama(tokens(0))
    assert stacked(again).isfinite().all()


def rows(*sizes_and_powers):
    return torch.cat([torch.full((size,), power) for size, power in sizes_and_powers])


@pytest.mark.parametrize(
    ("name", "powers"),
    [
        ("llama", {"q_proj": rows((8, 0.5)), "k_proj": rows((8, 0.5))}),
        ("qwen2-grouped-biased", {"q_proj": rows((8, 1.0))}),
        ("deepseek", {"q_b_proj": rows((6, 0.5), (4, 1.0)), "kv_b_proj": rows((6, 0.5), (5, 0.0))}),
    ],
)
def test_each_row_gets_its_power_of_gamma_and_nothing_else_changes(name, powers):
    model = build(*MODELS[name])
    old = copy.deepcopy(model.state_dict())
    clip = QKClip(model, threshold=0.01)
    model(tokens(0))
    clip.apply()
    for key, new in model.state_dict().items():
        layer, _, projection = key.rpartition(".")[0].rpartition(".")
        if projection in powers:
            factor = ((0.01 / clip.max_logits[layer])[:, None] ** powers[projection]).flatten()
            expected = old[key] * (factor[:, None] if new.ndim == 2 else factor)
            torch.testing.assert_close(new, expected, rtol=1e-6, atol=0)
        else:
            assert torch.equal(new, old[key]), key


def checkpoint_activations(model, reentrant):
    """Python 3.10 gets a release of transformers that has only the older name."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    model = build(*MODELS["llama-grouped"])
    expected = softmax_maxima(model, tokens(0))
    checkpoint_activations(model, reentrant)
    clip = QKClip(model)
    model(tokens(0)).last_hidden_state.sum().backward()
    torch.testing.assert_close(stacked(clip), expected)


def test_a_checkpointed_model_compiles_into_one_graph():
    model = build(*MODELS["gpt2"])
    expected = softmax_maxima(model, tokens(0))
    checkpoint_activations(model, reentrant=False)
    model.disable_input_require_grads()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    clip = QKClip(compiled)
    compiled(tokens(0)).last_hidden_state.sum().backward()
    torch.testing.assert_close(stacked(clip), expected)


POSITIONS = torch.arange(9)
CAUSAL = POSITIONS[:, None] >= POSITIONS
SAME_DOCUMENT = (POSITIONS[:, None] < 4) == (POSITIONS < 4)
KERNEL_CALLS = {
    "causal": ("flash_attention_2", None, {}, CAUSAL),
    "two-way": ("flash_attention_2", None, {"is_causal": False}, CAUSAL | True),
    "window": ("flash_attention_2", None, {"sliding_window": 2}, CAUSAL.triu(-1)),
    "padding": ("flash_attention_2", POSITIONS[None] < 4, {}, CAUSAL & (POSITIONS[:, None] < 4)),
    "packed-by-bounds": (
        *("flash_attention_2", None, {"cu_seq_lens_q": torch.tensor([0, 4, 9], dtype=torch.int32)}),
        CAUSAL & SAME_DOCUMENT,
    ),
    "packed-by-positions": (
        *("flash_attention_2", None, {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])}),
        CAUSAL & SAME_DOCUMENT,
    ),
    "flex": (
        "flex_attention",
        create_block_mask(lambda b, h, q, k: SAME_DOCUMENT[q, k], 1, None, 9, 9, device="cpu"),
        *({}, SAME_DOCUMENT),
    ),
}


def look_up(kernel):
    if hasattr(ALL_ATTENTION_FUNCTIONS, "get_interface"):
        return ALL_ATTENTION_FUNCTIONS.get_interface(kernel, None)
    return ALL_ATTENTION_FUNCTIONS[kernel]


@pytest.mark.parametrize("name", KERNEL_CALLS)
def test_masks_in_the_form_that_gpu_kernels_take(name, monkeypatch):
    kernel, mask, options, allowed = KERNEL_CALLS[name]
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, kernel, lambda *_, **__: None)
    monkeypatch.setattr("muon_adamw.qk_clip.recording._FLEX_MASK_ROWS", 4)
    model = build(*MODELS["llama"])
    clip = QKClip(model)
    for _ in range(10):
        query, key = torch.randn(2, 1, 4, 9, 8)
        attend = look_up(kernel)
        attend(model.layers[0].self_attn, query, key, key, mask, scaling=0.5, **options)
        expected = (0.5 * query @ key.mT).where(allowed, -math.inf).amax((0, 2, 3))
        torch.testing.assert_close(stacked(clip)[0], expected)
        clip.apply()


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("qwen3", GROUPED, "normalises its queries or keys .`q_norm`"),
        ("olmo2", {}, "normalises its queries or keys"),
        ("olmo", {"clip_qkv": 8.0}, "clamps"),
        ("gpt2", {"reorder_and_upcast_attn": True}, 'attn_implementation="sdpa"'),
        ("bloom", {}, "computes attention in its own way"),
        ("falcon", {}, FALCON_REASON),
        ("diffllama", {}, "may stand between"),
    ],
)
def test_a_model_that_cannot_be_clipped_is_refused(kind, options, cause):
    with pytest.raises(ValueError, match=f"QKClip cannot clip '.+' .*{cause}.*layouts="):
        QKClip(build(kind, options))


@pytest.mark.parametrize(
    ("target", "cause"), [("q_proj", "adapter"), ("v_proj", "no attention layer with trainable")]
)
def test_lora_never_rescales_the_frozen_base(target, cause):
    model = get_peft_model(build(*MODELS["llama"]), LoraConfig(target_modules=[target]))
    with pytest.raises(ValueError, match=cause):
        QKClip(model)
