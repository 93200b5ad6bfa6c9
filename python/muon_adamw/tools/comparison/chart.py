"""The report's charts, as SVG."""

import io
import math
from collections.abc import Callable

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from .result import Comparison
from .run import Point
from .task import ADAMW

# Of AdamW, and of the hybrid.
_LINES = (("#c75300", "dashed"), ("#0969da", "solid"))
# The same look whatever the user has set up for their own plots, with text that stays text.
_styled = style.context(["default", {"svg.fonttype": "none", "font.size": 9, "grid.alpha": 0.3}])


@_styled
def loss_charts(comparison: Comparison) -> str:
    """Held-out loss against tokens and against time, side by side."""
    target = comparison.settings["target_loss"]
    if target is None and (adamw := comparison.summary.standings[ADAMW].loss):
        target = adamw.mean
    figure = Figure(figsize=(9.6, 3.1), layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2)
    by_tokens.set(title="Held-out loss against tokens", xlabel="tokens")
    by_tokens.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.set(title="Held-out loss against wall-clock time", xlabel="seconds of training")
    for axes in (by_tokens, by_time) if target is not None else ():
        axes.axhline(target, color="grey", linestyle="dotted", label="target")
    _plot(by_tokens, comparison, "tokens", lambda point: point.loss)
    _plot(by_time, comparison, "seconds", lambda point: point.loss)
    return _as_svg(figure)


@_styled
def update_chart(comparison: Comparison, group: str, numel: int) -> str:
    figure = Figure(figsize=(4.7, 3.1), layout="constrained")
    axes = figure.add_subplot(title=f"{group}: {numel:,} parameters", xlabel="step", yscale="log")
    _plot(axes, comparison, "step", lambda point: point.update_ratios.get(group) or math.nan)
    return _as_svg(figure)


def _plot(axes: Axes, comparison: Comparison, x: str, y: Callable[[Point], float]) -> None:
    """A line for each final run, against the field `x` of its points."""
    for name, (colour, dashes) in zip(comparison.summary.standings, _LINES, strict=True):
        for run in comparison.finals(name):
            xs, ys = [getattr(point, x) for point in run.curve], list(map(y, run.curve))
            (line,) = axes.plot(xs, ys, color=colour, linestyle=dashes, linewidth=1, marker=".")
        line.set_label(name)
    axes.set_xlim(left=0)
    axes.grid()
    axes.legend()


def _as_svg(figure: Figure) -> str:
    """Without the XML prolog, so that it can stand in a page as well as alone."""
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata={"Creator": None, "Date": None})
    return file.getvalue()[file.getvalue().index("<svg") :]
