"""`muon-adamw train`: trains a small byte-level GPT with MuonAdamW."""

import argparse
import itertools
import math
import signal
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from ...optimizer import MuonAdamW
from ..training.checkpoint import Checkpoint
from ..training.config import RunConfig
from ..training.devices import resolve_device
from ..training.loop import Trainer, muon_backends
from ..training.model import ByteGPT, next_byte_loss
from ..training.progress import StepProgress
from ..training.text import Text, TextChangedError
from .errors import printable

_VALIDATION_BATCHES = 16
_LOG_LINES = 10


def run(arguments: argparse.Namespace) -> None:
    device = resolve_device(arguments.device or "cpu")
    source, destination = _checkpoint_paths(arguments)
    saved = Checkpoint.load(source) if source else None
    config = _config(arguments, saved)
    text = Text(Path(config.text) if config.text else None)
    if saved and not text.has_fingerprint(saved.text_fingerprint):
        raise ValueError(f"{source} was not trained on {text.name} as it is now; check --text")

    torch.manual_seed(config.seed % 2**64)
    model = ByteGPT().to(device)
    optimizer = MuonAdamW.from_model(model, lr=config.lr, weight_decay=config.weight_decay)
    trainer = Trainer(model, optimizer, next_byte_loss, config.steps)
    if saved:
        trainer.load_state_dict(saved.trainer)

    def save() -> None:
        if destination:
            Checkpoint(config, text.fingerprint, trainer.state_dict()).save(destination)

    save()  # A place that cannot be written to is better found now than after training.
    numel = sum(parameter.numel() for parameter in model.parameters())
    print(printable(f"Training {numel:,} parameters on {text.name} ({text.size:,} bytes)."))
    if saved:
        print(f"Resuming after step {trainer.counters.steps} of {config.steps}.")
    validation = list(itertools.islice(text.batches("validation", 0), _VALIDATION_BATCHES))
    first_loss = trainer.evaluate(validation)
    batches = text.batches("train", config.seed, start=trainer.counters.steps)
    _train(trainer, batches, save, arguments.save_every)
    if trainer.counters.steps < config.steps:
        advice = f" Continue with --resume {destination}" if destination else ""
        raise KeyboardInterrupt(f"Stopped after step {trainer.counters.steps}.{advice}")

    last_loss = trainer.evaluate(validation)
    if not math.isfinite(last_loss):
        raise _divergence(trainer)
    counters = trainer.counters
    milliseconds = 1e3 / counters.steps
    print(f"validation loss  {last_loss:.4f} nats per byte (from {first_loss:.4f})")
    print(f"optimizer step   {counters.optimizer_seconds * milliseconds:.1f} ms", end=" ")
    print(f"(forward and backward: {counters.model_seconds * milliseconds:.1f} ms)")
    print(f"back end         {muon_backends(optimizer)} on {device}")
    if counters.nonfinite_steps:
        print(f"skipped steps    {counters.nonfinite_steps} (loss or gradient not finite)")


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


def _config(arguments: argparse.Namespace, saved: Checkpoint | None) -> RunConfig:
    """The options given, over the checkpoint's or else the defaults."""
    values = {field.name: getattr(arguments, field.name) for field in fields(RunConfig)}
    given = {name: value for name, value in values.items() if value is not None}
    if "text" in given:
        given["text"] = str(given["text"].absolute())
    if saved is None:
        return RunConfig(**given)
    for name in ("lr", "weight_decay", "seed"):
        before = getattr(saved.config, name)
        if given.get(name, before) != before:
            option = "--" + name.replace("_", "-")
            raise ValueError(f"the checkpoint has {option} {before}; leave {option} out to resume")
    config = replace(saved.config, **given)
    done = saved.trainer["tally"]["steps"]
    if config.steps < done:
        raise ValueError(f"the checkpoint is at step {done}; --steps counts from the first step")
    return config


def _train(trainer: Trainer, batches: Iterator[Any], save: Callable[[], None], every: int) -> None:
    """Runs to the last step, or to the end of the step in which a stop was requested."""
    steps_per_line = -(-trainer.steps // _LOG_LINES)
    losses = []
    progress = StepProgress(trainer.steps, done=trainer.counters.steps)
    with _stop_requests() as stop_requested, progress:
        while trainer.counters.steps < trainer.steps and not stop_requested:
            try:
                losses.append(trainer.step(next(batches)))
            except TextChangedError:
                save()  # Every step so far saw the original text.
                raise
            step = trainer.counters.steps
            if trainer.diverged:
                raise _divergence(trainer)
            progress.step(f"loss {losses[-1]:.3f}")
            if step % steps_per_line == 0 or step == trainer.steps:
                progress.report(f"step {step:>5}  loss {statistics.mean(losses):.3f}")
                losses.clear()
            if step % every == 0:
                save()
        save()


def _divergence(trainer: Trainer) -> ValueError:
    return ValueError(f"training diverged by step {trainer.counters.steps}; try a smaller --lr")


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM instead of acting on them, so that no step is saved half done."""
    received: list[int] = []
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            previous = signal.signal(number, lambda number, _: received.append(number))
            stack.callback(signal.signal, number, previous)
        yield received
