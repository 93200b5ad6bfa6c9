"""What adopt_state keeps, converts, resets, reports and refuses."""

import ast
import copy

import pytest
import timm.optim
import torch
from timm.optim.muon import _COEFFICIENTS, zeropower_via_newtonschulz
from torch import nn

from muon_adamw import MuonAdamW

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def build(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Linear(8, 12).to(dtype)


def ours(layer, algorithm="muon", **options):
    groups = [
        {"params": [("weight", layer.weight)], "algorithm": algorithm},
        {"params": [("bias", layer.bias)], "algorithm": "adamw"},
    ]
    return MuonAdamW(groups, **{"lr_scale": "original"} | options)


def step(layer, *optimizers, seed=1):
    torch.manual_seed(seed)
    for parameter in layer.parameters():
        parameter.grad = torch.randn_like(parameter)
    for optimizer in optimizers:
        optimizer.step()
    return optimizers


def torch_pair(layer, **options):
    return step(layer, torch.optim.Muon([layer.weight], **options), torch.optim.AdamW([layer.bias]))


def test_momentum_becomes_the_sum_of_the_gradients_and_is_a_copy():
    layer = build()
    old = torch_pair(layer, momentum=0.8)
    first = layer.weight.grad
    step(layer, *old, seed=2)
    before = copy.deepcopy([optimizer.state_dict()["state"] for optimizer in old])
    optimizer = ours(layer)
    adoption = optimizer.adopt_state(*old)
    momentum = optimizer.state[layer.weight]["momentum_buffer"]
    torch.testing.assert_close(momentum, 0.8 * first + layer.weight.grad)
    torch.testing.assert_close(optimizer.state[layer.bias], old[1].state[layer.bias])
    assert str(adoption).startswith("kept 1: bias\nconverted 1: weight\n")
    assert "was lr=0.001, is 0.0003 (weight; bias)" in adoption.differences
    step(layer, optimizer)
    torch.testing.assert_close([optimizer.state_dict()["state"] for optimizer in old], before)
    ours(layer).load_state_dict(optimizer.state_dict())


def test_plain_adamw_needs_an_explicit_reset():
    layer = build()
    (old,) = step(layer, torch.optim.AdamW(layer.parameters()))
    optimizer = ours(layer)
    with pytest.raises(ValueError, match=r"\(weight\).*reset_muon=True"):
        optimizer.adopt_state(old)
    assert not optimizer.state
    step(layer, optimizer)
    adoption = optimizer.adopt_state(old, reset_muon=True)
    assert (adoption.reset, adoption.kept) == (["weight"], ["bias"])
    step(layer, optimizer, seed=2)
    assert torch.equal(optimizer.state[layer.weight]["momentum_buffer"], layer.weight.grad)
    assert optimizer.state[layer.bias]["step"] == 2


def test_muon_momentum_is_never_read_as_adams():
    layer = build()
    optimizer = ours(layer, "adamw")
    with pytest.warns(UserWarning, match="was on muon, is on adamw"):
        assert optimizer.adopt_state(*torch_pair(layer)).reset == ["weight"]
    assert not optimizer.state[layer.weight]


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"lr_scale": "match_rms_adamw"}, "was lr_scale='original', is 'match_rms_adamw'"),
        ({"ns_coefficients": "polar_express"}, "ns_coefficients='jordan', is 'polar_express'"),
        ({"ns_coefficients": (2, -1.5, 0.5)}, r"is \(2.0, -1.5, 0.5\)"),
        ({"ns_steps": 4}, "was ns_steps=5, is 4"),
        ({"ns_method": "halley"}, "was ns_method='quintic', is 'halley'"),
        ({"ns_coefficients": "cubic5"}, "ns_coefficients='jordan', is 'cubic5'"),
        ({"nesterov": False}, "was nesterov=True, is False"),
        ({"muon_split_sizes": (8, 4)}, "was muon_split_sizes=None"),
        ({"muon_shape": (3, 4, 8)}, r"was muon_shape=None, is \(3, 4, 8\)"),
        ({"muon_transposed": True}, "was muon_transposed=False"),
        ({"normuon_beta2": 0.95}, "was normuon_beta2=None"),
        ({"amsgrad": True}, "was amsgrad=False"),
    ],
)
def test_another_recipe_warns_at_the_callers_line_and_still_steps(options, difference):
    layer = build()
    optimizer = ours(layer, **options)
    with pytest.warns(UserWarning, match=difference) as caught:
        adoption = optimizer.adopt_state(*torch_pair(layer))
    assert caught[0].filename == __file__
    assert adoption.converted == ["weight"]
    step(layer, optimizer)
    assert optimizer.state[layer.bias]["step"] == 2


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({}, "was ns_coefficients='you', is 'jordan'"),
        ({"nesterov": True}, "ran NAdamW"),
        ({"algo": "adamuon"}, "ran AdaMuon"),
        ({"scale_eps": True}, "used scale_eps"),
    ],
)
def test_timms_own_features_are_named(options, difference):
    layer = build()
    with pytest.warns(UserWarning, match=difference):
        ours(layer).adopt_state(*step(layer, timm.optim.Muon(layer.parameters(), **options)))


