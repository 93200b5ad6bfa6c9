"""What a schedule is made of. `exchange` turns each instruction into an operation."""

from typing import NamedTuple

from .. import _core
from .buffers import Slot


class Piece(NamedTuple):
    task: _core.Task
    block: _core.Block


class Accumulate(NamedTuple):
    """Updates the momentum of blocks of one bucket, and writes their directions if it is to."""

    pieces: list[Piece]
    directions: list[Slot] | None


class Orthogonalize(NamedTuple):
    """A stack of tasks of one bucket and shape."""

    tasks: list[_core.Task]
    directions: Slot
    updates: Slot


class Apply(NamedTuple):
    pieces: list[Piece]
    updates: list[Slot]


class Copy(NamedTuple):
    pairs: list[tuple[Slot, Slot]]
    """Each a target and its source."""


class AllToAll(NamedTuple):
    """Starts a collective among the ranks along one axis of the mesh."""

    axis: int
    target: Slot
    source: Slot
    target_sizes: list[int]
    source_sizes: list[int]


class Broadcast(NamedTuple):
    """Starts a collective, in place."""

    owner: int
    updates: Slot


class Wait(NamedTuple):
    collectives: list[AllToAll] | list[Broadcast]


Instruction = Accumulate | Orthogonalize | Apply | Copy | AllToAll | Broadcast | Wait
