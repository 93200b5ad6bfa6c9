"""Small optimizers, and ways to step and compare them."""

import copy

import torch

from muon_adamw import MuonAdamW


def parameter(*shape, dtype=torch.float32):
    return torch.nn.Parameter(torch.randn(shape).to(dtype))


def muon(*params, **options):
    return {"params": list(params), "algorithm": "muon", **options}


def adamw(*params, **options):
    return {"params": list(params), "algorithm": "adamw", **options}


def hybrid(dtype=torch.float32, **options):
    """The same named weights on every call: three for Muon and two for AdamW."""
    torch.manual_seed(1)
    shapes = {"wide": (12, 40), "tall": (40, 12), "twin": (12, 40), "table": (9, 12), "bias": (12,)}
    named = [(name, parameter(*shape, dtype=dtype)) for name, shape in shapes.items()]
    return MuonAdamW([muon(*named[:3]), adamw(*named[3:])], **{"lr": 0.02} | options)


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def give_gradients(optimizer, seed=0):
    generator = torch.Generator("cpu").manual_seed(seed)
    for p in params_of(optimizer):
        p.grad = torch.randn(p.shape, generator=generator, device="cpu").to(p)


def train(optimizer, seeds):
    for seed in seeds:
        give_gradients(optimizer, seed)
        optimizer.step()
    return optimizer


def snapshot(optimizer):
    """The weights and the state."""
    weights = [p.detach().clone() for p in params_of(optimizer)]
    return weights, copy.deepcopy(optimizer.state_dict()["state"])


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def update_of(gradient, **options):
    """The orthogonalised gradient, as a step applies it to a float32 or float64 weight."""
    weight = torch.nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    group = muon(weight, **{"muon_shape": gradient.shape, "lr_scale": "none"} | options)
    MuonAdamW([group], lr=1.0, weight_decay=0.0, momentum=0.0).step()
    return -weight.detach()
