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
from .options import add_text_and_device, at_least

_QUICK_DIVISOR = 5


def add_parser(subparsers: Any) -> None:
    summary = "tune the hybrid and AdamW with equal budgets, and report which trains better"
    parser = subparsers.add_parser("compare", help=summary, description=summary)
    add = parser.add_argument
    add(
        "task",
        nargs="?",
        metavar="package.module:function",
        help="returns a dict of arguments for muon_adamw.compare (default: a byte-level GPT)",
    )
    add_text_and_device(parser)
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="where results go, and are continued from (default: comparison, or comparison-quick)",
    )
    add(
        "--optimizer",
        choices=HYBRIDS,
        help="what faces AdamW (default: AutoMuonAdamW on the built-in model; MuonAdamW on your "
        "task, or with --separate-rates)",
    )
    add("--quick", action="store_true", help="a smaller GPT, or a fifth of your task's steps")
    add("--steps", type=at_least(1), help="length of each run")
    add("--seeds", type=at_least(2), help="fresh seeds to rerun the winners on (default: 3)")
    add("--separate-rates", action="store_true", help="tune the two learning rates apart")
    parser.set_defaults(run=run)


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
