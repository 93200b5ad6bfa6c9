"""One workload of `muon-adamw benchmark`: our step against that of `torch.optim.Muon`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..training.loop import muon_backends
from . import accuracy, contenders, timing, workloads
from .workloads import Workload

_ROUNDS = 3
# A workload takes four steps of each optimizer, and all of them should end in about a minute.
_MOST_SECONDS_A_STEP = 2.5
# The accuracy contract for any input: this factor over the bfloat16 loop's error, or this error.
ERROR_FACTOR, ERROR_FLOOR = 1.1, 0.05


@dataclass(frozen=True)
class Outcome:
    seconds: float
    error: float
    torch_seconds: float
    torch_error: float
    backend: str

    @property
    def speedup(self) -> float:
        return self.torch_seconds / self.seconds

    @property
    def is_accurate(self) -> bool:
        return self.error <= ERROR_FLOOR or self.error <= ERROR_FACTOR * self.torch_error


def is_too_slow(workload: Workload, device: torch.device) -> bool:
    """By the products of `torch.optim.Muon`, which are slow on a CPU without bfloat16."""
    counts = workloads.matrix_counts(workload).items()
    operations = sum(count * m * m * (20 * n + 10 * m) for (m, n), count in counts)
    return operations / timing.product_rate(torch.bfloat16, device) > _MOST_SECONDS_A_STEP


def run(workload: Workload, device: torch.device, options: Mapping[str, Any]) -> Outcome:
    """One matrix of each shape is checked. That first step also warms both optimizers up."""
    grads = workloads.gradients(workload, device)
    ours = contenders.ours(workload, grads, **options)
    theirs = contenders.torch_muon(workload, grads)
    positions = {weight.view[1:]: at for at, weight in enumerate(workload)}.values()
    checked = {at: grads[at].view(workload[at].view)[0] for at in positions}
    exact = {at: accuracy.exact_first_update(grad) for at, grad in checked.items()}
    torch_error = accuracy.first_step_error(theirs, exact)
    if options:
        exact = {at: accuracy.plain_first_update(grad, options) for at, grad in checked.items()}
    error = accuracy.first_step_error(ours, exact)
    seconds = timing.interleaved({"ours": ours.step, "theirs": theirs.step}, _ROUNDS, device)
    assert ours.optimizer
    backend = muon_backends(ours.optimizer)
    if backend == "native":
        backend += f" ({ours.optimizer.report().instruction_set})"
    return Outcome(seconds["ours"], error, seconds["theirs"], torch_error, backend)
