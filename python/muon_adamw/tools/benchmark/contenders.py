"""Optimizers that are set up for the same update on the same gradients."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...optimizer import MuonAdamW
from .workloads import Workload

A, B, C = 3.4445, -4.7750, 2.0315
LR, MOMENTUM, DECAY = 0.01, 0.95, 0.1


@dataclass
class Contender:
    step: Callable[[], object]
    first_matrices: list[Tensor]
    """A view of the first matrix of each weight. All start at zero."""
    optimizer: MuonAdamW | None = None


Builder = Callable[[Workload, list[Tensor]], Contender]


def parameter_for(grad: Tensor) -> Tensor:
    parameter = torch.nn.Parameter(torch.zeros_like(grad))
    parameter.grad = grad
    return parameter


def ours(workload: Workload, grads: list[Tensor], **options: Any) -> Contender:
    params = [parameter_for(grad) for grad in grads]
    by_view, firsts = defaultdict(list), []
    for weight, parameter in zip(workload, params, strict=True):
        by_view[None if weight.view == (1, *weight.shape) else weight.view].append(parameter)
        firsts.append(parameter.detach().reshape(weight.view)[0])
    groups = [{"params": ps, "algorithm": "muon", "muon_shape": v} for v, ps in by_view.items()]
    options = {"lr": LR, "momentum": MOMENTUM, "weight_decay": DECAY} | options
    optimizer = MuonAdamW(groups, **options)
    return Contender(optimizer.step, firsts, optimizer)


def on_matrices(make: Callable[..., Any], workload: Workload, grads: list[Tensor]) -> Contender:
    """For optimizers that take one parameter per matrix."""
    pairs = zip(workload, grads, strict=True)
    stacks = [[parameter_for(m.clone()) for m in grad.view(weight.view)] for weight, grad in pairs]
    params = [parameter for stack in stacks for parameter in stack]
    optimizer = make(params, lr=LR, momentum=MOMENTUM, nesterov=True, weight_decay=DECAY)
    return Contender(optimizer.step, [stack[0].detach() for stack in stacks])


torch_muon = partial(on_matrices, partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw"))
