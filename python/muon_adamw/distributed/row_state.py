"""Keeps state with an element for each row, such as NorMuon's, whole and equal on all ranks.

Checkpoints and owners can then change. In a step, each rank updates the rows of its own matrices in
a buffer of zeros, and one sum over the ranks puts them together.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core, compat
from .._bucket import Bucket
from .._state import State
from ..backends.protocol import Operation
from .shardings import RankGroup


class RowState:
    def __init__(self, members: list[tuple[Bucket, int]], device: torch.device) -> None:
        self._stored = [{n: b.states[at][n] for n in b.per_row_names} for b, at in members]
        sizes = [len(tensor) for state in self._stored for tensor in state.values()]
        self._buffer = torch.zeros(sum(sizes), dtype=members[0][0].state_dtype, device=device)
        parts = iter(self._buffer.split(sizes) if sizes else ())
        self._shared = [{name: next(parts) for name in state} for state in self._stored]

    def take(self, task: _core.Task) -> State:
        """The task's rows, copied to the buffer."""
        stored, shared = self._stored[task.parameter], self._shared[task.parameter]
        return {name: shared[name][task.rows].copy_(stored[name][task.rows]) for name in stored}

    def share(self, updated_in_place: list[_core.Task], ranks: RankGroup) -> list[Operation]:
        def run() -> None:
            for task in updated_in_place:
                self.take(task)
            dist.all_reduce(self._buffer, group=ranks.group)
            compat.copy_all(_tensors(self._stored), _tensors(self._shared))

        return [Operation(run)] if len(self._buffer) else []


def _tensors(states: list[State]) -> list[Tensor]:
    return [tensor for state in states for tensor in state.values()]
