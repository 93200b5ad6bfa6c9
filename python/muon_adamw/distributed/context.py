"""What an optimizer knows about other ranks, and keeps from one step to the next."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import compat
from .._dtensors import is_dtensor
from .._groups import Group
from .description import Description
from .shardings import Shardings, ranks_of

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
        process_group: dist.ProcessGroup | None,
        wrapper: weakref.ref[DistributedDataParallel] | None = None,
    ) -> None:
        if process_group is not None and not (
            dist.is_available() and isinstance(process_group, dist.ProcessGroup)
        ):
            raise TypeError(
                f"process_group={process_group!r} is no process group that this rank is in; pass "
                "torch.distributed.group.WORLD, mesh.get_group(...) or None"
            )
        self.process_group = process_group
        self._wrapper = wrapper
        self.sharding = Shardings(process_group)
        self.planned: dict[object, tuple[Schedule, MeanSquares]] = {}
        self.checked: list[object] = []
        """The layouts of the buckets that passed their checks in the last step."""
        self.description = Description()
        self._host_memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    @classmethod
    def of_model(cls, model: nn.Module) -> DistributedContext:
        """The ranks of a DDP wrapper, unless it leaves some trainable parameters to each rank."""
        wrapper = compat.uncompiled(model)
        if not isinstance(wrapper, DistributedDataParallel):
            return cls(None)
        trained = (name for name, p in wrapper.module.named_parameters() if p.requires_grad)
        if not wrapper.parameters_to_ignore.isdisjoint(trained):
            return cls(None)
        return cls(wrapper.process_group, weakref.ref(wrapper))

    def __deepcopy__(self, _: dict[int, Any]) -> DistributedContext:
        return DistributedContext(self.process_group, self._wrapper)

    def __reduce__(self) -> tuple[type[DistributedContext], tuple[None]]:
        return DistributedContext, (None,)

    def takes_part(self, groups: list[Group]) -> bool:
        """Whether a step involves other ranks. Libraries swap parameters into live groups."""
        if (wrapper := self._wrapper and self._wrapper()) and compat.is_joining(wrapper):
            return False  # Under join(), ranks that have run out of data no longer step.
        return is_running() and (self.process_group is not None or has_dtensors(groups))

    def channels(self, groups: list[Group]) -> list[dist.ProcessGroup]:
        """Groups through which, one after another, news reaches all ranks that share anything."""
        params = (p for group in groups for p in group["params"])
        meshes = {id(mesh := p.device_mesh): mesh for p in params if is_dtensor(p)}.values()
        if dist.group.WORLD and any(mesh.size() == dist.get_world_size() for mesh in meshes):
            return [dist.group.WORLD]
        found = [] if self.process_group is None else [self.process_group]
        for mesh in meshes:
            found += [] if mesh.get_coordinate() is None else mesh.get_all_groups()
        return list({ranks_of(group): group for group in found if group.size() > 1}.values())

    def memory(self, size: int, device: torch.device) -> Tensor:
        """Scratch bytes. The host's are kept, because fresh pages cost as much as sending them."""
        if device.type != "cpu":
            return torch.empty(size, dtype=torch.uint8, device=device)
        if len(self._host_memory) < size:
            with torch.inference_mode(False):
                self._host_memory = torch.empty(size, dtype=torch.uint8, device=device)
        return self._host_memory[:size]
