"""The report's charts, as SVG."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from .criterion import LOSS, Criterion
from .result import Comparison
from .run import Point, Run
from .task import ADAMW

# Of AdamW, and of the hybrid.
_LINES = (("#c75300", "dashed"), ("#0969da", "solid"))
# Values that span more than this factor get a logarithmic axis.
_LINEAR_SPAN = 5
_WIDE, _HALF = (9.6, 3.1), (4.7, 3.1)
# The same look whatever the user has set up for their own plots, with text that stays text.
_styled = style.context(
    [
        "default",
        {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9, "grid.alpha": 0.3},
    ]
)


@_styled
def curve_charts(comparison: Comparison, criterion: Criterion = LOSS) -> str:
    """The held-out loss or metric against tokens and against time, side by side."""
    figure = Figure(figsize=_WIDE, layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2)
    by_tokens.set(title=f"Held-out {criterion.name} against tokens", xlabel="tokens")
    by_tokens.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(
        title=f"Held-out {criterion.name} against wall-clock time", xlabel="seconds of training"
    )
    for axes, x in ((by_tokens, "tokens"), (by_time, "seconds")):
        if (target := _target(comparison, criterion)) is not None:
            axes.axhline(target, color="grey", linestyle="dotted", label="target")
        _plot_finals(axes, comparison, x, criterion.value)
        _choose_scale(axes, criterion)
    return _as_svg(figure)


@_styled
def learning_rate_chart(comparison: Comparison, criterion: Criterion = LOSS) -> str:
    """The outcome of every tuning run against its learning rate."""
    figure = Figure(figsize=_HALF, layout="constrained")
    title = f"Validation {criterion.name} against learning rate"
    axes = figure.add_subplot(title=title, xlabel="learning rate", xscale="log")
    tuning = [run for run in comparison.runs if not run.is_final]
    rates = [run.trial.lr for run in tuning]
    axes.set_xlim(min(rates) / 1.3, max(rates) * 1.3)
    _set_logarithmic_ticks(axes.xaxis, rates)

    def points(runs: Iterable[Run]) -> tuple[list[float], list[float]]:
        finished = sorted((run for run in runs if not run.diverged), key=lambda run: run.trial.lr)
        return [r.trial.lr for r in finished], [criterion.value(r.curve[-1]) for r in finished]

    failures = {}
    for (name, standing), (colour, dashes) in zip(
        comparison.summary.standings.items(), _LINES, strict=True
    ):
        runs = [run for run in tuning if run.optimizer == name]
        sweep = _longest_sweep(runs)
        axes.plot(*points(sweep), "o", color=colour, linestyle=dashes, markersize=4, label=name)
        others = points(run for run in runs if run not in sweep)
        axes.plot(*others, "o", color=colour, markersize=4, markerfacecolor="none")
        best = points(run for run in runs if run.trial == standing.best)
        axes.plot(*best, "*", color=colour, markersize=11)
        failures[colour] = [run.trial.lr for run in runs if run.diverged]
    _choose_scale(axes, criterion)
    worst_edge = 0.03 if criterion.higher_is_better else 0.97
    for colour, failed in failures.items():
        heights = [worst_edge] * len(failed)
        axes.plot(failed, heights, "x", color=colour, transform=axes.get_xaxis_transform())
    axes.grid()
    axes.legend()
    return _as_svg(figure)


@_styled
def update_chart(comparison: Comparison, group: str, numel: int) -> str:
    figure = Figure(figsize=_HALF, layout="constrained")
    axes = figure.add_subplot(title=f"{group}: {numel:,} parameters", xlabel="step", yscale="log")
    _plot_finals(axes, comparison, "step", lambda point: point.update_ratios.get(group) or math.nan)
    _set_logarithmic_ticks(axes.yaxis, _heights(axes))
    return _as_svg(figure)


def _target(comparison: Comparison, criterion: Criterion) -> float | None:
    """The value that the optimizers raced to, if the race was about this criterion."""
    target: float | None = comparison.settings["target_loss"]
    if comparison.criterion.for_race(target) != criterion:
        return None
    adamw = comparison.summary.standings[ADAMW].score(criterion)
    return adamw.mean if target is None and adamw else target


def _longest_sweep(runs: list[Run]) -> list[Run]:
    """The most runs that differ in nothing but the learning rate."""
    sweeps = defaultdict(list)
    for run in runs:
        sweeps[replace(run.trial, lr=0)].append(run)
    return max(sweeps.values(), key=len)


def _plot_finals(axes: Axes, comparison: Comparison, x: str, y: Callable[[Point], float]) -> None:
    """A line for each final run, against the field `x` of its points."""
    for name, (colour, dashes) in zip(comparison.summary.standings, _LINES, strict=True):
        for run in comparison.finals(name):
            xs, ys = [getattr(point, x) for point in run.curve], list(map(y, run.curve))
            (line,) = axes.plot(xs, ys, color=colour, linestyle=dashes, linewidth=1, marker=".")
        line.set_label(name)
    axes.set_xlim(left=0)
    axes.grid()
    axes.legend()


def _heights(axes: Axes) -> list[float]:
    return [y for line in axes.lines for y in np.ravel(line.get_ydata()) if not math.isnan(y)]


def _choose_scale(axes: Axes, criterion: Criterion) -> None:
    """On a linear axis, a few large values would flatten the small ones, which matter most."""
    values = _heights(axes)
    if values and not criterion.higher_is_better and 0 < _LINEAR_SPAN * min(values) < max(values):
        axes.set(yscale="log", ylabel="logarithmic scale")
        _set_logarithmic_ticks(axes.yaxis, values)


def _set_logarithmic_ticks(axis: Axis, values: list[float]) -> None:
    """Plain numbers, and enough of them however narrow the range."""
    if values and max(values) < 300 * min(values):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _as_svg(figure: Figure) -> str:
    """Without the XML prolog, so that it can stand in a page as well as alone."""
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata={"Creator": None, "Date": None})
    return file.getvalue()[file.getvalue().index("<svg") :]
