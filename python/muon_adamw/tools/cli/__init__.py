"""The `muon-adamw` command.

A subcommand has its options in `parser`, and a module of its own name, whose `run(arguments)`
raises if it fails. That module is imported only then, because it needs PyTorch.
"""

import importlib
import sys
from collections.abc import Sequence

from .errors import describe, printable
from .parser import build_parser

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0
    try:
        importlib.import_module(f".{arguments.command}", __name__).run(arguments)
    except KeyboardInterrupt as interrupt:
        print(printable(f"muon-adamw: interrupted. {interrupt}".strip()), file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if arguments.traceback:
            raise
        print(f"muon-adamw: error: {describe(error)}", file=sys.stderr)
        return 1
    return 0
