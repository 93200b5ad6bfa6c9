"""The result of `muon-adamw benchmark`, as Markdown that also reads well in a terminal."""

import io
import platform
import statistics
from collections.abc import Mapping
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ... import _core
from . import timing
from .contest import Outcome


def markdown(
    outcomes: Mapping[str, Outcome],
    left_out: Mapping[str, str],
    device: torch.device,
    options: Mapping[str, Any],
) -> str:
    speedup = statistics.geometric_mean(outcome.speedup for outcome in outcomes.values())
    is_accurate = all(outcome.is_accurate for outcome in outcomes.values())
    toolkit = (
        {"CUDA": torch.version.cuda, "ROCm": torch.version.hip} if device.type == "cuda" else {}
    )
    versions = {"muon-adamw": _core.__version__, **toolkit, "Python": platform.python_version()}
    facts = {
        "Device": timing.machine(device),
        "Versions": ", ".join(f"{name} {each}" for name, each in versions.items() if each),
        "System": f"{platform.system()} {platform.machine()}",
        "Back end": ", ".join(sorted({outcome.backend for outcome in outcomes.values()})),
        "Options": ", ".join(f"`{name}={value!r}`" for name, value in options.items()),
        "Left out": "; ".join(f"{name} ({why})" for name, why in left_out.items()),
        "Accuracy": "within the contract" if is_accurate else "**outside the contract**",
        "Speed-up": f"{speedup:.2f}x in the geometric mean",
    }
    lines = [f"- {name}: {value}" for name, value in facts.items() if value]
    return "\n".join(["", _table(outcomes), "", *lines])


def _table(outcomes: Mapping[str, Outcome]) -> str:
    headers = ("muon-adamw", "torch.optim.Muon", "Speed-up", "Our error", "Its error")
    columns = (Column(header, justify="right") for header in headers)
    table = Table("Workload", *columns, box=box.MARKDOWN)
    for name, outcome in outcomes.items():
        times = (f"{1e3 * each:,.2f} ms" for each in (outcome.seconds, outcome.torch_seconds))
        errors = (f"{each:.2%}" for each in (outcome.error, outcome.torch_error))
        table.add_row(name, *times, f"{outcome.speedup:.2f}x", *errors)
    text = io.StringIO()
    Console(file=text, width=200, color_system=None, force_jupyter=False).print(table)
    return text.getvalue().strip()
