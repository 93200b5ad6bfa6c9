"""Shows a routing's summary in a terminal or a notebook."""

from collections.abc import Iterator
from html import escape
from itertools import groupby
from typing import Any

_HEADINGS = ("parameter", "count", "matrices", "elements", "reason")
_NUMERIC = ("count", "elements")


def as_text(summary: dict[str, Any]) -> str:
    sections = list(_sections(summary))
    every_row = [_HEADINGS, *(row for _, rows in sections for row in rows)]
    widths = [max(map(len, column)) for column in zip(*every_row, strict=True)]

    def line(row: tuple[str, ...]) -> str:
        cells = zip(row, widths, _HEADINGS, strict=True)
        padded = (c.rjust(w) if heading in _NUMERIC else c.ljust(w) for c, w, heading in cells)
        return f"  {'  '.join(padded)}".rstrip()

    lines = [line(_HEADINGS)]
    for title, rows in sections:
        lines += [title, *map(line, rows)]
    return "\n".join([*lines, "", *_footer(summary)])


def as_html(summary: dict[str, Any]) -> str:
    def line(row: tuple[str, ...], tag: str) -> str:
        sides = ("right" if heading in _NUMERIC else "left" for heading in _HEADINGS)
        cells = zip(row, sides, strict=True)
        return "".join(f'<{tag} style="text-align:{s}">{escape(c)}</{tag}>' for c, s in cells)

    lines = [line(_HEADINGS, "th")]
    for title, rows in _sections(summary):
        lines.append(f'<th colspan="{len(_HEADINGS)}" style="text-align:left">{title}</th>')
        lines += [line(row, "td") for row in rows]
    body = "".join(f"<tr>{cells}</tr>" for cells in lines)
    return f"<table>{body}</table><p>{'<br>'.join(map(escape, _footer(summary)))}</p>"


def _sections(summary: dict[str, Any]) -> Iterator[tuple[str, list[tuple[str, ...]]]]:
    for group, members in groupby(summary["rows"], key=lambda row: row["group"]):
        rows = list(members)
        yield f"{group}: {sum(row['numel'] for row in rows):,} elements", list(map(_cells, rows))


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    matrices = " + ".join(
        "{count} of {rows}×{columns}".format(**each).removeprefix("1 of ")
        for each in row["matrices"]
    )
    name, *aliases = (repr(name)[1:-1] for name in row["names"])  # Spells out control characters.
    reason = f"{row['reason']}, tied to {', '.join(aliases)}" if aliases else row["reason"]
    return name, str(row["count"]), matrices, f"{row['numel']:,}", reason


def _footer(summary: dict[str, Any]) -> list[str]:
    muon, adamw = summary["numel"]["muon"], summary["numel"]["adamw"]
    share = muon / max(muon + adamw, 1)
    state, baseline = summary["state_bytes"], summary["adamw_only_state_bytes"]
    lines = [
        f"Muon {muon:,} ({share:.1%}) + AdamW {adamw:,} = {muon + adamw:,} trainable elements",
        f"Optimizer state: {_scaled(state, 'B')} (AdamW alone: {_scaled(baseline, 'B')})",
        f"Newton-Schulz: {_scaled(summary['newton_schulz_flops'], 'FLOP')} a step",
    ]
    if "auto_state_bytes" in summary:
        auto, smallest = (
            _scaled(summary[f"{key}_state_bytes"], "B") for key in ("auto", "smallest")
        )
        lines.insert(
            2, f"With AutoMuonAdamW's defaults: {auto}; at the smallest setting: {smallest}"
        )
    return [*lines, summary["advice"]] if summary["advice"] else lines


def _scaled(amount: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T", "P"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:.3g} E{unit}"
