"""A fused weight takes the step that its unfused parts would take."""

import pytest
import timm
import torch
from tiny_models import EXPERTS, HEAD_DIM, HEADS, INNER, WIDTH, tiny, tokens
from torch import nn

from muon_adamw import MuonAdamW

# This scale tells (out, in) from (in, out), which the default does not.
OPTIONS = {"lr": 0.02, "ns_dtype": torch.float64, "lr_scale": "spectral"}


def by_head(queries):
    """Queries, key and value, for one key head after another."""
    return lambda w: [
        part.reshape(-1, WIDTH)
        for part in w.view(-1, queries + 2, HEAD_DIM, WIDTH).split([queries, 1, 1], dim=1)
    ]


# Each function cuts a weight into (out, in) matrices as the model's forward pass does.
ATTENTION = [
    ("gpt2", {}, "c_attn.weight", lambda w: w.T.chunk(3)),
    ("phi3", {}, "qkv_proj.weight", lambda w: w.split([48, 24, 24])),
    ("dbrx", {}, "Wqkv.weight", lambda w: w.split([48, 24, 24])),
    ("mpt", {}, "Wqkv.weight", lambda w: w.chunk(3)),
    ("gpt_neox", {}, "query_key_value.weight", by_head(1)),
    ("bloom", {}, "query_key_value.weight", by_head(1)),
    ("falcon", {"multi_query": False}, "query_key_value.weight", by_head(1)),
    ("falcon", {}, "query_key_value.weight", by_head(HEADS)),
    (
        "falcon",
        {"new_decoder_architecture": True, "num_kv_heads": 2},
        "query_key_value.weight",
        by_head(2),
    ),
    ("gpt_bigcode", {}, "c_attn.weight", by_head(HEADS)),
    ("gpt_bigcode", {"multi_query": False}, "c_attn.weight", by_head(1)),
]
OTHERS = [
    ("gpt2", {"add_cross_attention": True}, "crossattention.c_attn.weight", lambda w: w.T.chunk(2)),
    ("gpt2", {}, "c_fc.weight", lambda w: [w.T]),
    (
        "codegen",
        {},
        "qkv_proj.weight",
        lambda w: [p.flatten(0, 1) for p in w.view(4, 3, -1, WIDTH).unbind(1)],
    ),
    ("phi3", {}, "gate_up_proj.weight", lambda w: w.chunk(2)),
    ("mixtral", {}, "gate_up_proj", lambda w: [half for e in w for half in e.chunk(2)]),
    ("mixtral", {}, "down_proj", list),
    (
        "llama4_text",
        {},
        "experts.gate_up_proj",
        lambda w: [half for e in w for half in e.T.chunk(2)],
    ),
    ("gpt_oss", {}, "gate_up_proj", lambda w: [e.T[start::2] for e in w for start in (0, 1)]),
    ("gpt_oss", {}, "down_proj", lambda w: [e.T for e in w]),
    ("dbrx", {}, "w1", lambda w: w.chunk(EXPERTS)),
    ("dbrx", {}, "w2", lambda w: [e.T for e in w.chunk(EXPERTS)]),
    ("deepseek_v3", {}, "kv_b_proj.weight", lambda w: w.split([8, 6] * HEADS)),
    ("deepseek_v3", {}, "q_b_proj.weight", lambda w: w.chunk(HEADS)),
    ("deepseek_v3", {}, "kv_a_proj_with_mqa.weight", lambda w: w.split([10, 4])),
]


def find(model, suffix):
    (found,) = (p for name, p in model.named_parameters() if name.endswith(suffix))
    return found


def assert_steps_like_its_parts(model, suffix, cut, **routing):
    fused = find(model.double(), suffix)
    parts = [nn.Parameter(part.contiguous().clone()) for part in cut(fused.detach())]
    ours = MuonAdamW.from_model(model, **routing, **OPTIONS)
    twin = MuonAdamW([{"params": parts, "algorithm": "muon"}], **OPTIONS)
    for _ in range(2):
        fused.grad = torch.randn_like(fused)
        for part, gradient in zip(parts, cut(fused.grad), strict=True):
            part.grad = gradient.contiguous()
        ours.step()
        twin.step()
    torch.testing.assert_close(list(cut(fused.detach())), parts, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("model_type", "options", "suffix", "cut"), ATTENTION + OTHERS)
def test_transformers_layouts(model_type, options, suffix, cut):
    assert_steps_like_its_parts(tiny(model_type, **options), suffix, cut)


@pytest.mark.parametrize(("model_type", "options", "suffix", "cut"), ATTENTION)
def test_per_head(model_type, options, suffix, cut):
    def heads(weight):
        return [head for part in cut(weight) for head in part.split(HEAD_DIM)]

    assert_steps_like_its_parts(tiny(model_type, **options), suffix, heads, per_head=True)


@pytest.mark.parametrize(("model_type", "options", "suffix", "cut"), ATTENTION)
def test_the_cuts_above_are_the_models_own(model_type, options, suffix, cut):
    """Cached keys must depend on the second part alone, and values on the third."""
    model = tiny(model_type, **options)
    cache = model(tokens(), use_cache=True).past_key_values.layers[0]
    for index, cached in ((1, cache.keys), (2, cache.values)):
        (gradient,) = torch.autograd.grad(
            cached.square().sum(), find(model, suffix), retain_graph=True
        )
        reached = [part.any(dim=1) for part in cut(gradient)]
        assert [bool(rows.all()) for rows in reached] == [at == index for at in range(3)]
        assert [bool(rows.any()) for rows in reached] == [at == index for at in range(3)]


@pytest.mark.parametrize(
    ("layer", "suffix", "cut"),
    [
        (nn.MultiheadAttention(8, 2), "in_proj_weight", lambda w: w.chunk(3)),
        (nn.LSTM(5, 8), "weight_ih_l0", lambda w: w.chunk(4)),
        (nn.GRU(5, 8), "weight_hh_l0", lambda w: w.chunk(3)),
        (nn.Conv2d(8, 6, 3, groups=2), "1.weight", lambda w: w.flatten(1).chunk(2)),
        (timm.layers.Attention(8, 2), "qkv.weight", lambda w: w.chunk(3)),
    ],
)
def test_torch_and_timm_layouts(layer, suffix, cut):
    model = nn.Sequential(nn.Embedding(3, 7), layer, nn.Linear(7, 3))
    assert_steps_like_its_parts(model, suffix, cut)


def test_phi3_trains_as_the_llama_with_its_weights():
    def unfused(model):
        weights = dict(model.state_dict())
        for fused, names, sizes in [
            (
                "self_attn.qkv_proj",
                ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                [48, 24, 24],
            ),
            ("mlp.gate_up_proj", ("mlp.gate_proj", "mlp.up_proj"), INNER),
        ]:
            parts = weights.pop(f"model.layers.0.{fused}.weight").split(sizes)
            weights |= {f"model.layers.0.{n}.weight": p for n, p in zip(names, parts, strict=True)}
        return weights

    phi3, llama = tiny("phi3").double(), tiny("llama", rms_norm_eps=1e-5).double()
    llama.load_state_dict(unfused(phi3))
    for model in (phi3, llama):
        optimizer = MuonAdamW.from_model(model, **OPTIONS)
        model(tokens(), labels=tokens()).loss.backward()
        optimizer.step()
    torch.testing.assert_close(unfused(phi3), dict(llama.state_dict()), rtol=0, atol=1e-8)
