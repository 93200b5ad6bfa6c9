"""Turns work on sharded parameters into work on the plain tensors that this rank holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._work import Work, check_tensors
from .cluster import Cluster
from .dtensors import is_dtensor, local
from .layouts import Layout, Peers


def check_placements(work: Work) -> None:
    """Checks that gradients and state lie on the meshes of their parameters."""
    check_tensors(work)
    for at, (p, grad, state) in enumerate(zip(work.params, work.grads, work.states, strict=True)):
        if _mesh(grad) != _mesh(p):
            raise ValueError(
                f"{work.label(at)}: it and its gradient are not on the same device mesh; compute "
                "the gradient anew"
            )
        for name, value in state.items():
            is_whole = name in ("step", _core.ROW_MOMENT) or not isinstance(value, Tensor)
            if not is_whole and (_mesh(value), _placements(value)) != (_mesh(p), _placements(p)):
                raise ValueError(
                    f"{work.label(at)}: its {name} is not sharded as it is; after sharding a "
                    "model, call optimizer.load_state_dict(optimizer.state_dict())"
                )


def _mesh(tensor: Tensor) -> object:
    return tensor.device_mesh if is_dtensor(tensor) else None


def _placements(tensor: Tensor) -> object:
    return tensor.placements if is_dtensor(tensor) else None


def find_misplaced(works: list[Work]) -> list[tuple[Work, int]]:
    """Gradients that are placed unlike their parameters, as sequence parallelism leaves them."""
    return [
        (work, at)
        for work in works
        for at, (p, grad) in enumerate(zip(work.params, work.grads, strict=True))
        if _placements(grad) != _placements(p)
    ]


def place_gradients(misplaced: list[tuple[Work, int]]) -> None:
    """Gives the works redistributed copies. Those that only lack a sum are summed together."""
    sums: dict[object, list[tuple[Work, int]]] = defaultdict(list)
    for work, at in misplaced:
        p: Any = work.params[at]
        grad: Any = work.grads[at]
        pairs = list(zip(grad.placements, p.placements, strict=True))
        if all(a == b or (a.is_partial() and b.is_replicate()) for a, b in pairs):
            sums[grad.device_mesh, grad.placements, grad.dtype, grad.device].append((work, at))
        else:
            work.grads[at] = grad.redistribute(placements=p.placements)
    for members in sums.values():
        summed = _sum_packed([work.grads[at] for work, at in members])
        for (work, at), part in zip(members, summed, strict=True):
            work.grads[at] = part


def _sum_packed(grads: list[Any]) -> list[Tensor]:
    from torch.distributed.tensor import DTensor, Replicate

    mesh, parts = grads[0].device_mesh, [local(grad) for grad in grads]
    pending = [each if each.is_partial() else Replicate() for each in grads[0].placements]
    flat = DTensor.from_local(torch.cat([part.flatten() for part in parts]), mesh, pending)
    summed = local(flat.redistribute(placements=[Replicate()] * mesh.ndim)).to(parts[0].device)
    pieces = summed.split([part.numel() for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def localize(work: Work, cluster: Cluster) -> Iterator[tuple[Peers | None, Work, list[Layout]]]:
    """The work on this rank's shards, apart for each set of peers, with the shards' layouts."""
    positions = {id(p): position for position, p in enumerate(work.group["params"])}
    layouts = [cluster.layout(p) for p in work.params]
    kinds: dict[tuple[Peers | None, type], list[int]] = defaultdict(list)
    for at, layout in enumerate(layouts):
        kinds[layout.peers if layout else None, type(local(work.params[at]))].append(at)
        if layout and not layout.peers.are_replicas:
            _check_shard(work, at, layout)
    for (peers, _), members in kinds.items():
        shard = Work(
            work.index,
            work.group | {"params": []},
            work.options,
            [local(work.params[at]).detach() for at in members],
            [local(work.grads[at]) for at in members],
            [{name: local(value) for name, value in work.states[at].items()} for at in members],
            positions=[positions[id(work.params[at])] for at in members],
        )
        yield peers, shard, [layout for at in members if (layout := layouts[at])]


def _check_shard(work: Work, at: int, layout: Layout) -> None:
    expected = torch.Size(layout.sharding.local_shape(layout.peers.rank))
    sharded = [value for value in work.states[at].values() if is_dtensor(value)]
    for tensor in (work.params[at], work.grads[at], *sharded):
        found = local(tensor).shape
        if found != expected and found.numel() + expected.numel():
            raise ValueError(
                f"{work.label(at)}: this rank holds a shard of shape {tuple(found)}, but its "
                f"placements give {tuple(expected)}; shard it as distribute_tensor does"
            )


def local_works(tasks: list[tuple[Work, int, _core.Task]]) -> Iterator[Work]:
    """Ordinary work on the heads and experts that this rank holds whole."""
    alike: dict[object, list[tuple[Work, int, _core.Task]]] = defaultdict(list)
    for shard, at, task in tasks:
        alike[id(shard), task.count].append((shard, at, task))
    for members in alike.values():
        shard, _, first = members[0]
        options = _core.task_options(shard.options, first.count)
        work = replace(shard, options=options, params=[], grads=[], states=[], positions=[])
        for _, at, task in members:
            (block,), state = task.blocks, shard.states[at]
            work.params.append(shard.weights[at][block.local])
            work.grads.append(shard.grads[at][block.local])
            work.states.append({_core.MOMENTUM: state[_core.MOMENTUM][block.local]})
            if options.normuon_beta2 is not None:
                work.states[-1][_core.ROW_MOMENT] = state[_core.ROW_MOMENT][task.rows]
            work.positions.append(shard.positions[at])
        yield work
