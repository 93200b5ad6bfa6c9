"""The graft's mean(G²) of each matrix, from the blocks of it that a rank holds."""

import math
from collections import defaultdict
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from .. import _core, compat
from .._bucket import Bucket
from .blocks import Members, cut, parts_of
from .instructions import Accumulate, Instruction, Piece


class MeanSquares:
    """Knows once and for all which matrix each partial sum belongs to."""

    def __init__(self, members: Members, instructions: list[Instruction]) -> None:
        counts = [len(bucket.states[at].get(_core.GRAFT, ())) for bucket, at in members]
        *self._starts, self.count = accumulate(counts, initial=0)
        pieces = [
            piece
            for each in instructions
            if isinstance(each, Accumulate) and each.directions
            for piece in each.pieces
            if counts[piece.task.parameter]
        ]
        # By bucket and by the axes to sum, which are None for all of them.
        kinds: dict[tuple[Bucket, tuple[int, ...] | None], list[tuple[Piece, Tensor, Tensor]]]
        kinds = defaultdict(list)
        for piece in pieces:
            bucket = members[piece.task.parameter][0]
            axes, matrices, sizes = _matrices_of(bucket, piece)
            place = self.place(piece.task.parameter, parts_of(bucket, piece.task)[_core.GRAFT])
            kinds[bucket, axes].append((piece, place.start + matrices, sizes))
        self._kinds = [(axes, [row[0] for row in rows]) for (_, axes), rows in kinds.items()]
        if rows := [row for each in kinds.values() for row in each]:
            device = members[0][0].device
            with torch.inference_mode(False):
                self._matrices = torch.cat([row[1] for row in rows]).to(device)
                self._sizes = torch.cat([row[2] for row in rows]).to(device)

    def place(self, parameter: int, matrices: slice) -> slice:
        start = self._starts[parameter]
        return slice(start + matrices.start, start + matrices.stop)

    def measure(self, members: Members) -> Tensor:
        """This rank's share of each. The shares of all ranks add up to the mean squares."""
        total = torch.zeros(self.count, dtype=torch.float64, device=members[0][0].device)
        norms = []
        for axes, pieces in self._kinds:
            grads = cut(members, pieces, members[pieces[0].task.parameter][0].grads)
            if axes is None:
                norms.append(torch.stack(compat.foreach_norm(grads, 2, dtype=torch.float64)))
            else:
                # The added axis keeps an empty list of axes from meaning all of them.
                norm = partial(torch.linalg.vector_norm, dim=(*axes, -1), dtype=torch.float64)
                norms += [norm(grad.unsqueeze(-1)).flatten() for grad in grads]
        if norms:
            shares = torch.cat(norms).square_().div_(self._sizes)
            total.index_put_((self._matrices,), shares, accumulate=True)
        return total


def _matrices_of(bucket: Bucket, piece: Piece) -> tuple[tuple[int, ...] | None, Tensor, Tensor]:
    """The axes of a block that lie within one row. For each sum over those, the index of its
    matrix in the task, and that matrix's size."""
    task, block = piece
    geometry = _core.task_options(bucket.options, task.count).geometry(task.shape)
    count, repeats, period, columns = geometry.view
    starts, heights, _ = zip(*geometry.parts, strict=True)
    with torch.device("cpu"):
        if count * len(heights) == 1:
            return None, torch.tensor([0]), torch.tensor([math.prod(task.shape)])
        order = list(range(len(task.shape)))
        if geometry.transposed:
            order[-2:] = order[:-3:-1]
        summed, offsets, stride = [], torch.zeros([1] * len(order), dtype=torch.long), 1
        for axis in reversed(order):
            if columns % (stride * task.shape[axis]) == 0:
                summed.append(axis)
            else:
                indices = torch.arange(task.shape[axis])[block.within[axis]]
                offsets = offsets + stride * indices.view(-1, *[1] * (len(order) - 1 - axis))
            stride *= task.shape[axis]
        rows = offsets.flatten() // columns
        parts = torch.bucketize(rows % period, torch.tensor(starts), right=True) - 1
        matrices = rows // (repeats * period) * len(heights) + parts
        return tuple(summed), matrices, torch.tensor(heights)[parts] * (repeats * columns)
