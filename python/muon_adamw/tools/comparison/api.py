"""`compare`: checks its arguments, makes the runs and writes the results."""

import math
import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ... import _core
from ...optimizer import AutoMuonAdamW, MuonAdamW
from ...routing.example import preserved_generators
from ..training.devices import resolve_device
from ..training.loop import MAX_GRADIENT_NORM, WARMUP_FRACTION, Loss, Metric
from ..training.progress import StepProgress
from .checks import check_task, fingerprint_task, resume_is_identical, runs_repeat
from .criterion import Criterion
from .folder import PLOT, REPORT, Folder
from .result import Comparison
from .run import named_groups
from .runner import run_all
from .summary import summarise
from .sweep import Grid
from .task import ADAMW, BETAS, HYBRIDS, TUNING_SEED, Task

STEPS = 500
GRID = Grid(lr=(3e-4, 1e-3, 3e-3, 1e-2))


def compare(
    make_model: Callable[[], nn.Module],
    batches: Callable[[str, int], Iterable[Any]],
    loss: Loss,
    *,
    metric: Metric | None = None,
    higher_is_better: bool | None = None,
    optimizer: type[MuonAdamW] = MuonAdamW,
    steps: int = STEPS,
    seeds: int = 3,
    adamw_grid: Grid = GRID,
    muon_grid: Grid = GRID,
    options: Mapping[str, Any] | None = None,
    target_loss: float | None = None,
    eval_batches: int = 16,
    count_tokens: Callable[[Any], int] | None = None,
    device: str | torch.device = "cpu",
    out: str | os.PathLike[str] | None = None,
    name: str = "your model",
    notes: str = "",
    progress: bool = True,
) -> Comparison:
    """Tunes a hybrid and AdamW with equal budgets, then reruns the winners on fresh seeds.

    Args:
        make_model: Builds a new model. The global random generators are seeded before each call.
        batches: Given "train", "validation" or "test" and a seed, returns that split's batches.
        loss: Given the model and a batch, returns the mean loss over that batch.
        metric: Given the model and a batch, returns a mean over that batch, such as the accuracy.
            It takes the loss's place in choosing the best trial and the winner.
        higher_is_better: Which way `metric` is better. It must be given with `metric`.
        optimizer: `MuonAdamW`, built by `from_model`, or `AutoMuonAdamW`, with AdamW's own groups.
        steps: The length of each run.
        seeds: How many times each winner is rerun.
        adamw_grid: Where AdamW's tuning starts.
        muon_grid: Where the hybrid's tuning starts.
        options: Keyword arguments of the hybrid. AdamW gets the same `betas`, `eps` and
            `amsgrad`, and leaves the same parameters without decay.
        target_loss: The loss to race to. By default, the race is to AdamW's final loss or metric.
        eval_batches: The most validation batches, and test batches, to score on.
        count_tokens: Given a batch, returns its size, which is also its weight in a held-out loss.
        device: Where the model and batches are moved to.
        out: A folder for results.json, report.html and loss.svg. Finished runs in it are reused.
        name: The task's name, for the report.
        notes: Anything else that sets this experiment apart, such as the version of the data.
        progress: Whether to show progress on standard error.

    Returns:
        The verdict, the figures behind it and every run. Print it for a summary.
    """
    started = time.perf_counter()
    options = dict(options or {})
    if optimizer not in HYBRIDS.values():
        raise ValueError(f"optimizer must be the class {' or '.join(HYBRIDS)}, not {optimizer!r}")
    grids = {ADAMW: adamw_grid, optimizer.__name__: muon_grid}
    _check_count("steps", steps, least=1)
    _check_count("seeds", seeds, least=2)
    _check_count("eval_batches", eval_batches, least=1)
    _check_choices(grids, options, target_loss)
    if optimizer is AutoMuonAdamW:
        _check_automatic(muon_grid, options)
    device = resolve_device(device)
    criterion = Criterion.of(metric, higher_is_better)
    functions = make_model, batches, loss, count_tokens
    task = Task(*functions, steps, eval_batches, device, options, metric, criterion)
    bar = StepProgress(steps, show=progress)
    with preserved_generators([device]), torch.enable_grad(), bar:
        check_task(task)
        settings = {
            "name": str(name),
            "notes": str(notes),
            "optimizer": optimizer.__name__,
            "metric": None if metric is None else asdict(criterion),
            "seeds": seeds,
            "target_loss": target_loss,
            "adamw_grid": asdict(adamw_grid),
            "muon_grid": asdict(muon_grid),
            **_describe(task),
            **({} if out is None else fingerprint_task(task, seeds)),
        }
        # This also warms both optimizers up, so that no timed run pays for first use.
        # The hybrid goes first, because it checks the options that they share.
        identical = {k: resume_is_identical(task, k, grids[k].centre) for k in reversed(grids)}
        folder = Folder(None if out is None else Path(out), settings)
        runs = folder.finished_runs(bar.report)
        if reused := len(runs):
            bar.report(f"Reusing {reused} finished runs, after repeating one to check the task.")
            if not runs_repeat(task, runs):
                raise folder.refusal(
                    "holds another experiment (a finished run did not repeat, so the model, the "
                    "loss, the metric or count_tokens has changed)"
                )
        else:
            folder.save_results(runs)
        unsettled = run_all(task, grids, seeds, runs, bar, folder.save_results)
    setup_seconds = time.perf_counter() - started - sum(run.total_seconds for run in runs[reused:])
    summary = summarise(runs, target_loss, unsettled, criterion)
    comparison = Comparison(settings, summary, identical, runs, setup_seconds)
    folder.save_results(runs, summary=summary, resume_identical=identical)
    if out is not None:
        from . import chart, report  # matplotlib is slow to import.

        loss_charts = chart.curve_charts(comparison)
        folder.write(PLOT, loss_charts)
        folder.write(REPORT, report.page(comparison, loss_charts))
    return comparison


