"""The report: one page with no outside resources. Built as a tree, so that all text is escaped."""

import json
from collections.abc import Callable
from xml.etree.ElementTree import Element, SubElement, tostring

from .chart import Line, chart, side_by_side
from .result import Comparison, Rows, format_bytes
from .run import Point, Run
from .summary import SPREADS_TO_WIN
from .task import ADAMW, HYBRID, OPTIMIZERS

_COLOURS = {ADAMW: "#c75300", HYBRID: "#0969da"}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #24292f; background: white;
       max-width: 940px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; line-height: 1.25 }
h2 { font-size: 1.2rem; margin: 2.2rem 0 .3rem }
.verdict { font-size: 1.1rem; background: #f3f6fa; border-left: 4px solid #57606a; padding: 1rem }
.note { color: #57606a }
.table { overflow-x: auto }
svg { max-width: 100%; height: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums;
        overflow-wrap: normal }
th, td { text-align: left; vertical-align: top; padding: .3rem 1rem .3rem 0;
         border-bottom: 1px solid #e6e8eb }
"""


def page(comparison: Comparison) -> str:
    settings = comparison.settings
    title = f"{HYBRID} against {ADAMW}: {settings['name']}"
    html = Element("html", lang="en")
    head = SubElement(html, "head")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    SubElement(head, "title").text = title
    SubElement(head, "style").text = _STYLE
    body = SubElement(html, "body")
    SubElement(body, "h1").text = title
    SubElement(body, "p", {"class": "verdict"}).text = comparison.summary.verdict
    body.extend(_loss_charts(comparison))

    target = settings["target_loss"]
    _section(
        body,
        "Figures",
        f"Mean ± standard deviation over {settings['seeds']} fresh seeds, on test data. A "
        f"difference counts when it is over {SPREADS_TO_WIN} times the larger deviation. The "
        "target is "
        + ("AdamW's final loss on the same seed." if target is None else f"a loss of {target:g}."),
        comparison.figures(),
    )
    _section(
        body,
        "Size of the updates",
        "‖ΔW‖/‖W‖ of single steps, one line per seed. Groups are named after the hybrid's "
        "routing; under AdamW they hold the same parameters.",
    )
    body.extend(_update_chart(comparison, *group) for group in settings["groups"].items())
    _section(
        body,
        "All runs",
        "Tuning runs are scored on validation data, the others on test data. "
        + comparison.time_shares(),
        _run_rows(comparison),
    )
    rows = [[key, json.dumps(value, ensure_ascii=False)] for key, value in settings.items()]
    _section(body, "Settings", "As in results.json.", [["Name", "Value"], *rows])
    return f"<!DOCTYPE html>\n{tostring(html, 'unicode', method='html')}\n"


def loss_plot(comparison: Comparison) -> str:
    """The page's first two charts, as an image of their own."""
    plot = side_by_side("Held-out loss against tokens and time", _loss_charts(comparison))
    return tostring(plot, "unicode") + "\n"


def _loss_charts(comparison: Comparison) -> list[Element]:
    by_tokens = _lines(comparison, lambda point: (point.tokens, point.loss))
    by_time = _lines(comparison, lambda point: (point.seconds, point.loss))
    target = comparison.settings["target_loss"]
    if target is None and (adamw := comparison.summary.standings[ADAMW].loss):
        target = adamw.mean
    for lines in (by_tokens, by_time):
        end = max((x for line in lines for x, _ in line.points), default=0)
        if target is not None and end:
            lines.append(Line("target", "#8c959f", True, [(0, target), (end, target)]))
    return [
        chart("Held-out loss against tokens", "tokens", by_tokens),
        chart("Held-out loss against wall-clock time", "seconds of training", by_time),
    ]


def _update_chart(comparison: Comparison, group: str, numel: int) -> Element:
    def position(point: Point) -> tuple[float, float] | None:
        ratio = point.update_ratios.get(group)
        return (point.step, ratio) if ratio else None

    return chart(f"{group}: {numel:,} parameters", "step", _lines(comparison, position), log_y=True)


def _lines(
    comparison: Comparison, position: Callable[[Point], tuple[float, float] | None]
) -> list[Line]:
    return [
        Line(name, _COLOURS[name], name == ADAMW, list(filter(None, map(position, run.curve))))
        for name in OPTIMIZERS
        for run in comparison.finals(name)
    ]


def _run_rows(comparison: Comparison) -> Rows:
    def cells(run: Run) -> dict[str, str]:
        is_best = run.trial == comparison.summary.standings[run.optimizer].best
        return {
            "Optimizer": run.optimizer,
            "Stage": f"seed {run.seed}" if run.is_final else "tuning" + " (best)" * is_best,
            "Hyperparameters": str(run.trial),
            "Loss": f"diverged at step {run.steps}" if run.diverged else f"{run.loss:.5g}",
            "Seconds": f"{run.training_seconds:.1f}",
            "Peak memory": format_bytes(run.peak_memory_bytes),
            "Non-finite": str(run.nonfinite_steps),
        }

    def order(run: Run) -> tuple[object, ...]:
        return run.optimizer, run.seed, *vars(run.trial).values()

    rows = [cells(run) for run in sorted(comparison.runs, key=order)]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _section(body: Element, heading: str, note: str, rows: Rows | None = None) -> None:
    SubElement(body, "h2").text = heading
    SubElement(body, "p", {"class": "note"}).text = note
    if rows:
        table = SubElement(SubElement(body, "div", {"class": "table"}), "table")
        for index, row in enumerate(rows):
            line = SubElement(table, "tr")
            for cell in row:
                SubElement(line, "td" if index else "th").text = cell
