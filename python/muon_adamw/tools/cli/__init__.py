"""The `muon-adamw` command.

A subcommand is a module whose `add_parser(subparsers)` sets `run`: a function of the parsed
arguments, which raises if it fails.
"""

import argparse
import sys
from collections.abc import Sequence

from . import audit, compare, train
from .errors import describe, printable

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    parser = _build_parser()
    arguments = parser.parse_args(argv)
    if "run" not in arguments:
        parser.print_help()
        return 0
    try:
        arguments.run(arguments)
    except KeyboardInterrupt as interrupt:
        print(printable(f"muon-adamw: interrupted. {interrupt}".strip()), file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if arguments.traceback:
            raise
        print(f"muon-adamw: error: {describe(error)}", file=sys.stderr)
        return 1
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="muon-adamw", description="The hybrid Muon + AdamW optimizer for PyTorch."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for subcommand in (train, compare, audit):
        subcommand.add_parser(subparsers)
    for subparser in subparsers.choices.values():
        subparser.add_argument(
            "--traceback", action="store_true", help="show where an error came from"
        )
    return parser
