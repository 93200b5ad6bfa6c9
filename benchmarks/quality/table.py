"""The results as Markdown."""

from collections import Counter
from collections.abc import Sequence

from muon_adamw.tools.comparison.summary import MeanStd

from .contest import Row
from .contestants import BASELINE
from .task import Scores
from .verdict import Verdict

RATE_NAMES = {-1: "best / 3", 0: "best", 1: "best × 3"}
_LOSSES = (Verdict.WORSE, Verdict.DIVERGED, Verdict.BEHIND)


def report(rows: Sequence[Row], contestants: Sequence[str]) -> str:
    parts = [
        _deciding_scores(rows, contestants),
        *(_tally(rows, contestant) for contestant in contestants),
        _other_scores(rows, contestants),
    ]
    return "\n\n".join(filter(None, parts))


def _deciding_scores(rows: Sequence[Row], contestants: Sequence[str]) -> str:
    lines = [["Task", "Rate", BASELINE, *(cell for c in contestants for cell in (c, "Verdict"))]]
    for row in rows:
        metric = row.task.metric
        line = [*_labels(row, metric, rows), _figure(row.scores[BASELINE], metric)]
        for contestant in contestants:
            verdict = row.verdict(contestant)
            mark = "**" if verdict in _LOSSES else ""
            line += [_figure(row.scores[contestant], metric), f"{mark}{verdict.value}{mark}"]
        lines.append(line)
    return _markdown(lines)


def _other_scores(rows: Sequence[Row], contestants: Sequence[str]) -> str:
    lines = []
    for row in rows:
        finished = [scores for seeds in row.scores.values() for scores in seeds if scores]
        for metric in finished[0] if finished else ():
            if metric != row.task.metric:
                figures = (_figure(seeds, metric) for seeds in row.scores.values())
                lines.append([*_labels(row, metric, rows), *figures])
    return _markdown([["Task", "Rate", BASELINE, *contestants], *lines]) if lines else ""


def _tally(rows: Sequence[Row], contestant: str) -> str:
    def counts(rows: Sequence[Row]) -> str:
        found = Counter(row.verdict(contestant) for row in rows)
        return ", ".join(
            f"{found[verdict]} {verdict.value}" for verdict in Verdict if found[verdict]
        )

    at_best = [row for row in rows if row.offset == 0]
    return (
        f"{contestant} at {BASELINE}'s best rate: {counts(at_best)}. At all rates: {counts(rows)}."
    )


def _labels(row: Row, metric: str, rows: Sequence[Row]) -> list[str]:
    rate = f"{row.lr:.1e}".replace("e-0", "e-")
    task = f"{row.task.title} ({metric})" if row.offset == rows[0].offset else ""
    return [task, f"{rate} (best)" if row.offset == 0 else rate]


def _figure(seeds: Sequence[Scores | None], metric: str) -> str:
    values = [scores[metric] for scores in seeds if scores]
    if len(values) < len(seeds):
        return f"{len(seeds) - len(values)} of {len(seeds)} diverged"
    spread = MeanStd.of(values)
    return format(spread, ".0f" if abs(spread.mean) >= 20 else ".3f")


def _markdown(lines: list[list[str]]) -> str:
    header, *body = lines
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *body))
