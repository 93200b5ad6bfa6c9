"""Turns buckets of sharded parameters into buckets of the plain tensors that this rank holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._bucket import Bucket
from .._dtensors import is_dtensor, local
from ..step.validate import check_tensors
from .context import DistributedContext
from .shardings import Sharding


def check_placements(bucket: Bucket) -> None:
    """Checks that gradients and state lie on the meshes of their parameters."""
    check_tensors(bucket)
    for at, (p, grad, state) in enumerate(
        zip(bucket.params, bucket.grads, bucket.states, strict=True)
    ):
        if _mesh(grad) != _mesh(p):
            raise ValueError(
                f"{bucket.label(at)}: it and its gradient are not on the same device mesh; compute "
                "the gradient anew"
            )
        for name in (entry.name for entry in bucket.entries if entry.sharding == "like_parameter"):
            if (_mesh(state[name]), _placements(state[name])) != (_mesh(p), _placements(p)):
                raise ValueError(
                    f"{bucket.label(at)}: its {name} is not sharded as it is; after sharding a "
                    "model, call optimizer.load_state_dict(optimizer.state_dict())"
                )


def _mesh(tensor: Tensor) -> object:
    return tensor.device_mesh if is_dtensor(tensor) else None


def _placements(tensor: Tensor) -> object:
    return tensor.placements if is_dtensor(tensor) else None


def find_misplaced(buckets: list[Bucket]) -> list[tuple[Bucket, int]]:
    """Gradients that are placed unlike their parameters, as sequence parallelism leaves them."""
    return [
        (bucket, at)
        for bucket in buckets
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


def localize(bucket: Bucket, context: DistributedContext) -> Iterator[Bucket]:
    """This rank's shards, apart for each group of ranks."""
    kinds: dict[object, list[int]] = defaultdict(list)
    for at, parameter in enumerate(bucket.params):
        sharding = context.sharding(parameter)
        kinds[sharding and sharding.ranks, type(local(parameter))].append(at)
        if sharding and not sharding.ranks.are_replicas:
            _check_shard(bucket, at, sharding)
    return (bucket.select(members, local) for members in kinds.values())


def _check_shard(bucket: Bucket, at: int, sharding: Sharding) -> None:
    expected = torch.Size(sharding.shards.local_shape(sharding.ranks.rank))
    sharded = [value for value in bucket.states[at].values() if is_dtensor(value)]
    for tensor in (bucket.params[at], bucket.grads[at], *sharded):
        found = local(tensor).shape
        if found != expected and found.numel() + expected.numel():
            raise ValueError(
                f"{bucket.label(at)}: this rank holds a shard of shape {tuple(found)}, but its "
                f"placements give {tuple(expected)}; shard it as distribute_tensor does"
            )
