"""Turns buckets of sharded parameters into buckets of the plain tensors that this rank holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .. import compat
from .._bucket import Bucket
from .._dtensors import is_dtensor, local
from .._groups import GEOMETRY_OPTIONS
from ..step.validate import check_tensors
from .shardings import Sharding, Shardings

_SHARDED = ("like_parameter", "per_block")
_KIND = attrgetter("shape", "dtype", "device")


def layout_of(bucket: Bucket) -> object:
    """All that `check` looks at in a bucket of DTensors, and None for other buckets.

    Those checks take far longer than comparing this with the last step's.
    """
    if not is_dtensor(bucket.params[0]):
        return None
    options = [getattr(bucket.options, name) for name in GEOMETRY_OPTIONS]
    entries = [(entry.name, entry.dtype) for entry in bucket.entries]
    layout: list[object] = [options, entries, torch.is_inference_mode_enabled()]
    try:
        for column in (bucket.params, bucket.grads, *map(bucket.state, bucket.state_names)):
            if is_dtensor(column[0]):
                layout.append(compat.dtensor_specs(column))
                column = compat.local_shards(column)
            layout += list(map(_KIND, column)), list(map(Tensor.stride, column))
    except (AttributeError, RuntimeError, TypeError):  # `check` will say what is wrong.
        return None
    return layout


def check(bucket: Bucket, sharding_of: Shardings) -> None:
    """Checks that gradients and state lie on the meshes of their parameters."""
    check_tensors(bucket)
    if not is_dtensor(bucket.params[0]):
        columns = bucket.grads, *map(bucket.state, bucket.state_names)
        if not any(map(is_dtensor, {type(t): t for each in columns for t in each}.values())):
            return
    for at, (p, grad, state) in enumerate(
        zip(bucket.params, bucket.grads, bucket.states, strict=True)
    ):
        if _mesh(grad) != _mesh(p):
            raise ValueError(
                f"{bucket.label(at)}: it and its gradient are not on the same device mesh; compute "
                "the gradient anew"
            )
        for name in (entry.name for entry in bucket.entries if entry.sharding in _SHARDED):
            if (_mesh(state[name]), _placements(state[name])) != (_mesh(p), _placements(p)):
                raise ValueError(
                    f"{bucket.label(at)}: its {name} is not sharded as it is; after sharding a "
                    "model, call optimizer.load_state_dict(optimizer.state_dict())"
                )
        if (sharding := sharding_of(p)) and not sharding.ranks.are_replicas:
            _check_shard(bucket, at, sharding)


def _mesh(tensor: Tensor) -> object:
    return tensor.device_mesh if is_dtensor(tensor) else None


def _placements(tensor: Tensor) -> object:
    return tensor.placements if is_dtensor(tensor) else None


def find_misplaced(buckets: list[Bucket]) -> list[tuple[Bucket, int]]:
    """Gradients that are placed unlike their parameters, as sequence parallelism leaves them."""
    return [
        (bucket, at)
        for bucket in buckets
        if is_dtensor(bucket.params[0])
        for at, (p, grad) in enumerate(zip(bucket.params, bucket.grads, strict=True))
        if _placements(grad) != _placements(p)
    ]


def place_gradients(misplaced: list[tuple[Bucket, int]]) -> None:
    """Gives the buckets redistributed copies. Those that only lack a sum are summed together."""
    sums: dict[object, list[tuple[Bucket, int]]] = defaultdict(list)
    for bucket, at in misplaced:
        p: Any = bucket.params[at]
        grad: Any = bucket.grads[at]
        pairs = list(zip(grad.placements, p.placements, strict=True))
        if all(a == b or (a.is_partial() and b.is_replicate()) for a, b in pairs):
            sums[grad.device_mesh, grad.placements, grad.dtype, grad.device].append((bucket, at))
        else:
            bucket.grads[at] = grad.redistribute(placements=p.placements)
    for members in sums.values():
        summed = _sum_packed([bucket.grads[at] for bucket, at in members])
        for (bucket, at), part in zip(members, summed, strict=True):
            bucket.grads[at] = part


def _sum_packed(grads: list[Any]) -> list[Tensor]:
    from torch.distributed.tensor import DTensor, Replicate

    mesh, parts = grads[0].device_mesh, [local(grad) for grad in grads]
    pending = [each if each.is_partial() else Replicate() for each in grads[0].placements]
    flat = DTensor.from_local(torch.cat([part.flatten() for part in parts]), mesh, pending)
    summed = local(flat.redistribute(placements=[Replicate()] * mesh.ndim)).to(parts[0].device)
    pieces = summed.split([part.numel() for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def localize(bucket: Bucket, sharding_of: Shardings) -> Iterator[Bucket]:
    """This rank's shards, apart for each group of ranks."""
    if not is_dtensor(bucket.params[0]):
        yield bucket
        return
    whole_columns = bucket.params, bucket.grads, *map(bucket.state, bucket.state_names)
    params, grads, *columns = map(compat.local_shards, whole_columns)
    states = list(map(dict, map(zip, repeat(bucket.state_names), zip(*columns, strict=True))))
    shardings = sharding_of.of_bucket(bucket.params)
    offsets = [sharding.first_index if sharding else 0 for sharding in shardings]
    shards = replace(bucket, params=params, grads=grads, states=states, offsets=offsets)
    kinds: dict[object, list[int]] = defaultdict(list)
    for at, sharding in enumerate(shardings):
        kinds[sharding and sharding.ranks, type(params[at])].append(at)
    yield from map(shards.take, kinds.values()) if len(kinds) > 1 else [shards]


def _check_shard(bucket: Bucket, at: int, sharding: Sharding) -> None:
    expected = sharding.local_shape
    sharded = [bucket.states[at][e.name] for e in bucket.entries if e.sharding == "like_parameter"]
    p, grad = bucket.params[at], bucket.grads[at]
    for tensor in (p, *sharded, *([grad] if _placements(grad) == _placements(p) else [])):
        found = local(tensor).shape
        if found != expected and found.numel() + expected.numel():
            raise ValueError(
                f"{bucket.label(at)}: this rank holds a shard of shape {tuple(found)}, but its "
                f"placements give {tuple(expected)}; shard it as distribute_tensor does"
            )