def test_the_table_that_a_warning_shows_reproduces_timms():
    layer = build(torch.float64)
    options = {"ns_coefficients": "polar_express_safer", "safety_factor": 1.02, "ns_steps": 9}
    old = step(layer, timm.optim.Muon(layer.parameters(), **options))
    with pytest.warns(UserWarning, match="ns_coefficients"):
        shown = ours(layer).adopt_state(*old).differences
    text = next(line for line in shown if "ns_coefficients" in line)
    table = ast.literal_eval(text.partition("=")[2].partition(", is")[0])
    new = ours(layer, ns_coefficients=table, ns_steps=9, ns_dtype=torch.float64, lr_scale="none")
    start = layer.weight.detach().clone()
    new.param_groups[0].update(lr=1.0, weight_decay=0.0)
    step(layer, new)

    expected = zeropower_via_newtonschulz(
        layer.weight.grad, 9, _COEFFICIENTS["polar_express_safer"], 0.0, 1.02, torch.float64
    )
    torch.testing.assert_close(start - layer.weight.detach(), expected)


def test_a_missing_companion_and_a_dropped_parameter_warn():
    layer = build()
    old = torch_pair(layer)
    with pytest.warns(UserWarning, match=r"companion missing\? \(bias\)"):
        assert ours(layer).adopt_state(old[0]).untouched == ["bias"]
    only_bias = MuonAdamW([{"params": [layer.bias], "algorithm": "adamw"}])
    with pytest.warns(UserWarning, match="parameters that this one lacks"):
        only_bias.adopt_state(*step(layer, torch.optim.AdamW(layer.parameters())))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, timm.optim.Muon])
def test_an_optimizer_that_never_stepped_has_nothing_to_give(kind):
    layer = build()
    old = kind(layer.parameters())
    assert ours(layer).adopt_state(old).untouched == ["weight", "bias"]
    assert not old.state


def test_half_precision_state_is_widened():
    layer = build(torch.bfloat16)
    old = torch_pair(layer)
    optimizer = ours(layer, master_weights=True)
    optimizer.adopt_state(*old)
    expected = old[0].state[layer.weight]["momentum_buffer"].float() / 0.05
    torch.testing.assert_close(optimizer.state[layer.weight]["momentum_buffer"], expected)
    step(layer, optimizer)
    assert optimizer.state[layer.bias]["exp_avg"].dtype == torch.float32


def test_a_reset_keeps_the_master_weight_and_can_be_saved_at_once():
    layer = build(torch.bfloat16)
    (old,) = step(layer, ours(layer, "adamw", master_weights=True))
    optimizer, resumed = (ours(layer, master_weights=True) for _ in range(2))
    optimizer.adopt_state(old, reset_muon=True)
    resumed.load_state_dict(optimizer.state_dict())
    state = resumed.state[layer.weight]
    assert torch.equal(state["master_weight"], old.state[layer.weight]["master_weight"])
    assert not state["momentum_buffer"].any()


def test_our_own_state_is_kept_bit_for_bit():
    options = {"master_weights": True, "normuon_beta2": 0.9, "amsgrad": True}
    straight, moved = build(torch.bfloat16), build(torch.bfloat16)
    (reference,) = step(straight, ours(straight, **options))
    optimizer = ours(moved, **options)
    adoption = optimizer.adopt_state(*step(moved, ours(moved, **options)))
    assert (adoption.kept, adoption.differences) == (["weight", "bias"], [])
    step(straight, reference, seed=2)
    step(moved, optimizer, seed=2)
    states = [one.state_dict()["state"] for one in (optimizer, reference)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


class Muon(torch.optim.Optimizer):
    """Someone's own Muon, with the usual name for its state."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.02, "momentum": 0.95})
        self.state[params[0]]["momentum_buffer"] = torch.ones_like(params[0])


def damaged(layer):
    old = torch_pair(layer)
    old[1].state[layer.bias]["exp_avg"] = torch.zeros(1)
    return old


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        (lambda layer: [torch_pair(layer)[1], Muon([layer.weight])], "does not know.*Muon"),
        (lambda layer: step(layer, torch.optim.SGD(layer.parameters(), momentum=0.9)), "SGD"),
        (lambda layer: [torch_pair(layer)[0].state_dict()], "live optimizers, not a dict"),
        (lambda layer: torch_pair(build()), "none of this optimizer's parameters"),
        (lambda layer: torch_pair(layer) * 2, "an earlier optimizer holds"),
        (lambda layer: torch_pair(layer, momentum=1.0), "no matching sum"),
        (lambda layer: [], "needs the old optimizers"),
        (damaged, r"bias: .* no exp_avg of shape \(12,\)"),
    ],
)
def test_a_refusal_changes_nothing(others, cause):
    layer = build()
    (optimizer,) = step(layer, ours(layer), seed=5)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises((TypeError, ValueError), match=cause):
        optimizer.adopt_state(*others(layer))
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)
