"""One training run, and what is measured in it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from muon_adamw.comparison.batches import tensors_in
from muon_adamw.comparison.memory import PeakMemory
from muon_adamw.comparison.sweep import Trial
from muon_adamw.comparison.task import TUNING_SEED, DivergedError, Task
from muon_adamw.optimizer import MuonAdamW
from muon_adamw.training.loop import Trainer, muon_backends

CURVE_POINTS = 12


@dataclass(frozen=True)
class Point:
    """The held-out loss after `step` steps. `seconds` counts training only."""

    step: int
    tokens: int
    seconds: float
    loss: float
    update_ratios: dict[str, float]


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
    def training_seconds(self) -> float:
        return self.data_seconds + self.model_seconds + self.optimizer_seconds


def perform(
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
    tally = trainer.tally
    run.steps, run.nonfinite_steps = tally.steps, tally.nonfinite_steps
    run.model_seconds, run.optimizer_seconds = tally.model_seconds, tally.optimizer_seconds
    run.peak_memory_bytes = memory.peak
    run.state_bytes = sum(tensor.nbytes for tensor in tensors_in(trainer.optimizer.state))
    if isinstance(trainer.optimizer, MuonAdamW):
        run.backend = muon_backends(trainer.optimizer)
    run.total_seconds = time.perf_counter() - started
    return run


def _trace_curve(
    task: Task, trainer: Trainer, run: Run, memory: PeakMemory, on_step: Callable[[], None]
) -> None:
    held_out = task.held_out["test" if run.is_final else "validation"]
    groups = named_groups(task, trainer.model)
    batches = task.training_batches(run.seed)
    tally = trainer.tally
    tokens = 0

    def train_to(step: int) -> None:
        nonlocal tokens
        while tally.steps < step:
            before = time.perf_counter()
            batch = next(batches)
            run.data_seconds += time.perf_counter() - before
            trainer.step(batch)
            tokens += int(task.count_tokens(batch))
            on_step()
            if trainer.diverged:
                raise DivergedError

    points = min(CURVE_POINTS, task.steps) if run.is_final else 1
    for point in range(1, points + 1):
        step = task.steps * point // points
        with memory.watching():
            train_to(step - 1)
        with _update_ratios(groups) as ratios:
            train_to(step)
        before = time.perf_counter()
        loss = trainer.evaluate(held_out)
        run.evaluation_seconds += time.perf_counter() - before
        if not math.isfinite(loss):
            raise DivergedError
        seconds = run.data_seconds + tally.model_seconds + tally.optimizer_seconds
        run.curve.append(Point(step, tokens, seconds, loss, ratios))


def named_groups(task: Task, model: torch.nn.Module) -> dict[str, list[Tensor]]:
    """The parameters of `muon_decay`, `adamw_no_decay` and so on."""
    groups: dict[str, list[Tensor]] = defaultdict(list)
    for group in task.groups(model):
        groups[group["name"]] += tensors_in(group["params"])
    return dict(groups)


@contextmanager
def _update_ratios(groups: dict[str, list[Tensor]]) -> Iterator[dict[str, float]]:
    """Fills in each group's ‖ΔW‖/‖W‖ over the block, in the same way for either optimizer."""
    before = {name: [p.detach().to("cpu", copy=True) for p in groups[name]] for name in groups}
    ratios: dict[str, float] = {}
    yield ratios
    for name, parameters in groups.items():
        pairs = zip(parameters, before.pop(name), strict=True)
        norms = [
            (old.norm().item(), old.sub_(new.detach().cpu()).norm().item()) for new, old in pairs
        ]
        weight, change = (math.hypot(*column) for column in zip(*norms, strict=True))
        if weight > 0 and math.isfinite(change / weight):
            ratios[name] = change / weight
