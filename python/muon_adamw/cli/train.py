"""`muon-adamw train`: trains a small byte-level GPT with MuonAdamW."""

import argparse
import itertools
import math
import signal
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from muon_adamw.cli.errors import printable
from muon_adamw.cli.options import add_text_and_device, at_least
from muon_adamw.optimizer import MuonAdamW
from muon_adamw.training.checkpoint import Checkpoint, Recipe
from muon_adamw.training.devices import resolve_device
from muon_adamw.training.loop import Trainer, muon_backends
from muon_adamw.training.model import ByteGPT, next_byte_loss
from muon_adamw.training.progress import step_progress
from muon_adamw.training.text import Text, TextChangedError

_VALIDATION_BATCHES = 16
_LOG_LINES = 10


def add_parser(subparsers: Any) -> None:
    summary = "train a small byte-level GPT with MuonAdamW"
    parser = subparsers.add_parser("train", help=summary, description=summary)
    add_text_and_device(parser)
    add = parser.add_argument
    add("--steps", type=at_least(1), help=f"length of the run (default: {Recipe.steps})")
    add("--lr", type=at_least(0.0), help=f"peak learning rate (default: {Recipe.lr})")
    add("--weight-decay", type=at_least(0.0), help=f"(default: {Recipe.weight_decay})")
    add("--seed", type=at_least(0), help=f"of weights and data order (default: {Recipe.seed})")
    add("--checkpoint", type=Path, metavar="FILE", help="save here (default: save nothing)")
    add("--save-every", type=at_least(1), default=100, metavar="STEPS", help="(default: 100)")
    add(
        "--resume",
        type=Path,
        nargs="?",
        const=True,
        metavar="FILE",
        help="continue from FILE, or from --checkpoint, and keep saving there",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device or "cpu")
    source, destination = _checkpoint_paths(arguments)
    saved = Checkpoint.load(source) if source else None
    recipe = _recipe(arguments, saved)
    text = Text(Path(recipe.text) if recipe.text else None)
    if saved and not text.has_fingerprint(saved.text_fingerprint):
        raise ValueError(f"{source} was not trained on {text.name} as it is now; check --text")

    torch.manual_seed(recipe.seed % 2**64)
    model = ByteGPT().to(device)
    optimizer = MuonAdamW.from_model(model, lr=recipe.lr, weight_decay=recipe.weight_decay)
    trainer = Trainer(model, optimizer, next_byte_loss, recipe.steps)
    if saved:
        trainer.load_state_dict(saved.trainer)

    def save() -> None:
        if destination:
            Checkpoint(recipe, text.fingerprint, trainer.state_dict()).save(destination)

    save()  # A place that cannot be written to is better found now than after training.
    numel = sum(parameter.numel() for parameter in model.parameters())
    print(printable(f"Training {numel:,} parameters on {text.name} ({text.size:,} bytes)."))
    if saved:
        print(f"Resuming after step {trainer.tally.steps} of {recipe.steps}.")
    validation = list(itertools.islice(text.batches("validation", 0), _VALIDATION_BATCHES))
    first_loss = trainer.evaluate(validation)
    batches = text.batches("train", recipe.seed, start=trainer.tally.steps)
    _train(trainer, batches, save, arguments.save_every)
    if trainer.tally.steps < recipe.steps:
        advice = f" Continue with --resume {destination}" if destination else ""
        raise KeyboardInterrupt(f"Stopped after step {trainer.tally.steps}.{advice}")

    last_loss = trainer.evaluate(validation)
    if not math.isfinite(last_loss):
        raise _divergence(trainer)
    tally = trainer.tally
    milliseconds = 1e3 / tally.steps
    print(f"validation loss  {last_loss:.4f} nats per byte (from {first_loss:.4f})")
    print(f"optimizer step   {tally.optimizer_seconds * milliseconds:.1f} ms", end=" ")
    print(f"(forward and backward: {tally.model_seconds * milliseconds:.1f} ms)")
    print(f"back end         {muon_backends(optimizer)} on {device}")
    if tally.nonfinite_steps:
        print(f"skipped steps    {tally.nonfinite_steps} (loss or gradient not finite)")
    return 0


def _checkpoint_paths(arguments: argparse.Namespace) -> tuple[Path | None, Path | None]:
    """Where to resume from, and where to save."""
    source = arguments.checkpoint if arguments.resume is True else arguments.resume
    if arguments.resume and not source:
        raise ValueError("--resume needs a file: give --resume FILE")
    destination = arguments.checkpoint or source
    if destination and destination.exists() and not (source and source.samefile(destination)):
        raise ValueError(
            f"{destination} already exists; continue it with --resume, or name a new file"
        )
    return source, destination


def _recipe(arguments: argparse.Namespace, saved: Checkpoint | None) -> Recipe:
    """The options given, over the checkpoint's or else the defaults."""
    values = {field.name: getattr(arguments, field.name) for field in fields(Recipe)}
    given = {name: value for name, value in values.items() if value is not None}
    if "text" in given:
        given["text"] = str(given["text"].absolute())
    if saved is None:
        return Recipe(**given)
    for name in ("lr", "weight_decay", "seed"):
        before = getattr(saved.recipe, name)
        if given.get(name, before) != before:
            option = "--" + name.replace("_", "-")
            raise ValueError(f"the checkpoint has {option} {before}; leave {option} out to resume")
    recipe = replace(saved.recipe, **given)
    done = saved.trainer["tally"]["steps"]
    if recipe.steps < done:
        raise ValueError(f"the checkpoint is at step {done}; --steps counts from the first step")
    return recipe


def _train(trainer: Trainer, batches: Iterator[Any], save: Callable[[], None], every: int) -> None:
    """Runs to the last step, or to the end of the step in which a stop was requested."""
    steps_per_line = -(-trainer.steps // _LOG_LINES)
    losses = []
    progress_bar = step_progress(trainer.steps, done=trainer.tally.steps)
    with _stop_requests() as stop_requested, progress_bar as progress:
        while trainer.tally.steps < trainer.steps and not stop_requested:
            try:
                losses.append(trainer.step(next(batches)))
            except TextChangedError:
                save()  # Every step so far saw the original text.
                raise
            step = trainer.tally.steps
            if trainer.diverged:
                raise _divergence(trainer)
            progress.advance(f"loss {losses[-1]:.3f}")
            if step % steps_per_line == 0 or step == trainer.steps:
                progress.log(f"step {step:>5}  loss {statistics.mean(losses):.3f}")
                losses.clear()
            if step % every == 0:
                save()
        save()


def _divergence(trainer: Trainer) -> ValueError:
    return ValueError(f"training diverged by step {trainer.tally.steps}; try a smaller --lr")


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM instead of acting on them, so that no step is saved half done."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
