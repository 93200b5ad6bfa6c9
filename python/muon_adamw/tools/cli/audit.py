"""`muon-adamw audit`: shows how a model would be routed, without loading its weights."""

import argparse
import json
import sys
from contextlib import redirect_stdout

from ...routing import route
from .skeleton import build_skeleton


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "audit",
        help="show which parameters of a model go to Muon and which to AdamW",
        description="Builds MODEL on the meta device and shows where each parameter goes, and why. "
        "It loads no weights and runs no code from a model's repository.",
    )
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a Hugging Face name, a folder, a config.json, or package.module:function",
    )
    parser.add_argument("--per-head", action="store_true", help="cut attention by head")
    parser.add_argument(
        "--override",
        action="append",
        default=[],
        type=_parse_override,
        metavar="GLOB=GROUP",
        help="move parameters, as in '*.proj.weight=adamw'; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    # A model may print while it is built, which must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        model = build_skeleton(arguments.model)
    routing = route(model, overrides=dict(arguments.override), per_head=arguments.per_head)
    name = type(model).__name__
    if arguments.json:
        print(json.dumps({"model": name, **routing.to_dict()}, indent=2))
    else:
        print(f"{name}\n\n{routing}")


def _parse_override(text: str) -> tuple[str, str]:
    glob, equals, group = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form GLOB=GROUP")
    return glob, group
