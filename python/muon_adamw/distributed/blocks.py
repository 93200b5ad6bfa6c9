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
    """Blocks of one bucket, with the state that its elements have."""
    bucket = members[pieces[0].task.parameter][0]
    places = [(members[task.parameter][1], block.local) for task, block in pieces]
    columns = {}
    for entry in bucket.entries:
        whole = bucket.state(entry.name)
        if entry.sharding == "like_parameter":
            columns[entry.name] = cut(members, pieces, whole)
        elif entry.sharding == "per_block":
            columns[entry.name] = [whole[at][_scales(bucket, at, where)] for at, where in places]
        elif entry.name == _core.ROUNDING_COUNTER:
            columns[entry.name] = [whole[at] for at, _ in places]
    is_random = _core.ROUNDING_COUNTER in columns
    return replace(
        bucket,
        entries=[entry for entry in bucket.entries if entry.name in columns],
        originals=[bucket.originals[at] for at, _ in places],
        params=cut(members, pieces, bucket.params),
        grads=cut(members, pieces, bucket.grads),
        states=[
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ],
        offsets=[_offset(bucket, at, where) for at, where in places] if is_random else None,
    )


def _scales(bucket: Bucket, at: int, where: tuple[slice, ...]) -> tuple[slice, slice]:
    """The schema allows codes only where no cut falls within a block of them."""
    inner = bucket.params[at].shape[2:].numel()
    start, stop = where[1].start * inner, where[1].stop * inner
    return where[0], slice(start // _core.BLOCK, -(-stop // _core.BLOCK))


def _offset(bucket: Bucket, at: int, where: tuple[slice, ...]) -> int:
    shape = bucket.params[at].shape
    within = sum(part.start * shape[axis + 1 :].numel() for axis, part in enumerate(where))
    return within + (bucket.offsets[at] if bucket.offsets else 0)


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
