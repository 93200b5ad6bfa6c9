import pytest
import torch
from runs import adamw, assert_same, parameter, train

from muon_adamw import MuonAdamW
from muon_adamw.backends import adamw as adamw_side

SETTINGS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.3}


def parameters(dtype=torch.float32):
    torch.manual_seed(0)
    return [parameter(*shape, dtype=dtype) for shape in [(), (7,), (0, 3), (30, 11), (2, 3, 4)]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("extra", [{}, {"amsgrad": True}, {"maximize": True}], ids=str)
def test_equals_pytorch_adamw_with_its_state_names(device, dtype, extra):
    ours = train(MuonAdamW([adamw(*parameters(dtype))], **SETTINGS, **extra), range(5))
    for fused in (True, False):
        theirs = train(
            torch.optim.AdamW(parameters(dtype), fused=fused, **SETTINGS, **extra), range(5)
        )
        tolerance = {"rtol": 0, "atol": 0} if fused else {}
        torch.testing.assert_close(
            (ours.param_groups[0]["params"], ours.state_dict()["state"]),
            (theirs.param_groups[0]["params"], theirs.state_dict()["state"]),
            check_device=False,
            **tolerance,
        )


def test_a_channels_last_weight_with_a_contiguous_gradient(device):
    weight = parameter(8, 4, 3, 3)
    odd = torch.nn.Parameter(weight.detach().contiguous(memory_format=torch.channels_last))
    train(MuonAdamW([adamw(odd)], **SETTINGS), range(3))
    assert odd.grad.stride() != odd.stride()
    train(torch.optim.AdamW([weight], **SETTINGS), range(3))
    torch.testing.assert_close(odd, weight)


def test_measuring_in_pieces_changes_no_bit(device, monkeypatch):
    monkeypatch.setattr(adamw_side, "_HOST_PIECE", 64)
    monkeypatch.setattr(adamw_side, "_DEVICE_PIECE", 64)
    plain, measured = (
        train(MuonAdamW([adamw(*parameters())], track_updates=track, **SETTINGS), range(3))
        for track in (False, True)
    )
    assert_same(plain.param_groups[0]["params"], measured.param_groups[0]["params"])
    assert_same(plain.state_dict()["state"], measured.state_dict()["state"])
