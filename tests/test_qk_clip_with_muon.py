"""QKClip attached to MuonAdamW: master weights, skipped steps, and a run at too high a rate."""

import copy
import math

import pytest
import torch
from attention_models import TinyModel, clip_of, softmax_maxima, stacked, tokens

from muon_adamw import MuonAdamW


def optimizer_of(model, **options):
    hidden = [p for p in model.blocks.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if p not in set(hidden)]
    groups = [{"params": hidden, "algorithm": "muon"}, {"params": rest, "algorithm": "adamw"}]
    return MuonAdamW(groups, weight_decay=0.0, **options)


def test_logits_grow_without_it_and_stay_bounded_with_it():
    def peaks(threshold):
        model = TinyModel()
        optimizer = optimizer_of(model, lr=0.15)
        clip = clip_of(model, threshold).attach(optimizer)
        history = []
        for step in range(300):
            optimizer.zero_grad()
            # Each sequence repeats itself, which rewards sharp attention.
            model(tokens(step, batch=16, length=6).repeat(1, 3)).backward()
            optimizer.step()
            history.append(stacked(clip).max())
        return torch.stack(history)

    free, clipped = peaks(math.inf), peaks(20.0)
    assert free[-30:].min() > 100
    # These are measured before clipping, so they include one step's growth.
    assert 20 < clipped.max() < 40


def test_master_weights_are_rescaled_without_rounding_and_other_state_stays():
    model = TinyModel().bfloat16()
    optimizer = optimizer_of(model, master_weights=True)
    clip = clip_of(model)
    model(tokens(0)).backward()
    optimizer.step()
    weight = model.blocks[0].attention.qkv.weight
    before = copy.deepcopy(optimizer.state[weight])
    with torch.no_grad():
        weight[0, 0] = before["master_weight"][0, 0] = 3.0
    assert clip.apply(optimizer) > 0
    root = (0.3 / stacked(clip)[0]).clamp(max=1).sqrt().repeat_interleave(5)
    before["master_weight"] *= torch.cat([root, root, torch.ones(15)])[:, None]
    torch.testing.assert_close(optimizer.state[weight], before, rtol=1e-6, atol=0)
    assert torch.equal(weight, optimizer.state[weight]["master_weight"].bfloat16())


@pytest.mark.parametrize("attached", [False, True])
def test_the_next_step_does_not_undo_a_clip_of_half_precision_weights(attached):
    model = TinyModel().bfloat16()
    optimizer = optimizer_of(model, lr=0.0, master_weights=True)
    clip = clip_of(model)
    if attached:
        clip.attach(optimizer)
    model(tokens(0)).backward()
    optimizer.step()
    clip.apply()
    optimizer.step()
    assert softmax_maxima(model, tokens(0))[0].tolist() == pytest.approx([0.3] * 3, rel=0.02)


def test_a_skipped_step_clips_nothing_and_its_logits_are_forgotten():
    model = TinyModel()
    optimizer = optimizer_of(model)
    clip = clip_of(model).attach(optimizer)
    model(tokens(0)).backward()
    model.head.bias.grad[0] = math.nan
    with pytest.warns(Warning, match="skip"):
        optimizer.step()
    assert all(map(torch.equal, model.parameters(), TinyModel().parameters()))
    expected = softmax_maxima(model, tokens(1))
    optimizer.zero_grad()
    model(tokens(1)).backward()
    optimizer.step()
    torch.testing.assert_close(stacked(clip), expected)
    assert softmax_maxima(model, tokens(1))[0].max() < 0.31 < expected[0].max()
