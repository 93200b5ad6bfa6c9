"""Choosing a device, moving batches to it and timing work on it."""

import time
from collections.abc import Mapping
from typing import Any

import torch


def resolve_device(name: str | torch.device) -> torch.device:
    """The named device, if this machine has it."""
    available = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        count = torch.accelerator.device_count()
        available += [accelerator, *(torch.device(accelerator.type, i) for i in range(count))]
    for device in available:
        if str(device) == str(name):
            return device
    choices = ", ".join(map(str, available))
    raise ValueError(f"device {str(name)!r} is not available; this machine has: {choices}")


def to_device(batch: Any, device: torch.device) -> Any:
    """Moves whatever has a `to` method, through any nesting of tuples, lists and dicts.

    Tensors are copied, so that a loss that edits them in place spoils no later use of the batch.
    """
    if isinstance(batch, torch.Tensor):
        return batch.to(device, copy=True)
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        moved = [to_device(item, device) for item in batch]
        return batch._make(moved) if hasattr(batch, "_make") else type(batch)(moved)
    return batch


def clock(device: torch.device) -> float:
    """The time in seconds, once the device has finished what it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
