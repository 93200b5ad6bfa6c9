"""The training loop: one schedule, one clipping rule and one clock for every optimizer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from ...optimizer import MuonAdamW
from .devices import clock, to_device

Loss = Callable[[nn.Module, Any], Tensor]
Metric = Callable[[nn.Module, Any], SupportsFloat]

WARMUP_FRACTION = 0.1
MAX_GRADIENT_NORM = 1.0
_NONFINITE_STEPS_TO_DIVERGE = 10


def lr_factor(step: int, steps: int) -> float:
    """A linear warm-up to 1, then a linear fall towards 0. `step` counts from 0."""
    warmup = max(1, round(WARMUP_FRACTION * steps))
    return min((step + 1) / warmup, (steps - step) / (steps - warmup + 1))


def muon_backends(optimizer: MuonAdamW) -> str:
    """The back end, or back ends, that did the Muon side's work."""
    groups = optimizer.report().groups
    return ", ".join(sorted({str(group.backend) for group in groups if group.algorithm == "muon"}))


@dataclass
class Counters:
    """Totals over the steps so far."""

    steps: int = 0
    nonfinite_steps: int = 0
    nonfinite_in_a_row: int = 0
    model_seconds: float = 0.0
    optimizer_seconds: float = 0.0


class Trainer:
    """Trains `model` for `steps` steps, one call of `step` at a time."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, loss: Loss, steps: int
    ) -> None:
        self.model = model.train()
        self.optimizer = optimizer
        self.loss = loss
        self.steps = steps
        self.device = next(model.parameters()).device
        self.counters = Counters()
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])

    @property
    def diverged(self) -> bool:
        return self.counters.nonfinite_in_a_row >= min(_NONFINITE_STEPS_TO_DIVERGE, self.steps)

    def step(self, batch: Any) -> float:
        """Learns from one batch, unless its loss or gradient is not finite. Returns the loss."""
        start = clock(self.device)
        self.model.zero_grad()
        loss = self.loss(self.model, to_device(batch, self.device))
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM)
        finite = bool(loss.isfinite() & norm.isfinite())
        for group in self.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * lr_factor(self.counters.steps, self.steps)
        middle = clock(self.device)
        if finite:
            self.optimizer.step()
        self.counters.optimizer_seconds += clock(self.device) - middle
        self.counters.model_seconds += middle - start
        self.counters.steps += 1
        self.counters.nonfinite_steps += not finite
        self.counters.nonfinite_in_a_row = 0 if finite else self.counters.nonfinite_in_a_row + 1
        return loss.item()

    @torch.no_grad()
    def evaluate(
        self,
        batches: Iterable[Any],
        size: Callable[[Any], int] = lambda _: 1,
        metric: Metric | None = None,
    ) -> float:
        """The mean loss, or `metric`, over `batches`, each weighted by its `size`."""
        self.model.eval()
        measure = metric or self.loss
        total, count = 0.0, 0
        for batch in batches:
            if weight := int(size(batch)):
                total += weight * float(measure(self.model, to_device(batch, self.device)))
                count += weight
        self.model.train()
        return total / count

    def state_dict(self) -> dict[str, Any]:
        """All that a later step depends on. The count of steps is the place in the schedule."""
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "tally": dict(vars(self.counters)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.counters = Counters(**state["tally"])
