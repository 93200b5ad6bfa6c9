"""QKClip in a training loop, on its explicit interface and on nn.MultiheadAttention."""

import copy
import math
import pickle

import pytest
import torch
from attention_models import Attention, Block, TinyModel, clip_of, softmax_maxima, stacked, tokens
from torch import nn

from muon_adamw import QKClip, QKLayout, record_logits
from muon_adamw.qk_clip import HeadRows


def same_weights(model, other):
    return all(map(torch.equal, model.parameters(), other.parameters()))


def test_maxima_cover_all_micro_batches_and_start_anew_after_apply():
    model = TinyModel()
    clip = clip_of(model, math.inf)
    each = torch.stack([softmax_maxima(model, tokens(seed)) for seed in range(3)])
    for seed in range(3):
        model(tokens(seed)).backward()
    torch.testing.assert_close(stacked(clip), each.amax(0))
    assert clip.apply() == 0
    assert list(clip.max_logits) == ["blocks.0.attention", "blocks.1.attention"]
    torch.testing.assert_close(stacked(clip), each.amax(0))
    model(tokens(0))
    torch.testing.assert_close(stacked(clip), each[0])
    assert same_weights(model, TinyModel())


def test_one_recording_clips_once():
    model = TinyModel()
    clip = clip_of(model)
    model(tokens(0))
    assert clip.apply() > 0
    assert clip.apply() == 0


def test_evaluation_is_not_recorded():
    model = TinyModel()
    clip = clip_of(model)
    with torch.no_grad():
        model(tokens(0))
    model.eval()(tokens(0))
    with pytest.warns(UserWarning, match="seen no logits"):
        clip.apply()
    assert stacked(clip).isneginf().all()


def test_training_in_eval_mode_is_an_error():
    model = TinyModel().eval()
    clip = clip_of(model)
    model(tokens(0)).backward()
    with pytest.raises(RuntimeError, match=r"'blocks.0.attention' trains.*model.train\(\)"):
        clip.apply()


def test_attach_is_apply_after_each_step():
    attached, by_hand = TinyModel(), TinyModel()
    optimizers = [torch.optim.AdamW(model.parameters()) for model in (attached, by_hand)]
    clip_of(attached).attach(optimizers[0]).attach(optimizers[0])
    clip = clip_of(by_hand)
    for seed in range(2):
        for model, optimizer in zip((attached, by_hand), optimizers, strict=True):
            optimizer.zero_grad()
            model(tokens(seed)).backward()
            optimizer.step()
        assert clip.apply() > 0
    assert same_weights(attached, by_hand)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_grad_scaler_skips_clips_nothing(fused):
    model = TinyModel()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    clip_of(model).attach(optimizer)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(tokens(0))).backward()
    model.head.bias.grad[0] = math.inf
    scaler.step(optimizer)
    assert same_weights(model, TinyModel())


def test_attach_reaches_through_accelerates_wrapper():
    from accelerate import Accelerator

    model = TinyModel()
    optimizer = Accelerator(cpu=True).prepare(torch.optim.SGD(model.parameters(), lr=0.0))
    clip_of(model).attach(optimizer)
    model(tokens(0)).backward()
    optimizer.step()
    assert softmax_maxima(model, tokens(0))[0].max() == pytest.approx(0.3)


def test_remove_lets_go_of_the_model_and_the_optimizer():
    model = TinyModel()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    clip = clip_of(model).attach(optimizer)
    with pytest.raises(ValueError, match="another QKClip"):
        clip_of(model)
    clip.remove()
    clip_of(model)
    model(tokens(0)).backward()
    optimizer.step()
    assert same_weights(model, TinyModel())
    with pytest.raises(RuntimeError, match="removed"):
        clip.apply()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_of_model_and_clip_works_apart(clone):
    model = TinyModel()
    other, other_clip = clone((model, clip_of(model)))
    other(tokens(0))
    assert other_clip.apply() > 0
    assert same_weights(model, TinyModel())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_alone_can_get_a_clip_of_its_own(clone):
    model = TinyModel()
    clip = clip_of(model)
    other = clone(model)
    other_clip = clip_of(other)
    other(tokens(0))
    assert not stacked(clip).isfinite().any()
    assert other_clip.apply() > 0
    assert same_weights(model, TinyModel())


