"""`muon-adamw compare`: a fair comparison of a hybrid optimizer and AdamW."""

import argparse
import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...optimizer import AutoMuonAdamW, MuonAdamW
from ..comparison import Grid, compare
from ..comparison.api import GRID, STEPS
from ..comparison.folder import REPORT
from ..comparison.task import HYBRIDS
from ..training.model import ByteGPT, next_byte_loss
from ..training.text import Text
from .errors import printable
from .loader import load_function

_QUICK_DIVISOR = 5


def run(arguments: argparse.Namespace) -> None:
    if arguments.task and arguments.text:
        raise ValueError(f"--text is for the built-in model; {arguments.task} brings its own data")
    chosen = HYBRIDS.get(arguments.optimizer)
    if arguments.task:
        keywords = _users_task(arguments.task, arguments.quick)
        keywords.update({"optimizer": chosen} if chosen else {})
    else:
        default = MuonAdamW if arguments.separate_rates else AutoMuonAdamW
        keywords = _built_in_task(Text(arguments.text), arguments.quick, chosen or default)
    for name in ("out", "device", "steps", "seeds"):
        if (value := getattr(arguments, name)) is not None:
            keywords[name] = value
    keywords["options"] = {**(keywords.get("options") or {}), **dict(arguments.option)}
    out = Path(keywords.pop("out", None) or "comparison" + "-quick" * arguments.quick)
    grid = keywords.get("muon_grid", GRID)
    if arguments.separate_rates and grid.adamw_lr is None:
        keywords["muon_grid"] = replace(grid, adamw_lr=grid.lr)
    try:
        comparison = compare(**keywords, out=out)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("The same command continues from the finished runs.") from None
    print(f"\n{comparison}")
    print(printable(f"Report: {out / REPORT}"))


def _built_in_task(text: Text, quick: bool, optimizer: type[MuonAdamW]) -> dict[str, Any]:
    layers, width, steps = (2, 64, 200) if quick else (3, 128, STEPS)
    # Each grid is centred on the best learning rate for that size.
    adamw_grid = Grid((5e-3, 0.01, 0.02) if quick else (2e-3, 4e-3, 8e-3))
    muon_grid = Grid((0.015, 0.03, 0.06) if quick else (7e-3, 0.014, 0.028))
    return {
        "make_model": partial(ByteGPT, layers, width),
        "batches": text.batches,
        "loss": next_byte_loss,
        "steps": steps,
        "optimizer": optimizer,
        "adamw_grid": adamw_grid,
        "muon_grid": adamw_grid if optimizer is AutoMuonAdamW else muon_grid,
        "name": f"a {layers}-layer, {width}-wide byte-level GPT on {text.name}",
        "notes": f"{text.size:,} bytes of text with fingerprint {text.fingerprint}",
    }


def _users_task(target: str, quick: bool) -> dict[str, Any]:
    returned = load_function(target)()
    expected = f"{target} must return a dict with make_model, batches and loss"
    if not isinstance(returned, Mapping):
        raise ValueError(f"{expected}, not a {type(returned).__name__}")
    try:
        inspect.signature(compare).bind(**returned)
    except TypeError as error:
        raise ValueError(f"{expected}, and any other arguments of compare: {error}") from error
    keywords = {"name": target, **returned}
    if quick:
        keywords["steps"] = -(-keywords.get("steps", STEPS) // _QUICK_DIVISOR)
    return keywords
