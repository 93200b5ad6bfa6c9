"""State that belongs to whole matrices, such as NorMuon's and the graft's, when those are sharded.

It is whole and equal on all ranks, so that checkpoints and owners can change. In a step, each rank
updates the part of its own matrices in a buffer of zeros, and one sum puts the parts together.
"""

from functools import partial

import torch

from .. import _core, compat
from .._state import State
from ..backends.protocol import Operation
from .blocks import Members, parts_of
from .mean_squares import MeanSquares
from .shardings import RankGroup

_OF_MATRICES = ("per_row", "per_matrix")


class MatrixState:
    def __init__(self, members: Members, ranks: RankGroup, mean_squares: MeanSquares) -> None:
        self._members, self._ranks, self._mean_squares = members, ranks, mean_squares
        buckets = dict.fromkeys(bucket for bucket, _ in members)
        names = {b: [e.name for e in b.entries if e.sharding in _OF_MATRICES] for b in buckets}
        self._stored = {
            (index, name): bucket.states[at][name]
            for index, (bucket, at) in enumerate(members)
            for name in names[bucket]
        }
        if not self._stored:
            return
        sizes, first = [each.numel() for each in self._stored.values()], members[0][0]
        device = ranks.device(first.device)
        self._buffer = torch.zeros(sum(sizes), dtype=first.state_dtype, device=device)
        pairs = zip(self._stored.items(), self._buffer.split(sizes), strict=True)
        self._shared = {key: part.view_as(stored) for (key, stored), part in pairs}
        self._measured = mean_squares.measure(members).to(self._buffer)

    def sum_mean_squares(self) -> list[Operation]:
        if not self._mean_squares.count or self._ranks.are_replicas:
            return []
        return [Operation(partial(self._ranks.sum_, self._measured))]

    def take(self, tasks: list[_core.Task]) -> list[State]:
        """What orthogonalising each task reads and writes, in the buffers."""
        states: list[State] = [{} for _ in tasks]
        targets, sources = [], []
        for task, state in zip(tasks, states, strict=True):
            for name, part in parts_of(self._members[task.parameter][0], task).items():
                state[name] = self._shared[task.parameter, name][part]
                targets.append(state[name])
                sources.append(self._stored[task.parameter, name][part])
                if name == _core.GRAFT:
                    place = self._mean_squares.place(task.parameter, part)
                    state[_core.GRADIENT_MEAN_SQUARE] = self._measured[place]
        compat.copy_all(targets, sources)
        return states

    def share(self, updated_in_place: list[_core.Task]) -> list[Operation]:
        def run() -> None:
            self.take(updated_in_place)
            self._ranks.sum_(self._buffer)
            compat.copy_all([*self._stored.values()], [*self._shared.values()])

        return [Operation(run)] if self._stored else []