def test_frozen_layers_are_watched_but_not_changed():
    model = TinyModel()
    model.blocks[0].requires_grad_(False)
    clip = clip_of(model, 0.01)
    model(tokens(0))
    assert clip.apply() == 3
    assert stacked(clip).isfinite().all()
    assert same_weights(model.blocks[0], TinyModel().blocks[0])


def test_a_model_built_on_the_meta_device():
    with torch.device("meta"):
        model = TinyModel()
        clip = clip_of(model)
    model.to_empty(device="cpu").load_state_dict(TinyModel().state_dict())
    model(tokens(0))
    assert clip.apply() > 0


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("masks", ["none", "boolean", "per-head", "unbatched"])
def test_multihead_attention(batch_first, masks):
    torch.manual_seed(0)
    attention = nn.MultiheadAttention(12, 3, batch_first=batch_first)
    nn.init.normal_(attention.in_proj_bias)
    inputs = torch.randn(5, 12) if masks == "unbatched" else torch.randn(5, 5, 12)
    options = {
        "boolean": {"attn_mask": torch.eye(5).bool(), "key_padding_mask": torch.eye(5).bool()},
        "per-head": {"attn_mask": torch.where(torch.rand(15, 5, 5) < 0.5, -1e9, 0.0)},
    }.get(masks, {})

    def reference():
        """The module's own logits: its functional form hides the softmax from a function mode."""
        seen = []
        with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(nn.functional, "softmax", lambda x, **_: seen.append(x) or x)
            attention(inputs, 2 * inputs, inputs, **options)
        return seen[0].unflatten(0, (-1, 3)).amax((0, 2, 3))

    before = reference()
    clip = QKClip(attention, threshold=float(before.median()))
    attention(inputs, 2 * inputs, inputs, **options)
    clip.apply()
    torch.testing.assert_close(stacked(clip)[0], before)
    torch.testing.assert_close(reference(), before.clamp(max=clip.threshold))


def test_layouts_can_leave_layers_out():
    model = nn.ModuleList([Block(), nn.TransformerEncoderLayer(8, 2, 8)])
    with pytest.raises(ValueError, match=r"'0.attention'.*layouts=\{Attention: None\}"):
        QKClip(model)
    assert list(QKClip(model, layouts={Block: None}).max_logits) == ["1.self_attn"]


@pytest.mark.parametrize("threshold", [0, -1.0, math.nan, "100", None])
def test_a_bad_threshold_is_refused(threshold):
    with pytest.raises((ValueError, TypeError), match="threshold must be"):
        clip_of(TinyModel(), threshold)


@pytest.mark.parametrize(
    ("layouts", "cause"),
    [
        ({nn.Conv1d: None}, "no such module"),
        ({"blocks.0": None}, "maps a module class"),
        ({Attention: None}, "found no attention layer"),
        ({Attention: lambda m: m.qkv}, "must return a QKLayout"),
        ({Attention: lambda m: QKLayout.fused(m.qkv, heads=4, head_dim=5)}, "does not hold"),
        ({Attention: lambda m: QKLayout.fused(m.qkv, heads=3, head_dim=4)}, "does not divide"),
        ({Attention: lambda m: QKLayout.separate(m.out, m.out, head_dim=5)}, "rescaled twice"),
        ({Attention: lambda m: QKLayout(3, 5, (HeadRows(m.out, 1, 5, 5, 1.0),))}, "outside"),
    ],
)
def test_a_bad_layout_is_refused_and_leaves_the_model_free(layouts, cause):
    model = TinyModel()
    with pytest.raises((ValueError, TypeError), match=cause):
        QKClip(model, layouts=layouts)
    clip_of(model)


def test_partly_frozen_or_parametrized_projections_are_refused():
    frozen, parametrized = TinyModel(), TinyModel()
    frozen.blocks[1].attention.qkv.bias.requires_grad_(False)
    with pytest.raises(ValueError, match="are frozen"):
        clip_of(frozen)
    nn.utils.parametrizations.weight_norm(parametrized.blocks[1].attention.qkv)
    with pytest.raises(ValueError, match="parametrization"):
        clip_of(parametrized)


def test_swapped_axes_are_an_error():
    attention = Attention()
    clip_of(attention)
    query = torch.ones(2, 7, 3, 5)
    with pytest.raises(ValueError, match=r"\(batch, 3, positions, 5\).*\(2, 7, 3, 5\)"):
        record_logits(attention, query, query)
