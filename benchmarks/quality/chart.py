"""The results as a picture: a panel for each task, with the score against the learning rate."""

import itertools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .contest import Row
from .contestants import BASELINE
from .table import RATE_NAMES

_COLUMNS = 4
# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
_BASELINE_COLOUR = "#777777"


def draw(rows: Sequence[Row], contestants: Sequence[str], path: Path) -> None:
    panels = [list(group) for _, group in itertools.groupby(rows, lambda row: row.task)]
    colours = {BASELINE: _BASELINE_COLOUR, **dict(zip(contestants, itertools.cycle(_COLOURS)))}
    columns = min(_COLUMNS, len(panels))
    lines = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(2.4 * columns, 6), 2.1 * lines + 0.6), layout="constrained")
    for place, panel in enumerate(panels, start=1):
        _draw_task(figure.add_subplot(lines, columns, place), panel, colours)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside upper center",
        ncols=len(colours),
        frameon=False,
    )
    figure.supxlabel(
        "Learning rate, relative to AdamW's best. Lines are means, and dots are seeds.", size=10
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def _draw_task(axes: Axes, rows: Sequence[Row], colours: dict[str, str]) -> None:
    task = rows[0].task
    for name, colour in colours.items():
        means = []
        for row in rows:
            values = [scores[task.metric] for scores in row.scores[name] if scores]
            axes.plot([row.offset] * len(values), values, ".", color=colour, alpha=0.7)
            diverged = len(values) < len(row.scores[name])
            means.append(math.nan if diverged else statistics.fmean(values))
            if diverged:
                edge = 0.05 if task.higher_is_better else 0.95
                axes.plot(row.offset, edge, "x", color=colour, transform=axes.get_xaxis_transform())
        axes.plot([row.offset for row in rows], means, color=colour, label=name)
    axes.set_title(task.title, size=10)
    axes.set_ylabel(task.metric + (" (higher is better)" if task.higher_is_better else ""), size=9)
    axes.set_xticks(list(RATE_NAMES), list(RATE_NAMES.values()))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
