"""Picks the iteration for the "torch" and "plain" back ends, and runs it eagerly or compiled."""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .. import _core
from .._tensors import FLOATS
from . import split_float16
from .iterations import Iterated, PlainLoop, run_plain, run_recipe
from .precision import full_precision
from .rational import Rational, run_rational
from .scaling import Recipe, scaled_recipe

FAST_FLOAT16_DEVICES = {"cuda", "mps", "xpu"}  # ROCm calls itself "cuda".

Program = PlainLoop | Recipe | Rational
Function = TypeVar("Function", bound=Callable[..., Any])

_compiled: dict[Hashable, Callable[..., Any]] = {}


def choose(options: _core.Options, device: torch.device, rows: int, columns: int) -> Program:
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
    short, long = sorted((rows, columns))
    listed = options.runs(short, long, device.type in FAST_FLOAT16_DEVICES)
    runs = tuple((dtypes[name], shift, tuple(products)) for name, _, shift, products in listed)
    recipe = scaled_recipe(margin, options.norm_eps(), runs)
    # float32 that only leads up to float16 has bits to spare.
    leads_up = runs[-1][0] == torch.float16 != runs[0][0]
    splits = leads_up and split_float16.pays(device, min(rows, columns))
    return recipe._replace(splits_float32=True) if splits else recipe


def working_dtype(program: Program) -> torch.dtype:
    """The widest type that products are made in."""
    return program.runs[0].dtype if isinstance(program, Recipe) else program.dtype


def iterate(stack: Tensor, program: Program, per_parameter: int) -> Iterated:
    """Runs on (count, rows, columns). Only a recipe tells more than its result."""
    if isinstance(program, Recipe):
        return run_recipe(stack, program)
    if isinstance(program, Rational):
        return Iterated(run_rational(stack, program), 1.0, stack, 1.0, None)
    # One parameter at a time, because a batched product may round differently.
    each = [run_plain(own.squeeze(0), program) for own in stack.split(per_parameter)]
    return Iterated(torch.stack(each).view(stack.shape), 1.0, stack, 1.0, None)


def orthogonalize(matrix: Tensor, options: _core.Options, is_compiled: bool) -> Tensor:
    """Iterates on the last two axes. The result is a new tensor, at least as precise as asked."""
    program, function = choose(options, matrix.device, *matrix.shape[-2:]), _orthogonalize
    if is_compiled:
        function = compiled(function, (program, signature(matrix)))
    with full_precision(matrix.device.type, isinstance(program, PlainLoop)):
        return function(matrix, program)


def _orthogonalize(matrix: Tensor, program: Program) -> Tensor:
    if isinstance(program, PlainLoop):
        return run_plain(matrix, program)
    stack = matrix.reshape(-1, *matrix.shape[-2:])
    result = iterate(stack, program, len(stack))
    wide = result.end.to(torch.promote_types(result.end.dtype, torch.float32))
    return (wide * result.scale).view(matrix.shape)


def signature(tensor: Tensor) -> Hashable:
    """What a compiled function assumes of an argument."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def compiled(function: Function, key: Hashable) -> Function:
    """One graph for each key. Dynamo allows a code object only a few, so each gets a copy."""
    if (function, key) not in _compiled:
        copy = FunctionType(function.__code__.replace(), function.__globals__)
        options: dict[str, Any] = {"emulate_precision_casts": True}
        graph = torch.compile(copy, fullgraph=True, dynamic=False, options=options)
        _compiled[function, key] = graph
    return cast(Function, _compiled[function, key])
