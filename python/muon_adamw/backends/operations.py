"""Picks the iteration for the "torch" and "plain" back ends, and runs it eagerly or compiled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._tensors import FLOATS
from .iterations import PlainLoop, Recipe, run_plain, run_recipe

FAST_FLOAT16_DEVICES = {"cuda", "mps", "xpu"}  # ROCm calls itself "cuda".

_compiled: dict[object, Callable[[Tensor, Any], Tensor]] = {}


def working_dtype(options: _core.Options, device: torch.device) -> str:
    """The type that products are made in."""
    if options.ns_dtype == "float64" and device.type == "mps":
        raise ValueError("Apple GPUs have no float64; use float32 for ns_dtype")
    if options.ns_backend == "plain":
        return str(options.ns_dtype)
    return options.working_dtype(device.type in FAST_FLOAT16_DEVICES)


def orthogonalize(matrix: Tensor, options: _core.Options, compiled: bool) -> Tensor:
    """Iterates on the last two axes. The result is a new tensor, at least as precise as asked."""
    name = working_dtype(options, matrix.device)
    margin, table = options.coefficient_table()
    plain = options.ns_backend == "plain"
    function: Callable[[Tensor, Any], Tensor] = run_plain if plain else run_recipe
    program: Any
    if plain:
        program = PlainLoop(FLOATS[name], margin, options.ns_eps, tuple(table))
    else:
        runs = options.runs(*sorted(matrix.shape[-2:]))
        frozen = tuple((growth, tuple(products)) for growth, products in runs)
        program = Recipe(FLOATS[name], margin, options.ns_eps, frozen)
    if compiled:
        key = (function, program, matrix.shape, matrix.stride(), matrix.device, matrix.dtype)
        function = _compiled.get(key) or _compiled.setdefault(key, _compile(function))

    kind = matrix.device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    with (
        torch.autocast(kind, enabled=False) if autocast else nullcontext(),
        _true_float32(kind) if name == "float32" and not plain else nullcontext(),
    ):
        return function(matrix, program)


def _compile(function: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    # Dynamo allows a code object only a few shapes, so each shape gets a copy of its own.
    copy = FunctionType(function.__code__.replace(), function.__globals__)
    options: dict[str, Any] = {"emulate_precision_casts": True}
    return torch.compile(copy, fullgraph=True, dynamic=False, options=options)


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
