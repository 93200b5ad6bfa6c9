"""Every command's options. Nothing here imports PyTorch, so that `--help` answers at once."""

import argparse
import ast
import math
from collections.abc import Callable
from pathlib import Path

from ..training.config import RunConfig


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="muon-adamw", description="The hybrid Muon + AdamW optimizer for PyTorch."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    commands = [
        ("train", _train, "train a small byte-level GPT with MuonAdamW"),
        ("compare", _compare, "tune the hybrid and AdamW equally, and report which trains better"),
        ("audit", _audit, "show which parameters of a model go to Muon and which to AdamW"),
        ("benchmark", _benchmark, "check and time the step beside torch.optim.Muon"),
    ]
    for name, add_options, summary in commands:
        command = subparsers.add_parser(name, help=summary, description=summary)
        add_options(command)
        command.add_argument(
            "--traceback", action="store_true", help="show where an error came from"
        )
    return parser


def _train(parser: argparse.ArgumentParser) -> None:
    _add_text(parser)
    _add_device(parser)
    add = parser.add_argument
    add("--steps", type=_at_least(1), help=f"length of the run (default: {RunConfig.steps})")
    add("--lr", type=_at_least(0.0), help=f"peak learning rate (default: {RunConfig.lr})")
    add("--weight-decay", type=_at_least(0.0), help=f"(default: {RunConfig.weight_decay})")
    add("--seed", type=_at_least(0), help=f"of weights and data order (default: {RunConfig.seed})")
    add("--checkpoint", type=Path, metavar="FILE", help="save here (default: save nothing)")
    add("--save-every", type=_at_least(1), default=100, metavar="STEPS", help="(default: 100)")
    add(
        "--resume",
        type=Path,
        nargs="?",
        const=True,
        metavar="FILE",
        help="continue from FILE, or from --checkpoint, and keep saving there",
    )


def _compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "task",
        nargs="?",
        metavar="package.module:function",
        help="returns a dict of arguments for muon_adamw.compare (default: a byte-level GPT)",
    )
    _add_text(parser)
    _add_device(parser)
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="where results go, and are continued from (default: comparison, or comparison-quick)",
    )
    add(
        "--optimizer",
        choices=("AutoMuonAdamW", "MuonAdamW"),
        help="what faces AdamW (default: AutoMuonAdamW on the built-in model; MuonAdamW on your "
        "task, or with --separate-rates)",
    )
    _add_option(parser)
    add("--quick", action="store_true", help="a smaller GPT, or a fifth of your task's steps")
    add("--steps", type=_at_least(1), help="length of each run")
    add("--seeds", type=_at_least(2), help="fresh seeds to rerun the winners on (default: 3)")
    add("--separate-rates", action="store_true", help="tune the two learning rates apart")


def _audit(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The model is built on the meta device. No weights are loaded, and no code from a model's "
        "repository is run."
    )
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a Hugging Face name, a folder or a config.json (of transformers, diffusers or timm), "
        "torchvision:NAME, or package.module:function",
    )
    add("--subfolder", metavar="NAME", help="a part of a diffusers pipeline, such as vae")
    add("--per-head", action="store_true", help="cut attention by head")
    add(
        "--override",
        action="append",
        default=[],
        type=_parse_override,
        metavar="GLOB=GROUP",
        help="move parameters, as in '*.proj.weight=adamw'; may be repeated",
    )
    add("--json", action="store_true", help="print JSON instead of a table")


def _benchmark(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It takes about a minute, and prints a Markdown table."
    _add_device(parser, default="the GPU, if there is one")
    _add_option(parser)


def _add_text(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="text to train on, in any encoding (default: the source of Python's standard library)",
    )


def _add_device(parser: argparse.ArgumentParser, default: str = "cpu") -> None:
    parser.add_argument("--device", help=f"such as cuda, cuda:1 or mps (default: {default})")


def _add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        type=_parse_option,
        metavar="NAME=VALUE",
        help="an option of our optimizer, as in ns_method=halley; may be repeated",
    )


def _parse_option(text: str) -> tuple[str, object]:
    """The value is a Python literal such as (0.9, 0.99), or else a name such as torch.int8."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, TypeError, SyntaxError):
        return name, value.removeprefix("torch.")


def _parse_override(text: str) -> tuple[str, str]:
    glob, equals, group = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form GLOB=GROUP")
    return glob, group


def _at_least(least: float) -> Callable[[str], float]:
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
