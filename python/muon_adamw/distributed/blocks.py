"""Cuts blocks out of the shards that this rank holds."""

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
    """Blocks of one bucket. Master weights take the parameters' place."""
    bucket = members[pieces[0].task.parameter][0]
    entries = [entry for entry in bucket.entries if entry.name != _core.MASTER]
    names = [entry.name for entry in entries if entry.sharding == "like_parameter"]
    columns = [cut(members, pieces, bucket.state(name)) for name in names]
    return replace(
        bucket,
        entries=entries,
        originals=[bucket.originals[members[task.parameter][1]] for task, _ in pieces],
        params=cut(members, pieces, bucket.weights),
        grads=cut(members, pieces, bucket.grads),
        states=[dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)],
    )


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
