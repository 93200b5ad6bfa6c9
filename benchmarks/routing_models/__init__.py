"""The models of `routing_heads.py`. Importing a file here adds its models to `CASES`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

# On import, MONAI and torch_geometric use decorators that newer versions of PyTorch have dropped.
for decorator in ("interface", "script"):
    vars(torch.jit).setdefault(decorator, lambda decorated: decorated)


@dataclass
class Case:
    build: Callable[[], nn.Module]
    run: Callable[[nn.Module], object]
    """Calls the model on random input, and returns all its predictions."""
    device: str


CASES: dict[str, Case] = {}


def add(name, build, run, device="meta"):
    """`run` is a function of the model, or the shape of its only input."""
    call = run if callable(run) else lambda model: model(torch.randn(run))
    CASES[name] = Case(build, call, device)


def tokens(*shape, vocabulary=10):
    return torch.randint(vocabulary, shape)
