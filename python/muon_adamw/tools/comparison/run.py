"""One training run, and what is measured in it."""

import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ... import compat
from ...optimizer import MuonAdamW
from ...routing.example import preserved_generators
from ..training.loop import Trainer, muon_backends
from .batches import tensors_in
from .criterion import Criterion
from .memory import PeakMemory
from .sweep import Rank, Trial
from .task import TUNING_SEED, DivergedError, Task

CURVE_POINTS = 12


@dataclass(frozen=True)
class Point:
    """The held-out loss and metric after `step` steps. `seconds` counts training only."""

    step: int
    tokens: int
    seconds: float
    loss: float
    update_ratios: dict[str, float]
    metric: float | None = None


@dataclass
class Run:
    """A tuning run has one point, on validation data. A final run has a curve, on test data."""

    optimizer: str
    trial: Trial
    seed: int
    curve: list[Point] = field(default_factory=list)
    diverged: bool = False
    steps: int = 0
    nonfinite_steps: int = 0
    data_seconds: float = 0.0
    model_seconds: float = 0.0
    optimizer_seconds: float = 0.0
    evaluation_seconds: float = 0.0
    total_seconds: float = 0.0
    peak_memory_bytes: int | None = None
    state_bytes: int = 0
    backend: str = "fused"

    @property
    def is_final(self) -> bool:
        return self.seed != TUNING_SEED

    @property
    def loss(self) -> float:
        return math.inf if self.diverged else self.curve[-1].loss

    @property
    def metric(self) -> float | None:
        return None if self.diverged else self.curve[-1].metric

    def rank(self, criterion: Criterion) -> Rank:
        """Lower is better. The loss breaks ties, which a metric such as accuracy often has."""
        return (math.inf if self.diverged else criterion.sign * criterion.value(self)), self.loss

    @property
    def training_seconds(self) -> float:
        return self.data_seconds + self.model_seconds + self.optimizer_seconds


def train_run(
    task: Task, optimizer: str, trial: Trial, seed: int, on_step: Callable[[], None]
) -> Run:
    """Trains from scratch. Divergence ends the run early, and is recorded."""
    started = time.perf_counter()
    run = Run(optimizer, trial, seed)
    memory = PeakMemory(task.device)
    with memory.watching():
        trainer = task.trainer(optimizer, trial, seed)
    try:
        _trace_curve(task, trainer, run, memory, on_step)
    except DivergedError:
        run.diverged = True
    counters = trainer.counters
    run.steps, run.nonfinite_steps = counters.steps, counters.nonfinite_steps
    run.model_seconds, run.optimizer_seconds = counters.model_seconds, counters.optimizer_seconds
    run.peak_memory_bytes = memory.peak
    run.state_bytes = sum(tensor.nbytes for tensor in tensors_in(trainer.optimizer.state))
    if isinstance(trainer.optimizer, MuonAdamW):
        run.backend = muon_backends(trainer.optimizer)
    # What a reference cycle keeps alive would be freed during the next run, and lower its peak.
    left = [weakref.ref(item) for item in (trainer.optimizer, *trainer.model.modules())]
    del trainer
    if any(reference() is not None for reference in left):
        compat.collect_garbage()
    run.total_seconds = time.perf_counter() - started
    return run


def _trace_curve(
    task: Task, trainer: Trainer, run: Run, memory: PeakMemory, on_step: Callable[[], None]
) -> None:
    held_out = task.held_out["test" if run.is_final else "validation"]
    groups = named_groups(task, trainer.model)
    before = {p: p.detach().to("cpu", copy=True) for group in groups.values() for p in group}
    batches = task.training_batches(run.seed)
    counters = trainer.counters
    tokens = 0

    def train_to(step: int) -> None:
        nonlocal tokens
        while counters.steps < step:
            start = time.perf_counter()
            batch = next(batches)
            run.data_seconds += time.perf_counter() - start
            trainer.step(batch)
            tokens += task.tokens(batch)
            on_step()
            if trainer.diverged:
                raise DivergedError

    points = min(CURVE_POINTS, task.steps) if run.is_final else 1
    for point in range(1, points + 1):
        step = task.steps * point // points
        with memory.watching(own_cpu_bytes=sum(copy.nbytes for copy in before.values())):
            train_to(step - 1)
            for parameter, copy in before.items():
                copy.copy_(parameter.detach())
            train_to(step)
        ratios = _update_ratios(groups, before)
        start = time.perf_counter()
        loss = trainer.evaluate(held_out, task.batch_size)
        metric = None
        if task.metric is not None and math.isfinite(loss):
            # A metric that samples, as in generation, must not change the training that follows.
            with preserved_generators([task.device]):
                metric = trainer.evaluate(held_out, task.batch_size, task.guarded(task.metric))
        run.evaluation_seconds += time.perf_counter() - start
        if not (math.isfinite(loss) and math.isfinite(metric or 0)):
            raise DivergedError
        seconds = run.data_seconds + counters.model_seconds + counters.optimizer_seconds
        run.curve.append(Point(step, tokens, seconds, loss, ratios, metric))


def named_groups(task: Task, model: torch.nn.Module) -> dict[str, list[Tensor]]:
    """The parameters of `muon_decay`, `adamw_no_decay` and so on."""
    groups: dict[str, list[Tensor]] = defaultdict(list)
    for group in task.groups(model):
        groups[group["logical_group"]] += tensors_in(group["params"])
    return dict(groups)


@torch.no_grad()
def _update_ratios(
    groups: dict[str, list[Tensor]], before: dict[Tensor, Tensor]
) -> dict[str, float]:
    """Each group's ‖ΔW‖/‖W‖, in the same way for either optimizer. It overwrites `before`."""
    ratios = {}
    for name, parameters in groups.items():
        weight = math.hypot(*(before[p].norm().item() for p in parameters))
        change = math.hypot(*(before[p].sub_(p.cpu()).norm().item() for p in parameters))
        if weight > 0 and math.isfinite(change / weight):
            ratios[name] = change / weight
    return ratios
