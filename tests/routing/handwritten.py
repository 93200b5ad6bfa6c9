"""Short ways to write a model by hand, and to read its routing."""

from itertools import pairwise

import torch
from torch import nn


def mlp(*widths, end=()):
    layers = [each for a, b in pairwise(widths) for each in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1], *end)


def model_of(forward=None, /, **members):
    """An instance of a new class with these members, declared in this order."""
    model = type("Model", (nn.Module,), {"forward": forward or (lambda self: None)})()
    for name, member in members.items():
        setattr(model, name, nn.Parameter(member) if torch.is_tensor(member) else member)
    return model


def off_muon(routing):
    """The reason for each matrix on AdamW, by its name without `.weight`."""
    return {
        name.removesuffix(".weight"): found.reason
        for name, found in routing.items()
        if found.algorithm == "adamw" and found.decay
    }
