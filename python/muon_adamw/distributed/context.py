"""What an optimizer knows about other ranks, and keeps from one step to the next."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import compat
from .._dtensors import is_dtensor
from .._groups import Group
from .description import Description
from .replicas import Replicas
from .shardings import Shardings, ranks_of, voting_device

if TYPE_CHECKING:
    from .mean_squares import MeanSquares
    from .schedule import Schedule


def is_running() -> bool:
    """Whether this process is one of a `torch.distributed` job."""
    return dist.is_available() and dist.is_initialized()


def has_dtensors(groups: list[Group]) -> bool:
    return any(is_dtensor(p) for group in groups for p in group["params"])


class DistributedContext:
    """A copy keeps the process group. A pickle cannot, and its replicas each do all the work."""

    def __init__(
        self,
        process_group: dist.ProcessGroup | Literal["auto"] | None,
        wrapper: weakref.ref[DistributedDataParallel] | None = None,
    ) -> None:
        is_group = dist.is_available() and isinstance(process_group, dist.ProcessGroup)
        is_auto = isinstance(process_group, str) and process_group == "auto"
        if not (is_group or is_auto or process_group is None):
            raise TypeError(
                f"process_group={process_group!r} is no process group that this rank is in; pass "
                "torch.distributed.group.WORLD, mesh.get_group(...), 'auto' or None"
            )
        self._given, self._wrapper = process_group, wrapper
        self.replicas = Replicas() if is_auto else None
        """None unless they are looked for."""
        self.guards_closures = True
        self._use(None if isinstance(process_group, str) else process_group)

    def _use(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group, self.sharding = process_group, Shardings(process_group)
        self.planned: dict[object, tuple[Schedule, MeanSquares]] = {}
        self.checked: list[object] = []
        """The layouts of the buckets that passed their checks in the last step."""
        self.description = Description()
        self._host_memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def share_with(self, found: dist.ProcessGroup | None) -> None:
        if found is not self.process_group:
            self._use(found)

    @property
    def is_assumed(self) -> bool:
        """Whether the process group was found and not given, so that nobody vouches for it."""
        return self.replicas is not None and self.process_group is not None

    @classmethod
    def of_model(cls, model: nn.Module) -> DistributedContext:
        """The ranks of a DDP wrapper, unless it leaves some trainable parameters to each rank."""
        wrapper = compat.uncompiled(model)
        if not isinstance(wrapper, DistributedDataParallel):
            return cls("auto")
        trained = (name for name, p in wrapper.module.named_parameters() if p.requires_grad)
        if not wrapper.parameters_to_ignore.isdisjoint(trained):
            return cls(None)
        return cls(wrapper.process_group, weakref.ref(wrapper))

    def __deepcopy__(self, _: dict[int, Any]) -> DistributedContext:
        return DistributedContext(self._given, self._wrapper)

    def __reduce__(self) -> tuple[type[DistributedContext], tuple[str | None]]:
        return DistributedContext, ("auto" if self.replicas else None,)

    def takes_part(self, groups: list[Group]) -> bool:
        """Whether a step involves other ranks. Libraries swap parameters into live groups."""
        if (wrapper := self._wrapper and self._wrapper()) and compat.is_joining(wrapper):
            return False  # Under join(), ranks that have run out of data no longer step.
        return is_running() and (self.process_group is not None or has_dtensors(groups))

    def channels(self, groups: list[Group]) -> list[tuple[dist.ProcessGroup, torch.device]]:
        """Groups through which, one after another, news reaches all ranks that share anything."""
        params = [p for group in groups for p in group["params"]]
        specs = filter(None, compat.dtensor_specs(params))
        meshes = {id(spec.mesh): spec.mesh for spec in specs}.values()
        if dist.group.WORLD and any(mesh.size() == dist.get_world_size() for mesh in meshes):
            found = [dist.group.WORLD]
        else:
            found = [] if self.process_group is None else [self.process_group]
            for mesh in meshes:
                found += [] if mesh.get_coordinate() is None else mesh.get_all_groups()
            found = list({ranks_of(group): group for group in found if group.size() > 1}.values())
        kinds = [mesh.device_type for mesh in meshes]
        return [(group, voting_device(group, params, kinds)) for group in found]

    def memory(self, size: int, device: torch.device) -> Tensor:
        """Scratch bytes. The host's are kept, because fresh pages cost as much as sending them."""
        if device.type != "cpu":
            return torch.empty(size, dtype=torch.uint8, device=device)
        if len(self._host_memory) < size:
            with torch.inference_mode(False):
                self._host_memory = torch.empty(size, dtype=torch.uint8, device=device)
        return self._host_memory[:size]
