"""Picks the iteration for the "torch" and "plain" back ends, and runs it eagerly or compiled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._tensors import FLOATS, NAMES
from .iterations import PlainLoop, Recipe, Run, run_plain, run_recipe
from .rational import Rational, run_rational

FAST_FLOAT16_DEVICES = {"cuda", "mps", "xpu"}  # ROCm calls itself "cuda".

_compiled: dict[object, Callable[[Tensor, Any], Tensor]] = {}


def working_dtype(options: _core.Options, device: torch.device) -> str:
    """The widest type that products are made in."""
    program = _program(options, device, 1, 1)  # Types do not depend on the shape.
    return NAMES[program.runs[0].dtype if isinstance(program, Recipe) else program.dtype]


def _program(
    options: _core.Options, device: torch.device, short: int, long: int
) -> PlainLoop | Recipe | Rational:
    dtypes = FLOATS
    if device.type == "mps":
        if options.ns_dtype == "float64":
            raise ValueError("Apple GPUs have no float64; use float32 for ns_dtype")
        dtypes = FLOATS | {"float64": torch.float32}
    if rational := options.rational():
        name, constant, fractions = rational
        return Rational(dtypes[name], options.norm_eps(), constant, tuple(fractions))
    margin, table = options.coefficient_table()
    if options.ns_backend == "plain":
        return PlainLoop(FLOATS[options.ns_dtype], margin, options.norm_eps(), tuple(table))
    listed = options.runs(short, long, device.type in FAST_FLOAT16_DEVICES)
    runs = (Run(dtypes[name], growth, shift, tuple(each)) for name, growth, shift, each in listed)
    return Recipe(margin, options.norm_eps(), tuple(runs))


def orthogonalize(matrix: Tensor, options: _core.Options, compiled: bool) -> Tensor:
    """Iterates on the last two axes. The result is a new tensor, at least as precise as asked."""
    program = _program(options, matrix.device, *sorted(matrix.shape[-2:]))
    function: Callable[[Tensor, Any], Tensor] = run_plain
    in_float32 = False
    if isinstance(program, Recipe):
        function, in_float32 = run_recipe, any(run.dtype == torch.float32 for run in program.runs)
    elif isinstance(program, Rational):
        function, in_float32 = run_rational, program.dtype == torch.float32
    if compiled:
        key = (function, program, matrix.shape, matrix.stride(), matrix.device, matrix.dtype)
        function = _compiled.get(key) or _compiled.setdefault(key, _compile(function))

    kind = matrix.device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    with (
        torch.autocast(kind, enabled=False) if autocast else nullcontext(),
        _true_float32(kind) if in_float32 else nullcontext(),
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
