"""One rank's part of the core's plan, in the order of the messages."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .. import _core


class Piece(NamedTuple):
    task: _core.Task
    block: _core.Block


class Message(NamedTuple):
    """The blocks that travel between this rank and its peers, and the elements for each peer."""

    pieces: list[Piece]
    sizes: list[int]


class Bucket(NamedTuple):
    owned: list[_core.Task]
    """Like ones are neighbours, so that they can be stacked in place."""
    kept: list[Piece]
    """This rank's blocks of its own tasks."""
    lent: Message
    """This rank's blocks of the tasks of others."""
    borrowed: Message
    """The blocks of others in this rank's tasks."""


class Schedule:
    def __init__(self, plan: _core.Plan, rank: int, kinds: list[int]) -> None:
        """`kinds` is equal for parameters whose tasks can be stacked."""
        self.local = plan.local_tasks(rank)
        self.buckets: list[Bucket] = []
        ranks = len(plan.loads)
        for tasks in plan.buckets(rank):
            owned = [task for task in tasks if task.owner == rank]
            pieces = [Piece(task, block) for task in tasks for block in task.blocks]
            lent = [piece for piece in pieces if piece.task.owner != rank]
            borrowed = [piece for piece in pieces if piece.block.holder != rank]
            self.buckets.append(
                Bucket(
                    sorted(owned, key=lambda task: (kinds[task.parameter], task.shape, task.count)),
                    [p for p in pieces if p.task.owner == p.block.holder],
                    _message(lent, lambda piece: piece.task.owner, ranks),
                    _message(borrowed, lambda piece: piece.block.holder, ranks),
                )
            )
        owned_sizes = (sum(math.prod(task.shape) for task in b.owned) for b in self.buckets)
        self.most_owned = max(owned_sizes, default=0)
        self.most_lent = max((sum(b.lent.sizes) for b in self.buckets), default=0)
        self.most_borrowed = max((sum(b.borrowed.sizes) for b in self.buckets), default=0)


def _message(pieces: list[Piece], peer: Callable[[Piece], int], ranks: int) -> Message:
    sizes = [0] * ranks
    for piece in pieces:
        sizes[peer(piece)] += math.prod(piece.block.shape)
    return Message(sorted(pieces, key=peer), sizes)
