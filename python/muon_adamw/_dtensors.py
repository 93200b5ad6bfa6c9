"""Recognises sharded tensors without importing `torch.distributed.tensor`, which is slow."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

from . import compat

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of any tensor, in the same memory."""
    return compat.local_shard(tensor) if is_dtensor(tensor) else tensor


def flattened_by(library: str) -> str:
    return (
        f"was flattened by {library}, so its matrices are lost to Muon; shard with "
        "torch.distributed.fsdp.fully_shard instead"
    )


def flattening_fault(parameter: Tensor) -> str | None:
    if "ds_id" in vars(parameter):
        return flattened_by("ZeRO-3")
    return flattened_by("FSDP1") if compat.is_flattened_by_fsdp1(parameter) else None


def sharding_fault(parameter: Tensor) -> str | None:
    """Why a parameter that some library spread over ranks cannot be trained, if it cannot."""
    if not is_dtensor(parameter):
        return flattening_fault(parameter)
    if parameter.device_mesh.get_coordinate() is None:
        return "lies on a mesh that this rank is not part of; leave it out on this rank"
    for placement in parameter.placements:
        if not (compat.is_shard_placement(placement) or placement.is_replicate()):
            return f"has the placement {placement!r}; redistribute it to Shard or Replicate"
    return None
