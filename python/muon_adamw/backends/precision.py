"""Keeps PyTorch's global settings for matrix products from reaching Newton-Schulz."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

# The settings belong to the process, so one thread must not restore them under another.
_lock = threading.RLock()


@contextmanager
def full_precision(device_type: str, is_plain: bool) -> Iterator[None]:
    """In this block, products keep their operands' type and sum in float32 or better.

    The plain loop is what PyTorch makes of the definition, so only autocast is kept from it.
    """
    has_autocast = torch.amp.is_autocast_available(device_type)
    with _lock, ExitStack() as stack:
        if has_autocast and torch.is_autocast_enabled(device_type):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if not is_plain:
            stack.enter_context(_true_float32(device_type))
        if not is_plain and device_type == "cuda":
            stack.enter_context(_float32_sums())
        yield


@contextmanager
def _float32_sums() -> Iterator[None]:
    """Forbids cuBLAS to add float16 products, or partial sums of them, in float16."""
    matmul = torch.backends.cuda.matmul
    accumulates = matmul.allow_fp16_accumulation
    reduces = matmul.allow_fp16_reduced_precision_reduction
    splits = matmul.allow_fp16_reduced_precision_reduction_split_k
    matmul.allow_fp16_accumulation = False
    matmul.allow_fp16_reduced_precision_reduction = False, splits
    try:
        yield
    finally:
        matmul.allow_fp16_accumulation = accumulates
        matmul.allow_fp16_reduced_precision_reduction = reduces, splits


@contextmanager
def _true_float32(device_type: str) -> Iterator[None]:
    """Suspends TF32 and bfloat16 stand-ins for float32 products, which the Gram form amplifies."""
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    settings = [library.matmul for library in libraries]
    before = [setting.fp32_precision for setting in settings]
    if before[device_type != "cuda"] in ("none", "ieee"):
        yield
        return
    # Inductor reads PyTorch's older setting too, which is an error if the two disagree.
    older = "highest"
    with suppress(RuntimeError):  # They already do if only the newer one was set.
        older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for setting, value in zip(settings, before, strict=True):
            setting.fp32_precision = "none"  # One that was inherited stays so.
            if setting.fp32_precision != value:
                setting.fp32_precision = value
