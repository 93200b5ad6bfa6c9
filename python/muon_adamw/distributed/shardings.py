"""Where a parameter's elements are, and the ranks that work on it together."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core, compat

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class RankGroup:
    """The ranks that hold the shards of a parameter, or its replicas."""

    ranks: tuple[int, ...]
    """Global ranks, in the order of the process group."""
    are_replicas: bool
    device_type: str | None
    """Where they compute, if that need not be where the parameter is stored."""
    template: dist.ProcessGroup = field(compare=False)
    """A group with the right back end, and usually these very ranks."""

    @cached_property
    def rank(self) -> int:
        return self.ranks.index(dist.get_rank())

    @cached_property
    def group(self) -> dist.ProcessGroup:
        """May make a group, and so wait for its ranks."""
        backend = dist.get_backend_config(self.template)
        for known in (self.template, dist.group.WORLD):
            if known and (ranks_of(known), dist.get_backend_config(known)) == (self.ranks, backend):
                return known
        made = dist.new_group(list(self.ranks), backend=backend, use_local_synchronization=True)
        return cast("dist.ProcessGroup", made)

    def device(self, stored_on: torch.device) -> torch.device:
        """Where their messages lie. Under CPU offload, that is the accelerator."""
        is_there = self.device_type in (None, stored_on.type)
        device = stored_on if is_there else _current_device(f"{self.device_type}")
        return usable_device(self.template, [device])


@dataclass(frozen=True, eq=False)
class Sharding:
    """How a parameter is spread over its ranks."""

    ranks: RankGroup
    shards: _core.Sharding


def ranks_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def usable_device(group: dist.ProcessGroup, preferred: Iterable[torch.device]) -> torch.device:
    """The first of `preferred` that the group can send from, or else the group's own device."""
    kinds = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    found = next((device for device in preferred if device.type in kinds), None)
    return found or group.bound_device_id or _current_device(kinds[0])


def _current_device(kind: str) -> torch.device:
    return torch.empty(0, device=kind).device


class Shardings:
    """Finds the sharding of each parameter. Equal shardings are the same object."""

    def __init__(self, replicas: dist.ProcessGroup | None) -> None:
        self._replicas = replicas
        self._rank_groups: dict[RankGroup, RankGroup] = {}
        self._known: dict[object, Sharding | None] = {}

    def of_plain(self, parameter: Tensor) -> Sharding | None:
        if self._replicas is None or self._replicas.size() == 1:
            return None
        if (shape := parameter.shape) not in self._known:
            group = RankGroup(ranks_of(self._replicas), True, None, self._replicas)
            self._known[shape] = self._sharding(group, shape, [], [0] * len(group.ranks))
        return self._known[shape]

    def of_dtensor(self, parameter: DTensor) -> Sharding | None:
        """None if this rank holds all of it."""
        if (
            key := (parameter.shape, parameter.device_mesh, parameter.placements)
        ) not in self._known:
            self._known[key] = self._from_mesh(parameter)
        return self._known[key]

    def _from_mesh(self, parameter: DTensor) -> Sharding | None:
        mesh = parameter.device_mesh
        given: tuple[Any, ...] = parameter.placements
        placements = {
            axis: (
                placement.dim % parameter.ndim,
                mesh.size(axis),
                getattr(placement, "split_factor", 1),
            )
            for axis, placement in enumerate(given)
            if compat.is_shard_placement(placement) and mesh.size(axis) > 1
        }
        if not placements:
            return None
        here = enumerate(mesh.get_coordinate() or ())
        submesh = mesh.mesh[tuple(slice(None) if axis in placements else at for axis, at in here)]
        indices = {rank: index for index, rank in enumerate(submesh.flatten().tolist())}
        template = mesh.get_group(min(placements))
        ranks = ranks_of(template) if len(placements) == 1 else tuple(sorted(indices))
        group = RankGroup(ranks, False, mesh.device_type, template)
        return self._sharding(
            group, parameter.shape, [*placements.values()], [indices[r] for r in ranks]
        )

    def _sharding(
        self,
        group: RankGroup,
        shape: torch.Size,
        placements: list[tuple[int, int, int]],
        indices: list[int],
    ) -> Sharding:
        return Sharding(
            self._rank_groups.setdefault(group, group), _core.Sharding(shape, placements, indices)
        )
