"""Checks made before the first run: that the task repeats, and that a resume changes nothing."""

import hashlib
import io
import itertools
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from muon_adamw.comparison.batches import tensors_in
from muon_adamw.comparison.sweep import Trial
from muon_adamw.comparison.task import TUNING_SEED, DivergedError, Task
from muon_adamw.training.devices import to_device

_BATCHES_CHECKED = 3
_STEPS_BEFORE_SAVE = 2


def fingerprint_task(task: Task) -> dict[str, str]:
    """Tells this task from another, and refuses one that would not treat both optimizers alike."""
    model = task.model(TUNING_SEED)
    _check_parameters(model, task.model(TUNING_SEED))
    first, again = (
        list(itertools.islice(task.training_batches(TUNING_SEED), _BATCHES_CHECKED))
        for _ in range(2)
    )
    if _digest(first) != _digest(again):
        raise ValueError('batches("train", seed) must give the same batches for the same seed')
    if not task.count_tokens(first[0]) >= 1:
        raise ValueError("the first training batch counts as empty; check batches and count_tokens")
    weights = _digest(model.state_dict())
    loss = task.loss(model.eval(), to_device(first[0], task.device))
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise ValueError("loss(model, batch) must return one number, as a tensor with a gradient")
    return {
        "initial_weights": weights,
        "initial_loss": f"{loss.item():.5g}",
        "training_batches": _digest(first),
        "held_out_batches": _digest(task.held_out),
    }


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
        return _digest(list(trainer.model.parameters()))

    expected = weights_after_step()
    trainer = task.trainer(optimizer, trial, TUNING_SEED + 1)
    saved.seek(0)
    trainer.load_state_dict(
        torch.load(saved, map_location="cpu", weights_only=False)
    )  # Our own bytes.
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
    if _digest(model.state_dict()) != _digest(twin.state_dict()):
        raise ValueError(
            "make_model gave different weights under the same seed; draw them from the global "
            "generators of torch, numpy or random, which are seeded before each call"
        )


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for tensor in tensors_in(value):
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        elements = tensor.detach().to_dense().cpu().flatten()
        packed = elements.clone(memory_format=torch.contiguous_format)
        digest.update(packed.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
