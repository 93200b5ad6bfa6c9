"""With the options of docs/migration.md, MuonAdamW follows each peer and takes over its run."""

import warnings

import muon
import pytest
import timm.optim
import torch
from torch import nn

from muon_adamw import MuonAdamW

STEPS = 20
MATRICES, OTHERS = [(24, 8), (8, 24), (16, 16)], [(16,), (3, 8)]
SHARED = {"lr": 0.02, "weight_decay": 0.05}
ADAM = {"lr": 0.003, "weight_decay": 0.01, "betas": (0.8, 0.99), "eps": 1e-6}
TRIPLE = (2.0, -1.5, 0.5)


def torch_muon(**options):
    return lambda hidden, rest: [
        torch.optim.Muon(hidden, **SHARED, **options),
        torch.optim.AdamW(rest, **ADAM),
    ]


def jordan(hidden, rest):
    groups = [
        {"params": hidden, "use_muon": True, **SHARED},
        {"params": rest, "use_muon": False, **ADAM},
    ]
    return [muon.SingleDeviceMuonWithAuxAdam(groups)]


def jordan_alone(hidden, rest):
    return [muon.SingleDeviceMuon(hidden, **SHARED, momentum=0.9), torch.optim.AdamW(rest, **ADAM)]


def timm_muon(**options):
    # It sends the small tensors to AdamW by itself.
    fallback = ADAM | {"lr": 0.006, "fallback_lr_scale": 0.5, "nesterov": False}
    return lambda hidden, rest: [
        timm.optim.Muon([{"params": hidden}, {"params": rest, **fallback}], **SHARED, **options)
    ]


# A peer, and the options of ours that reproduce it.
PEERS = {
    "torch": (torch_muon(), {"lr_scale": "original"}),
    "torch-rms": (torch_muon(adjust_lr_fn="match_rms_adamw"), {}),
    "torch-custom": (
        torch_muon(momentum=0.8, nesterov=False, ns_coefficients=TRIPLE, ns_steps=7),
        {"lr_scale": "original", "momentum": 0.8, "nesterov": False}
        | {"ns_coefficients": TRIPLE, "ns_steps": 7},
    ),
    "jordan": (jordan, {"lr_scale": "original"}),
    "jordan-alone": (jordan_alone, {"lr_scale": "original", "momentum": 0.9}),
    "timm": (timm_muon(), {"ns_coefficients": "you", "nesterov": False}),
    "timm-spectral": (
        timm_muon(nesterov=True, ns_coefficients="original", adjust_lr_fn="rms_to_rms"),
        {"lr_scale": "spectral"},
    ),
    "timm-unscaled": (
        timm_muon(adjust_lr_fn=None),
        {"lr_scale": "none", "ns_coefficients": "you", "nesterov": False},
    ),
}


def parameters(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [
        [nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]
        for shapes in (MATRICES, OTHERS)
    ]


def ours(hidden, rest, **options):
    groups = [
        {"params": hidden, "algorithm": "muon"},
        {"params": rest, "algorithm": "adamw", **ADAM},
    ]
    return MuonAdamW(groups, **SHARED, **options)


def train(optimizers, sides, steps):
    """Noisy descent on a bowl, so that gradients depend on the weights. Returns the movement."""
    flat = [parameter for side in sides for parameter in side]
    for step in steps:
        generator = torch.Generator().manual_seed(step + 1)
        for parameter in flat:
            parameter.grad = 0.2 * parameter.detach() + torch.randn(
                parameter.shape, generator=generator
            )
        for optimizer in optimizers:
            optimizer.step()
    start = [parameter for side in parameters() for parameter in side]
    return [(now - then).detach().double() for now, then in zip(flat, start, strict=True)]


def run_peer(peer, dtype=torch.float32):
    sides = parameters(dtype)
    return train(peer(*sides), sides, range(STEPS))


@pytest.fixture
def run_unrounded_peer(monkeypatch):
    """Runs a peer's own code in float64: its casts to bfloat16 are turned into no-ops."""

    def run(peer):
        cast = torch.Tensor.to

        def to(tensor, *args, **kwargs):
            return (
                tensor.clone()
                if kwargs.get("dtype") is torch.bfloat16
                else cast(tensor, *args, **kwargs)
            )

        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "to", to)
            patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
            return run_peer(peer, torch.float64)

    return run


def errors(moved, reference):
    pairs = zip(moved, reference, strict=True)
    return torch.stack([(one - other).norm() / other.norm() for one, other in pairs])


def assert_within_the_peers_rounding(moved, peer, unrounded):
    """We are closer to the peer's mathematics than the peer is, and AdamW agrees outright."""
    rounding, error = errors(run_peer(peer), unrounded), errors(moved, unrounded)
    count = len(MATRICES)
    assert (error[:count] < rounding[:count]).all(), (error, rounding)
    assert (rounding[:count] < 0.03).all()
    assert (error[count:] < 1e-4).all()


@pytest.mark.parametrize("name", PEERS)
def test_twenty_steps_follow_the_peer(name, run_unrounded_peer):
    peer, options = PEERS[name]
    sides = parameters()
    moved = train([ours(*sides, **options)], sides, range(STEPS))
    assert_within_the_peers_rounding(moved, peer, run_unrounded_peer(peer))


@pytest.mark.parametrize("name", PEERS)
def test_without_rounding_the_two_are_the_same(name, run_unrounded_peer):
    peer, options = PEERS[name]
    sides = parameters(torch.float64)
    moved = train([ours(*sides, **options, ns_dtype=torch.float64)], sides, range(STEPS))
    # What is left is where each adds its epsilon.
    assert errors(moved, run_unrounded_peer(peer)).max() < 1e-6


@pytest.mark.parametrize("name", PEERS)
def test_a_run_adopted_half_way_stays_on_its_trajectory(name, run_unrounded_peer):
    peer, options = PEERS[name]
    sides = parameters()
    old = peer(*sides)
    train(old, sides, range(STEPS // 2))
    optimizer = ours(*sides, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        adoption = optimizer.adopt_state(*old)
    assert (len(adoption.converted), len(adoption.kept)) == (len(MATRICES), len(OTHERS))
    assert adoption.reset == adoption.untouched == adoption.differences == []
    moved = train([optimizer], sides, range(STEPS // 2, STEPS))
    assert_within_the_peers_rounding(moved, peer, run_unrounded_peer(peer))


def test_the_same_switch_without_adopting_leaves_the_trajectory():
    peer, options = PEERS["torch"]
    sides = parameters()
    train(peer(*sides), sides, range(STEPS // 2))
    moved = train([ours(*sides, **options)], sides, range(STEPS // 2, STEPS))
    assert errors(moved, run_peer(peer)).min() > 0.1
