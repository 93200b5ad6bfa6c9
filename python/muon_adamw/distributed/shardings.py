"""Where a parameter's elements are, and the ranks that work on it together."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core, compat
from .._dtensors import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_MOST_LISTS = 1024


class Axis(NamedTuple):
    """This rank's process group along one axis of a mesh."""

    group: dist.ProcessGroup
    order: tuple[int, ...]
    """The rank within that group of each place on the axis."""


@dataclass(frozen=True, eq=False)
class RankGroup:
    """The ranks that hold the shards of a parameter, or its replicas."""

    ranks: tuple[int, ...]
    """Global ranks, in row-major order over the axes."""
    axes: tuple[Axis, ...]
    """Only groups that exist already. There is none if this rank is alone."""
    are_replicas: bool
    device_type: str | None
    """Where they compute, if that need not be where the parameter is stored."""

    @cached_property
    def rank(self) -> int:
        return self.ranks.index(dist.get_rank())

    def device(self, stored_on: torch.device) -> torch.device:
        """Where their messages lie. Under CPU offload, that is the accelerator."""
        is_there = self.device_type in (None, stored_on.type)
        device = stored_on if is_there else _current_device(f"{self.device_type}")
        return usable_device(self.axes[0].group, device) if self.axes else device

    def sum_(self, tensor: Tensor) -> None:
        for axis in self.axes:
            dist.all_reduce(tensor, group=axis.group)


@dataclass(frozen=True, eq=False)
class Sharding:
    """How a parameter is spread over its ranks."""

    ranks: RankGroup
    shards: _core.Sharding

    @cached_property
    def local_shape(self) -> torch.Size:
        return torch.Size(self.shards.local_shape(self.ranks.rank))

    @cached_property
    def first_index(self) -> int:
        return self.shards.first_index(self.ranks.rank)


def ranks_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def usable_device(group: dist.ProcessGroup, preferred: torch.device) -> torch.device:
    """`preferred` if the group can send from it, and else the group's own device."""
    if preferred.type in (backends := _backends(group)):
        return preferred
    return group.bound_device_id or _current_device(next(iter(backends)))


def voting_device(
    group: dist.ProcessGroup, params: list[Tensor], mesh_types: list[str]
) -> torch.device:
    """The accelerator in use, if it has a back end of its own, and else the host.

    Beside such a back end, the host's may be in use by the thread of an asynchronous checkpoint.
    """
    backends, host = _backends(group), torch.device("cpu")
    kinds = {kind for kind, name in backends.items() if name != backends.get("cpu")}
    if kinds and (stored := next((p.device for p in params if p.device.type in kinds), None)):
        return stored
    kind = next((kind for kind in mesh_types if kind in kinds), None)
    return _current_device(kind) if kind else usable_device(group, host)


def _backends(group: dist.ProcessGroup) -> dict[str, str]:
    """By device type."""
    return dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))


def _current_device(kind: str) -> torch.device:
    return torch.empty(0, device=kind).device


class Shardings:
    """Finds the sharding of each parameter. Equal shardings are the same object."""

    def __init__(self, replicas: dist.ProcessGroup | None) -> None:
        self._replicas = replicas
        self._rank_groups: dict[object, RankGroup] = {}
        self._known: dict[object, Sharding | None] = {}
        self._of_lists: dict[object, tuple[object, list[Sharding | None]]] = {}
        """Comparing meshes is slow. The specs are kept, so that their ids stay their own."""

    def __call__(self, parameter: Tensor) -> Sharding | None:
        """None if this rank steps the parameter alone, and where it is stored."""
        return self._of_dtensor(parameter) if is_dtensor(parameter) else self._of_plain(parameter)

    def of_bucket(self, params: list[Tensor]) -> list[Sharding | None]:
        """For parameters of one class and device."""
        if not is_dtensor(params[0]):
            return list(map(self._of_plain, params))
        specs = compat.dtensor_specs(params)
        if (found := self._of_lists.get(key := (params[0].is_cpu, *map(id, specs)))) is None:
            if len(self._of_lists) > _MOST_LISTS:
                self._of_lists.clear()
            found = self._of_lists[key] = specs, list(map(self, params))
        return found[1]

    def _of_plain(self, parameter: Tensor) -> Sharding | None:
        if (shape := parameter.shape) not in self._known:
            self._known[shape] = None
            if self._replicas is not None and (size := self._replicas.size()) > 1:
                axes = (Axis(self._replicas, tuple(range(size))),)
                group = RankGroup(ranks_of(self._replicas), axes, True, None)
                self._known[shape] = self._sharding(group, shape, [])
        return self._known[shape]

    def _of_dtensor(self, parameter: DTensor) -> Sharding | None:
        key = parameter.shape, parameter.device_mesh, parameter.placements, parameter.is_cpu
        if key not in self._known:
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
        is_offloaded = parameter.is_cpu and mesh.device_type != "cpu"
        if not (placements or is_offloaded):
            return None
        here = mesh.get_coordinate() or ()

        def along(*axes: int) -> list[int]:
            places = tuple(slice(None) if axis in axes else at for axis, at in enumerate(here))
            return mesh.mesh[places].flatten().tolist()

        ranks = along(*placements)
        lines = [(mesh.get_group(axis), along(axis)) for axis in placements]
        if len(lines) > 1 and (world := _world_if_like(lines[0][0], len(ranks))):
            lines = [(world, ranks)]
        axes = tuple(
            Axis(group, tuple(dist.get_group_rank(group, rank) for rank in line))
            for group, line in lines
        )
        group = RankGroup(tuple(ranks), axes, False, mesh.device_type)
        return self._sharding(group, parameter.shape, [*placements.values()])

    def _sharding(
        self, group: RankGroup, shape: torch.Size, placements: list[tuple[int, int, int]]
    ) -> Sharding:
        sizes = tuple(len(axis.order) for axis in group.axes)
        group = self._rank_groups.setdefault((group.ranks, sizes, group.device_type), group)
        return Sharding(group, _core.Sharding(shape, placements, range(len(group.ranks))))


def _world_if_like(group: dist.ProcessGroup, size: int) -> dist.ProcessGroup | None:
    """The default group, if it has this size and the same back ends."""
    is_alike = dist.get_backend_config() == dist.get_backend_config(group)
    return dist.group.WORLD if is_alike and size == dist.get_world_size() else None
