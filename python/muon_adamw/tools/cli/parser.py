"""Every command's options. Nothing here imports PyTorch, so that `--help` answers at once."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from ..training.config import RunConfig


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="muon-adamw", description="The hybrid Muon + AdamW optimizer for PyTorch."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    commands = {"train": _train, "compare": _compare, "audit": _audit}
    for name, add_options in commands.items():
        summary = _SUMMARIES[name]
        command = subparsers.add_parser(name, help=summary, description=summary)
        add_options(command)
        command.add_argument(
            "--traceback", action="store_true", help="show where an error came from"
        )
    return parser


_SUMMARIES = {
    "train": "train a small byte-level GPT with MuonAdamW",
    "compare": "tune the hybrid and AdamW with equal budgets, and report which trains better",
    "audit": "show which parameters of a model go to Muon and which to AdamW",
}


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
    add(
        "--option",
        action="append",
        default=[],
        type=_pair("NAME=VALUE", str.partition),
        metavar="NAME=VALUE",
        help="an option of the hybrid, as in momentum=0.9; may be repeated",
    )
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
        type=_pair("GLOB=GROUP", str.rpartition),
        metavar="GLOB=GROUP",
        help="move parameters, as in '*.proj.weight=adamw'; may be repeated",
    )
    add("--json", action="store_true", help="print JSON instead of a table")


def _add_text(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="text to train on, in any encoding (default: the source of Python's standard library)",
    )


def _add_device(parser: argparse.ArgumentParser, default: str = "cpu") -> None:
    parser.add_argument("--device", help=f"such as cuda, cuda:1 or mps (default: {default})")


def _pair(
    form: str, split: Callable[[str, str], tuple[str, str, str]]
) -> Callable[[str], tuple[str, str]]:
    """An argument type: the two sides of an equals sign."""

    def parse(text: str) -> tuple[str, str]:
        left, equals, right = split(text, "=")
        if not equals:
            raise argparse.ArgumentTypeError(f"{text!r} is not of the form {form}")
        return left, right

    return parse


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
