"""One rank's part of the core's plan, in the order of the messages."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .. import _core


class Piece(NamedTuple):
    task: _core.Task
    block: _core.Block


class Message(NamedTuple):
    """The blocks that travel between this rank and the others, and the elements for each."""

    pieces: list[Piece]
    sizes: list[int]


class Round(NamedTuple):
    owned: list[_core.Task]
    """Tasks of one shape are adjacent, so that they can be stacked in place."""
    kept: list[Piece]
    """This rank's blocks of its own tasks."""
    sent: Message
    """This rank's blocks of the tasks of others: their directions are sent, and updates return."""
    received: Message
    """The blocks of others in this rank's tasks."""


class Schedule:
    def __init__(self, plan: _core.Plan, rank: int, kinds: list[int]) -> None:
        """`kinds` is equal for parameters whose tasks can be stacked."""
        self.local = plan.local_tasks(rank)
        self.rounds: list[Round] = []
        ranks = len(plan.loads)
        for tasks in plan.rounds(rank):
            owned = [task for task in tasks if task.owner == rank]
            pieces = [Piece(task, block) for task in tasks for block in task.blocks]
            sent = [piece for piece in pieces if piece.task.owner != rank]
            received = [piece for piece in pieces if piece.block.holder != rank]
            self.rounds.append(
                Round(
                    sorted(owned, key=lambda task: (kinds[task.parameter], task.shape, task.count)),
                    [p for p in pieces if p.task.owner == p.block.holder],
                    _message(sent, lambda piece: piece.task.owner, ranks),
                    _message(received, lambda piece: piece.block.holder, ranks),
                )
            )
        owned_sizes = (sum(math.prod(task.shape) for task in each.owned) for each in self.rounds)
        self.most_owned = max(owned_sizes, default=0)
        self.most_sent = max((sum(each.sent.sizes) for each in self.rounds), default=0)
        self.most_received = max((sum(each.received.sizes) for each in self.rounds), default=0)


def _message(pieces: list[Piece], other: Callable[[Piece], int], ranks: int) -> Message:
    sizes = [0] * ranks
    for piece in pieces:
        sizes[other(piece)] += math.prod(piece.block.shape)
    return Message(sorted(pieces, key=other), sizes)
