"""Cuts blocks out of the shards that this rank holds."""

import math
from dataclasses import replace

from torch import Tensor

from .. import _core
from .._bucket import Bucket
from .instructions import Piece

Members = list[tuple[Bucket, int]]
"""The plan's parameters: each one's bucket, and its position there."""


def cut(members: Members, pieces: list[Piece], tensors: list[Tensor]) -> list[Tensor]:
    """These blocks of a list that has a tensor for each member of their bucket."""
    return [
        tensor if tensor.shape == block.shape else tensor[block.local]
        for task, block in pieces
        for tensor in [tensors[members[task.parameter][1]]]
    ]


def blocks_of(members: Members, pieces: list[Piece]) -> Bucket:
    """Blocks of one bucket, with the state that their elements have."""
    bucket = members[pieces[0].task.parameter][0]
    places = [members[task.parameter][1] for task, _ in pieces]
    columns = {}
    for entry in bucket.entries:
        column = bucket.state(entry.name)
        if entry.sharding == "like_parameter":
            columns[entry.name] = cut(members, pieces, column)
        elif entry.sharding == "per_block":
            pairs = zip(places, pieces, strict=True)
            columns[entry.name] = [column[at][_scales_of(piece.block)] for at, piece in pairs]
        elif entry.sharding == "replicated":
            columns[entry.name] = [column[at] for at in places]
    rows = zip(*columns.values(), strict=True)
    return replace(
        bucket,
        entries=[entry for entry in bucket.entries if entry.name in columns],
        originals=[bucket.originals[at] for at in places],
        params=cut(members, pieces, bucket.params),
        grads=cut(members, pieces, bucket.grads),
        states=[dict(zip(columns, row, strict=True)) for row in rows],
        offsets=[block.first_index for _, block in pieces],
    )


def _scales_of(block: _core.Block) -> tuple[slice, slice]:
    """State has 8-bit codes only where no cut falls between two that share a scale."""
    rows, columns = block.local[:2]
    inner = math.prod(block.shape[2:])
    first, end = (edge * inner / _core.BLOCK for edge in (columns.start, columns.stop))
    return rows, slice(int(first), math.ceil(end))


def parts_of(bucket: Bucket, task: _core.Task) -> dict[str, slice]:
    """Where the task's matrices are in each entry of the state that belongs to whole matrices."""
    first = task.rows.start * task.count // (task.rows.stop - task.rows.start)
    blocks = len(bucket.options.muon_split_sizes or [None])
    parts = {
        "per_row": task.rows,
        "per_matrix": slice(first * blocks, (first + task.count) * blocks),
    }
    return {
        entry.name: parts[entry.sharding] for entry in bucket.entries if entry.sharding in parts
    }
