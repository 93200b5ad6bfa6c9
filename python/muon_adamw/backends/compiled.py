"""Runs a step's formulas as one Inductor graph for each kind of batch."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _core, compat
from .._bucket import Bucket
from .._tensors import widened
from . import compact, programs
from .elementwise import Rates

DEVICES = {"cuda"}

Tree = TypeVar("Tree")
Result = TypeVar("Result")

_warmed_up: set[Hashable] = set()


def is_asked(options: _core.Options, device: torch.device) -> bool:
    return bool(options.ns_compile) and device.type in DEVICES


def first_row(bucket: Bucket) -> Tensor:
    """As a tensor, so that the pieces of a parameter share a graph."""
    row = compact.first_row(bucket) % (1 << 30)
    return torch.full((), row, dtype=torch.int32, device=bucket.device)


def zeros_like(tree: Tree) -> Tree:
    return compat.tree_map_only(Tensor, _zeros_with_strides, tree)  # type: ignore[no-any-return]


def call(function: Callable[..., Result], rule: Hashable, rates: Rates, *arguments: Any) -> Result:
    """Takes the rates as tensors, so that a schedule causes no further compilation."""
    arguments = compat.tree_map_only(Tensor, Tensor.detach, arguments)
    like = compat.tree_leaves(arguments)[0]
    lr, momentum, decay = (
        rate if isinstance(rate, Tensor) else like.new_full((), rate, dtype=widened(like.dtype))
        for rate in (rates.lr, rates.momentum, rates.weight_decay)
    )
    graph = programs.compiled(function, _key(rule, rates, arguments))
    return graph(rule, Rates(lr, momentum, decay, rates.skip), *arguments)


def warm_up(function: Callable[..., Any], rule: Hashable, rates: Rates, *arguments: Any) -> None:
    """Compiles now, on tensors of its own, so that a failure leaves the step untaken."""
    if (key := (function, _key(rule, rates, arguments))) not in _warmed_up:
        call(function, rule, rates, *zeros_like(arguments))
        _warmed_up.add(key)


def _zeros_with_strides(tensor: Tensor) -> Tensor:
    layout = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(*layout, strict=True))
    return tensor.new_zeros(span).as_strided(*layout)


def _key(rule: Hashable, rates: Rates, arguments: Any) -> Hashable:
    leaves = compat.tree_leaves(arguments)
    layouts = (programs.signature(each) if isinstance(each, Tensor) else each for each in leaves)
    return rule, rates.skip is None, *layouts
