"""The scratch memory of an exchange, and where each block lies in it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 256

Shape = tuple[int, ...]


@dataclass(eq=False)
class Buffer:
    """A flat region of the scratch memory. It grows to hold the slots that are made in it."""

    dtype: torch.dtype
    elements: int = 0
    start: int = 0
    """In elements, once `lay_out` has placed it."""

    def slot(self, offset: int, shape: Shape) -> Slot:
        self.elements = max(self.elements, offset + math.prod(shape))
        return Slot(self, shape, _dense_strides(shape), offset)

    def end_to_end(self, shapes: Iterable[Shape], offset: int = 0) -> list[Slot]:
        slots = []
        for shape in shapes:
            slots.append(self.slot(offset, shape))
            offset += math.prod(shape)
        return slots


class Slot(NamedTuple):
    """A view of a buffer that has no memory yet."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.shape, self.strides, _dense_strides(self.shape), strict=True)
        return all(size == 1 or ours == dense for size, ours, dense in pairs)

    def cut(self, ranges: tuple[slice, ...]) -> Slot:
        offset = sum(each.start * stride for each, stride in zip(ranges, self.strides, strict=True))
        shape = tuple(each.stop - each.start for each in ranges)
        return Slot(self.buffer, shape, self.strides, self.offset + offset)


def _dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def lay_out(buffers: Iterable[Buffer]) -> int:
    """Places the buffers one after another, and returns the bytes that they take."""
    size = 0
    for buffer in buffers:
        buffer.start = size // buffer.dtype.itemsize
        size += math.ceil(buffer.elements * buffer.dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
    return size


def views(memory: Tensor, slots: list[Slot]) -> list[Tensor]:
    """Slots of one buffer, in these bytes."""
    if not slots:
        return []
    view, start = memory.view(slots[0].buffer.dtype).as_strided, slots[0].buffer.start
    return [view(shape, strides, start + offset) for _, shape, strides, offset in slots]


def coalesce(pairs: Iterable[tuple[Slot, Slot]]) -> list[tuple[Slot, Slot]]:
    """Joins the copies whose targets and sources both follow each other in memory."""

    def follows(first: Slot, second: Slot) -> bool:
        return first.offset + first.elements == second.offset and first.is_dense and second.is_dense

    joined: list[tuple[Slot, Slot]] = []
    for pair in pairs:
        if joined and all(map(follows, joined[-1], pair)):
            shape = (joined[-1][0].elements + pair[0].elements,)
            target, source = (slot.buffer.slot(slot.offset, shape) for slot in joined[-1])
            joined[-1] = target, source
        elif pair[0].elements:
            joined.append(pair)
    return joined
