"""Kernel launches and memory traffic, as PyTorch's CUDA kernels would cause them.

Every tensor that a kernel reads or writes counts once, whole: there is no cache in this model.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}

# From MultiTensorApply.cuh, for CUDA 13. The tensors in a launch depend on the number of lists.
_CHUNK, _CHUNKS_IN_A_LAUNCH, _TENSORS_IN_A_LAUNCH = 65536, 2240, (770, 448, 336, 252, 210)
_TENSORS_IN_A_CAT = 128
_ONLY_WRITE_THEIR_TARGET = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
_READ_NOTHING = {"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}


@dataclass
class Counts:
    launches_by_operation: Counter[str] = field(default_factory=Counter)
    bytes_by_operation: Counter[str] = field(default_factory=Counter)
    """Outside of matrix products."""
    bytes_in_products: int = 0
    flops_by_dtype: Counter[torch.dtype] = field(default_factory=Counter)
    """Of matrix products."""
    waits: list[str] = field(default_factory=list)
    """The operations for which the host waited for the device."""

    @property
    def launches(self) -> int:
        return self.launches_by_operation.total()

    @property
    def bytes_outside_products(self) -> int:
        return self.bytes_by_operation.total()

    def add(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        inputs = tensors_in((args, {k: v for k, v in kwargs.items() if k != "out"}))
        outputs = tensors_in(result)
        if "empty" in name or not any(tensor.numel() for tensor in inputs + outputs):
            return
        if name in PRODUCTS:
            return self._add_product(name, inputs, result, kwargs.get("beta", 1))
        launches = math.ceil(len(inputs) / _TENSORS_IN_A_CAT) if name in ("cat", "stack") else 1
        if name.startswith(("_foreach", "_fused")):
            lists = tensor_lists(name, args)
            launches = _multi_tensor_launches(name, lists)
            if name.endswith("_"):  # The fused kernels write all lists but the gradients.
                outputs = tensors_in([lists[0], lists[2:] if name.startswith("_fused") else []])
        if name in _ONLY_WRITE_THEIR_TARGET:
            inputs = tensors_in(args[1:])
        elif name in _READ_NOTHING:
            inputs = []
        elif name == "where":  # It converts its operands first.
            for operand in (each for each in inputs[1:] if each.dtype != result.dtype):
                self._add("_to_copy", 1, operand.numel() * (operand.itemsize + result.itemsize))
        read_once = {id(tensor): tensor for tensor in inputs}.values()
        self._add(name, launches, _bytes([*read_once, *outputs]))

    def _add(self, name: str, launches: int, moved: int) -> None:
        self.launches_by_operation[name] += launches
        self.bytes_by_operation[name] += moved

    def _add_product(self, name: str, inputs: list[Tensor], result: Tensor, beta: float) -> None:
        *addend, left, right = inputs
        self.launches_by_operation[name] += 1
        self.flops_by_dtype[left.dtype] += 2 * result.numel() * left.size(-1)
        self.bytes_in_products += _bytes([left, right, result, *(addend if beta else [])])
        if addend and beta and addend[0] is not result:  # cuBLAS adds to its result in place.
            self._add("copy_", 1, _bytes([*addend, result]))
        for operand in (left, right):
            if 1 not in operand.stride()[-2:] and 1 not in operand.shape[-2:]:
                self._add("copy_", 1, 2 * _bytes([operand]))


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """For an operator's arguments and results. It is several times as fast as PyTorch's own."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)([map_tensors(function, each) for each in tree])
    if type(tree) is dict:
        return {key: map_tensors(function, each) for key, each in tree.items()}
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def tensor_lists(name: str, args: tuple[Any, ...]) -> list[list[Tensor]]:
    """The lists that a multi-tensor kernel walks together."""
    args = args[:5] if name == "_fused_adamw_" else args  # The sixth holds the step counts.
    return [arg for arg in args if isinstance(arg, list | tuple) and tensors_in(arg[:1])]


def is_one_kernel(name: str, lists: list[list[Tensor]]) -> bool:
    """PyTorch's `check_fast_path_restrictions`."""

    def layout(tensor: Tensor) -> object:
        sizes = zip(tensor.shape, tensor.stride(), strict=True)
        return [(size, size > 1 and stride) for size, stride in sizes]

    alike = lists if name == "_foreach_copy_" else [tensors_in(lists)]
    return all(len({tensor.dtype for tensor in each}) == 1 for each in alike) and all(
        torch.ops.aten.is_non_overlapping_and_dense(tensor) and layout(tensor) == layout(row[0])
        for row in zip(*lists, strict=True)
        for tensor in row
    )


def _multi_tensor_launches(name: str, lists: list[list[Tensor]]) -> int:
    if not is_one_kernel(name, lists):
        return len(lists[0])
    depth = len(lists) + (not name.endswith("_") and name != "_foreach_norm")
    chunks = sum(math.ceil(tensor.numel() / _CHUNK) for tensor in lists[0])
    filled = max(chunks / _CHUNKS_IN_A_LAUNCH, len(lists[0]) / _TENSORS_IN_A_LAUNCH[depth - 1])
    return math.ceil(filled) + 2 * (name == "_foreach_norm")  # It clears and adds partial sums.


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(
        tensor.itemsize
        * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors
    )
