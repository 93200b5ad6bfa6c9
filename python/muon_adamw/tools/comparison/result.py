"""What `compare` returns, and its tables for the terminal and the page."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from .criterion import LOSS, Criterion
from .run import Run
from .summary import MeanStd, Summary

# The first row is the header.
Rows = list[list[str]]


@dataclass(frozen=True, repr=False)
class Comparison:
    """The outcome of `compare`. Printing it gives the verdict and the main figures.

    Attributes:
        settings: Everything that defines the experiment, with the library versions.
        summary: Its `winner` is an optimizer's name or None, and its `verdict` says why. Its
            `standings` give, by optimizer, the `best` trial, `loss`, `metric`, `tokens_to_target`
            and `seconds_to_target`. Each figure has a `mean` and a `deviation` over the seeds.
        resume_identical: By optimizer, whether a restored copy took the same step, bit for bit.
        runs: Every tuning run and final run, with its curve and times.
        setup_seconds: The time spent outside the runs.
    """

    settings: dict[str, Any]
    summary: Summary
    resume_identical: dict[str, bool]
    runs: list[Run]
    setup_seconds: float

    @property
    def criterion(self) -> Criterion:
        """What chose the best trials and the winner."""
        return Criterion(**self.settings["metric"]) if self.settings["metric"] else LOSS

    @property
    def criteria(self) -> list[Criterion]:
        """All that was measured: the metric, if there is one, and the loss."""
        return list(dict.fromkeys([self.criterion, LOSS]))

    def finals(self, optimizer: str) -> list[Run]:
        """The runs of the best trial on fresh seeds."""
        return [run for run in self.runs if run.is_final and run.optimizer == optimizer]

    def figures(self) -> Rows:
        columns = [self._column(name) for name in self.summary.standings]
        return [
            ["", *self.summary.standings],
            *([row, *(c[row] for c in columns)] for row in columns[0]),
        ]

    def time_shares(self) -> str:
        total = sum(run.total_seconds for run in self.runs)
        training = sum(run.training_seconds for run in self.runs) / total
        evaluation = sum(run.evaluation_seconds for run in self.runs) / total
        return (
            f"{len(self.runs)} runs took {total:.0f} s: training {training:.1%}, "
            f"evaluation {evaluation:.1%}, harness {1 - training - evaluation:.1%}. "
            f"Start-up, checks and saving took {self.setup_seconds:.1f} s more."
        )

    def __repr__(self) -> str:
        header, *rows = self.figures()
        table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for row in rows:
            table.add_row(*row)
        text = io.StringIO()
        console = Console(file=text, width=80, color_system=None, markup=False, force_jupyter=False)
        for part in (table, "", self.summary.verdict, "", self.time_shares()):
            console.print(part)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _column(self, optimizer: str) -> dict[str, str]:
        standing = self.summary.standings[optimizer]
        finals = self.finals(optimizer)
        runs = [run for run in self.runs if run.optimizer == optimizer]
        peaks = [run.peak_memory_bytes for run in finals if run.peak_memory_bytes is not None]

        def per_step(seconds: Callable[[Run], float]) -> str:
            steps = max(1, sum(run.steps for run in finals))
            return f"{1e3 * sum(map(seconds, finals)) / steps:.2f} ms"

        def to_target(spread: MeanStd | None, spec: str) -> str:
            if spread is None:
                return "not reached"
            seeds = f" ({spread.count} of {standing.seeds} seeds)"
            return format(spread, spec) + (seeds if spread.count < standing.seeds else "")

        return {
            "Best trial": str(standing.best),
            "Tuning trials": str(standing.trials),
            **{f"Held-out {c.name}": f"{standing.score(c) or 'diverged'}" for c in self.criteria},
            "Tokens to target": to_target(standing.tokens_to_target, ",.0f"),
            "Seconds to target": to_target(standing.seconds_to_target, ".2f"),
            "Step: data": per_step(lambda run: run.data_seconds),
            "Step: model": per_step(lambda run: run.model_seconds),
            "Step: optimizer": per_step(lambda run: run.optimizer_seconds),
            "Back end": finals[0].backend,
            "Peak memory": format_bytes(max(peaks, default=None)),
            "Optimizer state": format_bytes(max(run.state_bytes for run in finals)),
            "Non-finite steps": str(sum(run.nonfinite_steps for run in runs)),
            "Diverged runs": f"{sum(run.diverged for run in runs)} of {len(runs)}",
            "Step after resume": "identical" if self.resume_identical[optimizer] else "DIFFERENT",
        }


def format_bytes(count: int | None) -> str:
    if count is None:
        return "not measured"
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"
