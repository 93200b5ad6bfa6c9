"""State that belongs to whole matrices, such as NorMuon's and the graft's, when those are sharded.

It is whole and equal on all ranks, so that checkpoints and owners can change. In a step, each rank
updates the part of its own matrices in a buffer of zeros, and one sum puts the parts together.
"""

import math
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core, compat
from .._bucket import Bucket
from .._state import State
from ..backends.protocol import Operation
from .schedule import Piece
from .shardings import RankGroup

_OF_MATRICES = ("per_row", "per_matrix")


def parts_of(bucket: Bucket, task: _core.Task) -> dict[str, slice]:
    """Where the task's matrices are in each such entry."""
    first = task.rows.start * task.count // (task.rows.stop - task.rows.start)
    blocks = len(bucket.options.muon_split_sizes or [None])
    parts = {
        "per_row": task.rows,
        "per_matrix": slice(first * blocks, (first + task.count) * blocks),
    }
    return {
        entry.name: parts[entry.sharding] for entry in bucket.entries if entry.sharding in parts
    }


class MatrixState:
    def __init__(self, members: list[tuple[Bucket, int]], ranks: RankGroup) -> None:
        self._members, self._ranks = members, ranks
        self._stored = [
            {
                e.name: bucket.states[at][e.name]
                for e in bucket.entries
                if e.sharding in _OF_MATRICES
            }
            for bucket, at in members
        ]
        self._buffer, self._shared = self._zeros(self._stored)
        grafts = [
            {n: t[:, 0] for n, t in each.items() if n == _core.GRAFT} for each in self._stored
        ]
        self._mean_square_buffer, self._mean_squares = self._zeros(grafts)

    def _zeros(self, like: list[State]) -> tuple[Tensor, list[State]]:
        sizes, first = [t.numel() for t in _tensors(like)], self._members[0][0]
        device = self._ranks.device(first.device)
        buffer = torch.zeros(sum(sizes), dtype=first.state_dtype, device=device)
        parts = iter(buffer.split(sizes) if sizes else ())
        return buffer, [{n: next(parts).view(t.shape) for n, t in each.items()} for each in like]

    def measure_gradients(self, pieces: list[Piece]) -> list[Operation]:
        """The graft's mean(G²) of each matrix, from these blocks and one sum over all shards."""
        if not len(self._mean_square_buffer):
            return []
        for task, block in pieces:
            bucket, at = self._members[task.parameter]
            if part := parts_of(bucket, task).get(_core.GRAFT):
                share = _share_of_mean_square(bucket.grads[at][block.local], bucket, task, block)
                total = self._mean_squares[task.parameter][_core.GRAFT][part]
                total += share.to(total)
        run = partial(self._sum, self._mean_square_buffer)
        return [] if self._ranks.are_replicas else [Operation(run)]

    def take(self, task: _core.Task) -> State:
        """What orthogonalising the task reads and writes, in the buffers."""
        stored, shared = self._stored[task.parameter], self._shared[task.parameter]
        parts = parts_of(self._members[task.parameter][0], task)
        state = {name: shared[name][part].copy_(stored[name][part]) for name, part in parts.items()}
        if part := parts.get(_core.GRAFT):
            state[_core.GRADIENT_MEAN_SQUARE] = self._mean_squares[task.parameter][_core.GRAFT][
                part
            ]
        return state

    def share(self, updated_in_place: list[_core.Task]) -> list[Operation]:
        def run() -> None:
            for task in updated_in_place:
                self.take(task)
            self._sum(self._buffer)
            compat.copy_all(_tensors(self._stored), _tensors(self._shared))

        return [Operation(run)] if len(self._buffer) else []

    def _sum(self, buffer: Tensor) -> None:
        dist.all_reduce(buffer, group=self._ranks.group)


def _tensors(states: list[State]) -> list[Tensor]:
    return [tensor for state in states for tensor in state.values()]


def _share_of_mean_square(
    gradient: Tensor, bucket: Bucket, task: _core.Task, block: _core.Block
) -> Tensor:
    """What one block adds to the mean square of each of the task's matrices."""
    geometry = _core.task_options(bucket.options, task.count).geometry(task.shape)
    count, repeats, period, columns = geometry.view
    starts, sizes, _ = zip(*geometry.parts, strict=True)
    if count * len(sizes) == 1:
        norm = torch.linalg.vector_norm(gradient, dtype=torch.float64)
        return norm.square() / math.prod(task.shape)  # type: ignore[no-any-return]
    axes = list(zip(task.shape, block.within, strict=True))
    if geometry.transposed:
        gradient, axes[-2:] = gradient.mT, axes[:-3:-1]
    # Axes that lie within one row are summed first. The others get the index of their row.
    squares, offsets, stride = gradient.double().square(), torch.zeros((), dtype=torch.long), 1
    for size, within in reversed(axes):
        if not offsets.ndim and columns % (stride * size) == 0:
            squares = squares.sum(-1)
        else:
            offsets = stride * torch.arange(size)[within].view(-1, *[1] * offsets.ndim) + offsets
        stride *= size
    rows = offsets // columns
    parts = torch.bucketize(rows % period, torch.tensor(starts), right=True) - 1
    matrices = rows // (repeats * period) * len(sizes) + parts
    sums = squares.new_zeros(count * len(sizes))
    sums.index_put_((matrices.flatten().to(sums.device),), squares.flatten(), accumulate=True)
    return sums / sums.new_tensor(sizes * count) / (repeats * columns)
