"""Options that `train` and `compare` have in common."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path


def add_text_and_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="text to train on, in any encoding (default: the source of Python's standard library)",
    )
    parser.add_argument("--device", help="such as cuda, cuda:1 or mps (default: cpu)")


def at_least(least: float) -> Callable[[str], float]:
    """An argument type: a finite number of the same type as `least`, and no smaller."""
    kind = "whole number" if isinstance(least, int) else "finite number"

    def parse(text: str) -> float:
        try:
            value = type(least)(text)
        except ValueError:
            value = math.nan
        if not least <= value < math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} is not a {kind} of at least {least:g}")
        return value

    return parse
