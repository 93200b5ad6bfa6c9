"""Checks that the task repeats, is the one that a folder holds, and survives a checkpoint."""

import io
import itertools
import math
import numbers
import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ..training.devices import to_device
from .batches import tensors_in
from .digest import digest
from .run import Run, train_run
from .sweep import Trial
from .task import ADAMW, TUNING_SEED, DivergedError, Task

_BATCHES_CHECKED = 3
_STEPS_BEFORE_SAVE = 2
# Two samples are a poor measure of noise, so the margin is wide.
_NOISE_MARGIN = 100
_NUMBERS = (numbers.Real, np.bool_)


def check_task(task: Task) -> None:
    """Refuses a task that would not treat both optimizers alike."""
    model = task.model(TUNING_SEED)
    _check_parameters(model, task.model(TUNING_SEED))
    first, again = (
        list(itertools.islice(task.training_batches(TUNING_SEED), _BATCHES_CHECKED))
        for _ in range(2)
    )
    if digest(tensors_in(first)) != digest(tensors_in(again)):
        raise ValueError('batches("train", seed) must give the same batches for the same seed')
    for split, batches in {"training": first[:1], **task.held_out}.items():
        if not sum(map(task.batch_size, batches)) >= 1:
            raise ValueError(f"the {split} data counts as empty; check batches and count_tokens")
    loss = task.loss(model, to_device(first[0], task.device))
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise ValueError("loss(model, batch) must return one number, as a tensor with a gradient")
    if task.metric is not None:
        with torch.no_grad():
            score = task.metric(model.eval(), to_device(task.held_out["test"][0], task.device))
        if not (score.numel() == 1 if isinstance(score, Tensor) else isinstance(score, _NUMBERS)):
            raise ValueError("metric(model, batch) must return one number, the mean over the batch")


def fingerprint_task(task: Task, seeds: int) -> dict[str, str]:
    """Hashes of the model and of every batch that any run will see, and the first loss."""
    batch = to_device(next(task.training_batches(TUNING_SEED)), task.device)
    model = task.model(TUNING_SEED).train()
    every_batch = itertools.chain.from_iterable(
        itertools.islice(task.training_batches(TUNING_SEED + index), task.steps)
        for index in range(1 + seeds)
    )
    return {
        "architecture": digest([re.sub(r" at 0x\w+", "", repr(model))]),
        "initial_weights": digest(tensors_in(model.state_dict())),
        "initial_loss": f"{task.loss(model, batch).item():.5g}",
        "training_batches": digest(every_batch),
        "held_out_batches": digest(task.held_out.values()),
    }


def runs_repeat(task: Task, runs: list[Run]) -> bool:
    """Trains a finished run again, because an edit to the code may show only late in training."""
    saved = max(runs, key=lambda run: (not run.diverged, run.is_final, run.optimizer != ADAMW))

    def again() -> Run:
        return train_run(task, saved.optimizer, saved.trial, saved.seed, lambda: None)

    first = again()
    gap = _distance(saved, first)
    # Kernels that are not deterministic, as on a GPU, make even two new runs differ.
    return gap == 0 or (math.isfinite(gap) and gap <= _NOISE_MARGIN * _distance(first, again()))


def _distance(one: Run, other: Run) -> float:
    """The largest difference between two curves, in the loss or in the metric."""
    if [point.tokens for point in one.curve] != [point.tokens for point in other.curve]:
        return math.inf
    pairs = zip(one.curve, other.curve, strict=True)
    gaps = (max(abs(a.loss - b.loss), abs((a.metric or 0) - (b.metric or 0))) for a, b in pairs)
    return max(gaps, default=0.0)


def resume_is_identical(task: Task, optimizer: str, trial: Trial) -> bool:
    """Whether a restored model and optimizer take the same step as the originals, bit for bit.

    Both get the same gradients, because a backward pass need not repeat exactly.
    """
    task = replace(task, steps=max(task.steps, _STEPS_BEFORE_SAVE))
    trainer = task.trainer(optimizer, trial, TUNING_SEED)
    with suppress(DivergedError):
        for batch in itertools.islice(task.training_batches(TUNING_SEED), _STEPS_BEFORE_SAVE):
            trainer.step(batch)
    saved = io.BytesIO()
    torch.save(trainer.state_dict(), saved)
    gradients = [parameter.grad for parameter in trainer.model.parameters()]

    def weights_after_step() -> str:
        for parameter, gradient in zip(trainer.model.parameters(), gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.nan_to_num(0, 0, 0)
        trainer.optimizer.step()
        return digest(trainer.model.parameters())

    expected = weights_after_step()
    trainer = task.trainer(optimizer, trial, TUNING_SEED + 1)
    saved.seek(0)
    # These are our own bytes, and a model's extra state may be any object.
    trainer.load_state_dict(torch.load(saved, map_location="cpu", weights_only=False))
    return weights_after_step() == expected


def _check_parameters(model: nn.Module, twin: nn.Module) -> None:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trainable:
        raise ValueError("make_model returned a model with no trainable parameters")
    twin_memory = {parameter.data_ptr() for parameter in twin.parameters() if parameter.numel()}
    for name, parameter in trainable.items():
        if parameter.data_ptr() in twin_memory:
            raise ValueError(
                f"make_model returned the same {name!r} twice, so one run would start where "
                "another ended; build a new model, or copy.deepcopy one"
            )
        if parameter.dtype in (torch.float16, torch.bfloat16):
            raise ValueError(
                f"{name!r} is {parameter.dtype}, in which PyTorch's AdamW loses small updates; "
                "return a float32 model, and use torch.autocast in the loss"
            )
    if digest(tensors_in(model.state_dict())) != digest(tensors_in(twin.state_dict())):
        raise ValueError(
            "make_model gave different weights under the same seed; draw them from the global "
            "generators of torch, numpy or random, which are seeded before each call"
        )