def _check_count(name: str, count: int, least: int) -> None:
    if not isinstance(count, int) or count < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}")


def _check_choices(grids: dict[str, Grid], options: dict[str, Any], target: float | None) -> None:
    for optimizer, grid in grids.items():
        if not isinstance(grid, Grid):
            raise ValueError(f"{optimizer}'s grid must be like Grid(lr=[1e-3, 3e-3]), not {grid!r}")
    if grids[ADAMW].adamw_lr is not None:
        raise ValueError("AdamW has one learning rate, lr; adamw_lr belongs in muon_grid")
    if swept := sorted(options.keys() & {"lr", "weight_decay", "adamw_lr"}):
        raise ValueError(f"{swept[0]} is tuned, so it belongs in muon_grid and not in options")
    if target is not None and not (isinstance(target, int | float) and math.isfinite(target)):
        raise ValueError(f"target_loss must be a finite number or None, not {target!r}")


def _check_automatic(grid: Grid, options: dict[str, Any]) -> None:
    given = {**options, "adamw_lr": grid.adamw_lr}
    for key in ("adamw_lr", "adamw_weight_decay", "example_inputs"):
        if given.get(key) is not None:
            raise ValueError(
                f"{key} belongs to from_model, and AutoMuonAdamW takes AdamW's groups; leave it "
                "out, or enter MuonAdamW as the optimizer"
            )


def _describe(task: Task) -> dict[str, Any]:
    """What two runs must have in common to belong to one experiment."""
    groups = named_groups(task, task.model(TUNING_SEED))
    if not any(name.startswith("muon") for name in groups):
        raise ValueError(
            "no parameter of this model goes to Muon, so both sides would be AdamW; "
            'print muon_adamw.route(model) to see why, and pass options={"overrides": ...}'
        )
    options, device = {"betas": BETAS, **task.options}, task.device
    cpu = f"{platform.system()} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "steps": task.steps,
        "eval_batches": task.eval_batches,
        "schedule": {"warmup_fraction": WARMUP_FRACTION, "decay": "linear"},
        "max_gradient_norm": MAX_GRADIENT_NORM,
        "options": {key: repr(value) for key, value in options.items()},
        "groups": {name: sum(p.numel() for p in group) for name, group in groups.items()},
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "threads": torch.get_num_threads(),
        "versions": {
            "muon-adamw": _core.__version__,
            "torch": torch.__version__,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
    }
