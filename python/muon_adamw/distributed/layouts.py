"""Where a parameter's elements are, and the ranks that work on it together."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core
from .dtensors import is_cut

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Peers:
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
        """May make a group, and so wait for the peers."""
        backend = dist.get_backend_config(self.template)
        for known in (self.template, dist.group.WORLD):
            if known and (ranks_of(known), dist.get_backend_config(known)) == (self.ranks, backend):
                return known
        made = dist.new_group(list(self.ranks), backend=backend, use_local_synchronization=True)
        return cast("dist.ProcessGroup", made)

    def device(self, stored_on: torch.device) -> torch.device:
        """Where their messages lie. Under CPU offload, that is the accelerator."""
        is_there = self.device_type in (None, stored_on.type)
        return usable_device(
            self.template, stored_on if is_there else torch.device(f"{self.device_type}")
        )


@dataclass(frozen=True, eq=False)
class Layout:
    """How a parameter is spread over its peers."""

    peers: Peers
    sharding: _core.Sharding


def ranks_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def usable_device(group: dist.ProcessGroup, preferred: torch.device) -> torch.device:
    """`preferred` if the group's back ends can send from it, and else a device that they can."""
    kinds = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    return preferred if preferred.type in kinds else torch.device(kinds[0])


class Layouts:
    """Finds the layouts of parameters. Like ones get the same object."""

    def __init__(self, replicas: dist.ProcessGroup | None) -> None:
        self._replicas = replicas
        self._peers: dict[Peers, Peers] = {}
        self._known: dict[object, Layout | None] = {}

    def of_plain(self, parameter: Tensor) -> Layout | None:
        if self._replicas is None or self._replicas.size() == 1:
            return None
        if (shape := parameter.shape) not in self._known:
            peers = Peers(ranks_of(self._replicas), True, None, self._replicas)
            self._known[shape] = self._layout(peers, shape, [], [0] * len(peers.ranks))
        return self._known[shape]

    def of_dtensor(self, parameter: DTensor) -> Layout | None:
        """None if this rank holds all of it."""
        if (
            key := (parameter.shape, parameter.device_mesh, parameter.placements)
        ) not in self._known:
            self._known[key] = self._from_mesh(parameter)
        return self._known[key]

    def _from_mesh(self, parameter: DTensor) -> Layout | None:
        mesh = parameter.device_mesh
        placements: tuple[Any, ...] = parameter.placements
        cuts = {
            axis: (
                placement.dim % parameter.ndim,
                mesh.size(axis),
                getattr(placement, "split_factor", 1),
            )
            for axis, placement in enumerate(placements)
            if is_cut(placement) and mesh.size(axis) > 1
        }
        if not cuts:
            return None
        here = enumerate(mesh.get_coordinate() or ())
        seated = mesh.mesh[tuple(slice(None) if axis in cuts else at for axis, at in here)]
        seats = {rank: seat for seat, rank in enumerate(seated.flatten().tolist())}
        template = mesh.get_group(min(cuts))
        ranks = ranks_of(template) if len(cuts) == 1 else tuple(sorted(seats))
        peers = Peers(ranks, False, mesh.device_type, template)
        return self._layout(peers, parameter.shape, [*cuts.values()], [seats[r] for r in ranks])

    def _layout(
        self, peers: Peers, shape: torch.Size, cuts: list[tuple[int, int, int]], seats: list[int]
    ) -> Layout:
        return Layout(self._peers.setdefault(peers, peers), _core.Sharding(shape, cuts, seats))
