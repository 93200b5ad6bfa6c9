"""The scratch memory of an exchange, and where each block lies in it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .schedule import Message, Piece, Round, Schedule

_ALIGNMENT = 256


class Buffers(NamedTuple):
    """Flat memory for the directions or the updates of one round."""

    owned: Tensor
    sent: Tensor
    received: Tensor


class Scratch:
    """The buffers of the two rounds in flight. The core's planner counts on there being eleven."""

    def __init__(
        self, schedule: Schedule, state: torch.dtype, update: torch.dtype, sends_directions: bool
    ) -> None:
        owned, sent, received = schedule.most_owned, schedule.most_sent, schedule.most_received
        directions = [owned, sent, received] if sends_directions else [owned, 0, 0]
        in_flight = [(n, state) for n in directions] + [(sent, update), (received, update)]
        # Updates leave the owner's buffer as soon as they are made, so one of those is enough.
        regions = [(owned, update), *in_flight * min(2, len(schedule.rounds))]
        self._dtypes = [dtype for _, dtype in regions]
        self._sizes = [math.ceil(n * t.itemsize / _ALIGNMENT) * _ALIGNMENT for n, t in regions]
        self.bytes = sum(self._sizes)

    def carve(self, memory: Tensor, index: int) -> tuple[Buffers, Buffers]:
        """The buffers for the directions and for the updates of the round with this index."""
        parts = zip(memory[: self.bytes].split(self._sizes), self._dtypes, strict=True)
        computed, *others = (part.view(dtype) for part, dtype in parts)
        others = others[5:] if index % 2 else others[:5]
        return Buffers(*others[:3]), Buffers(computed, *others[3:])


def packed(message: Message, flat: Tensor) -> list[Tensor]:
    """Where the blocks of a message lie in its buffer."""
    return _end_to_end(flat, [block.shape for _, block in message.pieces])


def within(each: Round, buffers: Buffers, pieces: list[Piece]) -> list[Tensor]:
    """Where blocks lie in this rank's assembled tasks."""
    wholes = _end_to_end(buffers.owned, [task.shape for task in each.owned])
    by_task = dict(zip(each.owned, wholes, strict=True))
    return [by_task[task][block.within] for task, block in pieces]


def _end_to_end(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    sizes = [math.prod(shape) for shape in shapes]
    parts = flat[: sum(sizes)].split(sizes) if sizes else ()
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
