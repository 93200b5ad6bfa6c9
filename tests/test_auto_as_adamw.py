"""Gives `AutoMuonAdamW` the calls with which PyTorch tests its own AdamW."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import settings
from runs import assert_same, snapshot, train
from torch import nn

from muon_adamw import AutoMuonAdamW

# For all other tests, the import would lock torch.backends and replace the hypothesis profile.
PROFILE = settings.get_current_profile_name()
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal import common_optimizers
settings.load_profile(PROFILE)

ADAMW = next(info for info in common_optimizers.optim_db if info.optim_cls is torch.optim.AdamW)
FLAGS = [{}, {"foreach": True}, {"fused": True}]
HIDDEN = {"1.weight"}

REFUSALS = {
    "invalid param type": "pass model.parameters",
    "a param group cannot have duplicate parameters": "given twice",
    "warn on a bare unordered set of params": "a set has no order",
    "duplicate parameters should not occur across param groups either": "given twice",
    "Tensor lr must be 1-element": "lr=.* is invalid",
    "all optimizer params should be with/without names": "name all of them or none",
    "beta1 should be between 0 and 1": r"betas=\(1.0, 0.0\) is invalid",
    "weight_decay should > 0": "weight_decay=-1.0 is invalid",
}
"""AdamW's other errors are limits of its own kernels or bookkeeping. Those calls train here."""


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 8), nn.Linear(8, 3)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", ADAMW.optim_inputs_func("cuda"), ids=lambda case: case.desc)
def test_adamws_settings_give_its_steps_off_muon_and_resume(case, dtype):
    """The list for CUDA is the longest: it adds tensors as `lr` and `betas`."""
    options = case.kwargs | {"capturable": False}
    twin = network(dtype)
    train(torch.optim.AdamW(twin.parameters(), **copy.deepcopy(options)), range(3))
    for flags in FLAGS:
        model, resumed_model = network(dtype), network(dtype)
        optimizer, resumed = (
            AutoMuonAdamW(each.parameters(), model=each, **copy.deepcopy(case.kwargs), **flags)
            for each in (model, resumed_model)
        )
        resumed.load_state_dict(copy.deepcopy(train(optimizer, range(2)).state_dict()))
        resumed_model.load_state_dict(model.state_dict())
        assert_same(snapshot(train(resumed, [2])), snapshot(train(optimizer, [2])))
        for name, start in network(dtype).named_parameters():
            ours, theirs = (each.get_parameter(name) - start for each in (model, twin))
            if name in HIDDEN:
                assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.5
            else:
                torch.testing.assert_close(model.get_parameter(name), twin.get_parameter(name))


@pytest.mark.filterwarnings("ignore:AutoMuonAdamW found no module")
@pytest.mark.parametrize(
    "case",
    [e.optimizer_error_input for e in ADAMW.optim_error_inputs_func("cpu", torch.float32)],
    ids=lambda case: case.desc,
)
def test_adamws_bad_calls_are_refused_with_the_reason_or_train(case):
    model = network()
    params = model.parameters() if case.params is None else copy.deepcopy(case.params)
    if case.desc in REFUSALS:
        with pytest.raises((TypeError, ValueError), match=REFUSALS[case.desc]):
            AutoMuonAdamW(params, **case.kwargs)
        return
    before, _ = snapshot(optimizer := AutoMuonAdamW(params, **case.kwargs))
    after, _ = snapshot(train(optimizer, [0]))
    assert not any(map(torch.equal, before, after))


def test_complex_parameters_in_a_parameter_list_step_as_under_adamw():
    ours = nn.ParameterList([torch.randn(3, dtype=torch.complex64), torch.randn(4)])
    theirs = copy.deepcopy(ours)
    train(AutoMuonAdamW(ours), range(3))
    train(torch.optim.AdamW(theirs), range(3))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
