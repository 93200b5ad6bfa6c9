"""The step as one operator, so that `torch.compile` needs no graph break for it.

The compiler sees which tensors it reads and writes, and nothing inside. `ns_compile` fuses that.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import setitem
from typing import Any

import torch
from torch import Tensor, nn

from .._groups import Group

instances: weakref.WeakSet[Any] = weakref.WeakSet()
"""Every live optimizer of this package."""

_library = torch.library.Library("muon_adamw", "FRAGMENT")
# The step's checks run on the host each time, so Inductor must not put it into a CUDA graph.
_library.define(
    "step(int optimizer, Tensor(a!)[] params, Tensor[] grads, int[] at, Tensor[] rates) -> ()",
    tags=(torch.Tag.cudagraph_unsafe,),
)


def trace(optimizer: torch.optim.Optimizer, groups: list[Group]) -> bool:
    """Adds the step to the graph being compiled, if it is capturable. Returns whether it is."""
    params = [p for group in groups for p in group["params"]]
    positions = [at for at, p in enumerate(params) if p.grad is not None]
    active = [params[at] for at in positions]
    is_plain = all(type(p) in (Tensor, nn.Parameter) for p in active)
    if not (active and is_plain and all(group.get("capturable") for group in groups)):
        return False
    one = torch.ones((), dtype=torch.float64, device="cpu")
    rates = [g["lr"] if isinstance(g["lr"], Tensor) else one * g["lr"] for g in groups]
    with torch.no_grad():
        torch.ops.muon_adamw.step(id(optimizer), active, [p.grad for p in active], positions, rates)
    return True


def _run(
    key: int, active: list[Tensor], grads: list[Tensor], positions: list[int], rates: list[Tensor]
) -> None:
    """Inside a graph, weights, gradients and rates may have values that are not stored yet."""
    optimizer = next(each for each in instances if id(each) == key)
    groups = optimizer.param_groups
    given = dict(zip(positions, zip(active, grads, strict=True), strict=True))
    with ExitStack() as stack:

        def lend(write: Callable[[Any], None], own: Any, value: Any) -> None:
            stack.callback(write, own)
            write(value)

        for at, p in enumerate(p for group in groups for p in group["params"]):
            weight, grad = given.get(at, (p, None))
            if weight.data_ptr() != p.data_ptr():
                lend(partial(setattr, p, "data"), p.data, weight)
            if grad is not p.grad:
                lend(partial(setattr, p, "grad"), p.grad, grad)
        for group, rate in zip(groups, rates, strict=True):
            if isinstance(lr := group["lr"], Tensor):
                if rate.data_ptr() != lr.data_ptr():
                    lend(partial(setitem, group, "lr"), lr, rate)
            elif rate.item() != lr:
                lend(partial(setitem, group, "lr"), lr, rate.item())
        optimizer._take_step(had_closure=False)


_library.impl("step", _run, "CompositeExplicitAutograd")
_library.impl("step", lambda *_: None, "Meta")
