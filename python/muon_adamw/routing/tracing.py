"""Follows each weight matrix's output through one forward pass, operator by operator.

A set of matrices is a bit mask. Operators are watched rather than the autograd graph, so frozen
layers, detached tensors and integer choices such as a router's are all seen.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import compat

# A gate's scores come from one layer, or from two if it adds learned noise.
_MOST_SCORING_LAYERS = 2


class Flow(NamedTuple):
    """Where a tensor's elements came from."""

    weights: int = 0
    """The matrices of which it is a transformed copy, not yet applied to anything."""
    sources: int = 0
    """The matrices whose output reaches it without passing another."""
    passed: int = 0
    """The matrices further upstream."""
    unchanged: int = 0
    """The sources whose output it holds as they wrote it."""


def merged(flows: Iterable[Flow]) -> Flow:
    return Flow(*(reduce(or_, masks) for masks in zip(Flow(), *flows, strict=True)))


class Trace(compat.TorchDispatchMode):
    """Records what the output of each of `matrices` is used for, while it is the active mode."""

    def __init__(self, matrices: Sequence[Tensor], layer_weights: int) -> None:
        super().__init__()
        self._flows = WeakIdKeyDictionary()
        self._layer_weights = layer_weights
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._originals: dict[int, list[Tensor]] = {}
        self.applied = self.on_raw_input = self.feeding = self.residual = 0
        self.attended = self.choosing = self.squashed = self.multiplying = 0
        for index, matrix in enumerate(matrices):
            self._record(matrix, merged([self.flow_of(matrix), Flow(weights=1 << index)]))

    def flow_of(self, tensor: Tensor) -> Flow:
        flow: Flow = self._flows.get(_memory(tensor), Flow())
        return flow

    def _record(self, tensor: Tensor, flow: Flow) -> None:
        self._flows[_memory(tensor)] = flow

    def protect(self, parameters: Iterable[Tensor]) -> None:
        """Copy each of these before it is first written to, as an embedding's `max_norm` does."""
        for parameter in parameters:
            self._originals.setdefault(id(_memory(parameter)), []).append(parameter)

    def restore_parameters(self) -> None:
        for parameter, before in self._overwritten:
            parameter.data.copy_(before)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operands = _tensors((args, kwargs))
        if is_mutating := compat.is_mutating(func):
            for operand in operands:
                for parameter in self._originals.pop(id(_memory(operand)), ()):
                    self._overwritten.append((parameter, parameter.clone()))
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_")
        # A view shares the memory, and so the flow. A tensor "like" another takes none of it.
        if not func.is_view and not name.endswith("_like") and not name.startswith("new_"):
            flow = self._follow(func, name, args, [self.flow_of(each) for each in operands])
            written = args[0] if is_mutating and result is None else None
            for tensor in _tensors((result, written)):
                self._record(tensor, flow)
        return result

    def _follow(self, func: Any, name: str, args: tuple[Any, ...], flows: list[Flow]) -> Flow:
        flow = merged(flows)
        if name.startswith(compat.EMBEDDING_PREFIXES) and flow.weights:
            return Flow(0, flow.weights, flow.passed | flow.sources)
        is_product = name in compat.PRODUCT_OPERATORS or (
            func.namespace != "aten" and flow.weights != 0
        )
        if is_product and name == "convolution" and _is_depthwise(args[1], groups=args[8]):
            return Flow(0, flow.sources, flow.passed)
        if is_product and flow.weights:
            return self._apply(flow)
        signals = [each for each in flows if each.sources]
        if is_product or "attention" in name:
            self.attended |= flow.sources if len(signals) > 1 else 0
        self._note_use(name, flow, signals)
        is_biased = name == "add" and len(signals) == 1
        # A table that is added to a signal has had its effect, but a modulated weight has not.
        weights = flow.weights & self._layer_weights if signals else flow.weights
        unchanged = flow.unchanged if name in compat.COPY_OPERATORS or is_biased else 0
        return Flow(weights, flow.sources, flow.passed, unchanged)

    def _apply(self, flow: Flow) -> Flow:
        self.applied |= flow.weights
        # A spectral norm applies the weight in order to scale that same weight.
        sources = flow.sources & ~flow.weights
        self.feeding |= sources
        if not sources | flow.passed & ~flow.weights:
            self.on_raw_input |= flow.weights
        return Flow(0, flow.weights, flow.passed | flow.sources, flow.weights)

    def _note_use(self, name: str, flow: Flow, signals: list[Flow]) -> None:
        if name in ("add", "sub") and len(signals) == 2:
            for stream, branch in (signals, signals[::-1]):
                if stream.sources & branch.passed:
                    self.residual |= branch.sources & ~stream.sources
        elif name in ("mul", "bmm") and len(signals) == 2:
            self.multiplying |= flow.sources
        elif flow.sources.bit_count() <= _MOST_SCORING_LAYERS:
            if name in compat.CHOICE_OPERATORS:
                self.choosing |= flow.sources & ~self.attended
            elif name == "sigmoid":
                self.squashed |= flow.sources


def _tensors(nested: object) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(nested) if isinstance(leaf, Tensor)]


def _memory(tensor: Tensor) -> object:
    """What a tensor shares with its views."""
    has_storage = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage() if has_storage else tensor


def _is_depthwise(weight: Tensor, groups: int) -> bool:
    return groups > 1 and (weight.shape[1] == 1 or weight.shape[0] == groups)
