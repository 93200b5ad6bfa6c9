"""Trains each task with AdamW and with AutoMuonAdamW, at AdamW's best rate and its neighbours.

Prints a table and draws a chart. Finished runs are kept, so it can be stopped and started again.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import torch

from . import tasks
from .chart import draw
from .contest import OFFSETS, contest
from .contestants import BASELINE, CONTESTANTS, DEFAULT
from .runs import Runs
from .table import report

_FOLDER = Path("target/quality")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add(
        "--tasks",
        nargs="+",
        choices=tasks.NAMES + tasks.ON_REQUEST,
        default=tasks.NAMES,
        metavar="NAME",
        help="%(choices)s",
    )
    rivals = [name for name in CONTESTANTS if name != BASELINE]
    add(
        "--contestants",
        nargs="+",
        choices=rivals,
        default=[DEFAULT],
        metavar="NAME",
        help="%(choices)s",
    )
    add("--seeds", type=int, help="for every task (default: three, or one where a run is costly)")
    add("--best-only", action="store_true", help="leave out the neighbours of AdamW's best rate")
    add("--cache", type=Path, default=_FOLDER / "runs.json", help="default: %(default)s")
    add("--chart", type=Path, default=_FOLDER / "quality.png", help="default: %(default)s")
    add("--threads", type=int, default=1, help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if arguments.threads < 1 or (arguments.seeds is not None and arguments.seeds < 1):
        parser.error("--seeds and --threads must be at least 1")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    torch.set_num_threads(arguments.threads)
    runs = Runs(arguments.cache)
    contestants = list(dict.fromkeys(arguments.contestants))
    offsets = (0,) if arguments.best_only else OFFSETS
    rows = [
        row
        for name in dict.fromkeys(arguments.tasks)
        for row in contest(runs, name, contestants, arguments.seeds, offsets)
    ]
    print(report(rows, contestants))
    draw(rows, contestants, arguments.chart)
    print(f"The chart is in {arguments.chart}.", file=sys.stderr)


if __name__ == "__main__":
    # Subnormal numbers, which the highest rates produce, would slow a run many times over.
    torch.set_flush_denormal(True)
    try:
        main()
    except (ModuleNotFoundError, PackageNotFoundError) as error:
        sys.exit(f"{error}; run `pip install --group benchmark`")
    except FileNotFoundError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command continues from the last finished run.")
