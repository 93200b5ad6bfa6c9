"""The report: one page with no outside resources."""

import json
from html import escape

from .chart import curve_charts, learning_rate_chart, update_chart
from .result import Comparison, Rows, format_bytes
from .run import Run
from .summary import SPREADS_TO_WIN, describe_target
from .task import ADAMW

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


def page(comparison: Comparison, loss_charts: str) -> str:
    settings = comparison.settings
    title = escape(f"{settings['optimizer']} against {ADAMW}: {settings['name']}")
    target = describe_target(settings["target_loss"], comparison.criterion)
    target += " on the same seed" if settings["target_loss"] is None else ""
    metric_charts = curve_charts(comparison, comparison.criterion) if settings["metric"] else ""
    setting_rows = [[key, json.dumps(value, ensure_ascii=False)] for key, value in settings.items()]
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{_STYLE}</style>
<h1>{title}</h1>
<p class="verdict">{escape(comparison.summary.verdict)}</p>
{metric_charts}{loss_charts}
<h2>Figures</h2>
<p class="note">Mean ± standard deviation over {settings["seeds"]} fresh seeds, on test data.
A difference counts when it is over {SPREADS_TO_WIN} times the larger deviation.
The target is {escape(target)}.</p>
{_table(comparison.figures())}
<h2>Learning rates</h2>
<p class="note">Each point is a tuning run, and the line joins those that differ only in the
learning rate. Hollow points changed something else, such as the weight decay. A star marks the
best trial, and a cross one that diverged.</p>
{"".join(learning_rate_chart(comparison, criterion) for criterion in comparison.criteria)}
<h2>Size of the updates</h2>
<p class="note">‖ΔW‖/‖W‖ of single steps, one line per seed. Groups are named after the hybrid's
routing; under AdamW they hold the same parameters.</p>
{"".join(update_chart(comparison, *group) for group in settings["groups"].items())}
<h2>All runs</h2>
<p class="note">Tuning runs are scored on validation data, the others on test data.
{comparison.time_shares()}</p>
{_table(_run_rows(comparison))}
<h2>Settings</h2>
<p class="note">As in results.json.</p>
{_table([["Name", "Value"], *setting_rows])}
</html>
"""


def _run_rows(comparison: Comparison) -> Rows:
    def cells(run: Run) -> dict[str, str]:
        is_best = run.trial == comparison.summary.standings[run.optimizer].best
        failure = f"diverged at step {run.steps}" if run.diverged else ""
        return {
            "Optimizer": run.optimizer,
            "Stage": f"seed {run.seed}" if run.is_final else "tuning" + " (best)" * is_best,
            "Hyperparameters": str(run.trial),
            **{
                each.name.capitalize(): failure or f"{each.value(run):.5g}"
                for each in comparison.criteria
            },
            "Seconds": f"{run.training_seconds:.1f}",
            "Peak memory": format_bytes(run.peak_memory_bytes),
            "Non-finite": str(run.nonfinite_steps),
        }

    def order(run: Run) -> tuple[object, ...]:
        return run.optimizer, run.seed, *vars(run.trial).values()

    rows = [cells(run) for run in sorted(comparison.runs, key=order)]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _table(rows: Rows) -> str:
    lines = []
    for index, row in enumerate(rows):
        tag = "td" if index else "th"
        lines.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>")
    return f'<div class="table"><table>{"".join(lines)}</table></div>'
