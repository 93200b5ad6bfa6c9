"""Makes and checks state tensors, as the core's schema describes them."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from . import _core
from ._dtensors import is_dtensor, local
from ._storage import moment_of
from ._tensors import DTYPES, NAMES, owns_memory, widened

State = dict[str, Any]
Schema = list[_core.StateEntry]


def schema(parameter: Tensor, options: _core.Options) -> Schema:
    dtype = NAMES[parameter.dtype.to_real()]
    return options.state_schema(parameter.shape, dtype, _allows_blocks(parameter, options))


def moment_dtype(parameter: Tensor, options: _core.Options) -> torch.dtype:
    """What its moments are stored in. int8 stands for codes of either sign."""
    if parameter.dtype not in NAMES:
        return widened(parameter.dtype)
    blocks = _allows_blocks(parameter, options)
    return DTYPES[options.moment_dtype(parameter.shape, NAMES[parameter.dtype], blocks)]


def split_by_storage(params: list[Tensor], options: _core.Options) -> list[list[int]]:
    """The positions of parameters of one type, apart for each storage. Empty if all are alike."""
    is_half = params[0].dtype != widened(params[0].dtype)
    is_chosen = options.state_dtype == "auto" or options.master_weights == "auto"
    if options.state_dtype not in ("bfloat16", "int8") and not (is_half and is_chosen):
        return []
    kinds: dict[object, list[int]] = defaultdict(list)
    is_sharded = is_dtensor(params[0])
    for at, p in enumerate(params):
        kinds[(p.shape, p.device_mesh, p.placements) if is_sharded else p.shape].append(at)  # type: ignore[attr-defined]
    parts: dict[object, list[int]] = defaultdict(list)
    for members in kinds.values():
        try:
            storage = tuple((e.name, e.dtype) for e in schema(params[members[0]], options))
        except (KeyError, ValueError):  # The step refuses it, and names it.
            storage = ()
        parts[storage] += members
    return list(map(sorted, parts.values())) if len(parts) > 1 else []


def _allows_blocks(parameter: Tensor, options: _core.Options) -> bool:
    if options.state_dtype not in ("int8", "auto"):
        return True
    shape, matrices = parameter.shape, 1
    if options.algorithm == "muon" and options.muon_transposed and len(shape) == 2:
        # Its matrices lie side by side, and each may go to another rank.
        matrices = math.gcd(options.geometry(shape).view[0], shape[1])
    return is_cut_between_blocks(parameter, matrices)


def is_cut_between_blocks(parameter: Tensor, parts: int = 1) -> bool:
    """Whether its shards, and equal `parts` of its second axis, hold whole blocks of codes."""
    shape, shards = parameter.shape, 1
    if is_dtensor(parameter):
        for mesh_axis, placement in enumerate(parameter.placements):
            axis = getattr(placement, "dim", 0) % max(len(shape), 1)
            if axis > 1 or (axis and hasattr(placement, "split_factor")):
                return False
            shards *= parameter.device_mesh.size(mesh_axis) if axis else 1
    return all(
        ways == 1 or not (shape[1] % ways or shape[1:].numel() // ways % _core.BLOCK)
        for ways in (shards, parts)
    )


def dtype_of(parameter: Tensor, entry: _core.StateEntry) -> torch.dtype:
    """A complex parameter has complex moments, as under `torch.optim.AdamW`."""
    is_complex = entry.sharding == "like_parameter" and parameter.is_complex()
    return parameter.dtype if is_complex else DTYPES[entry.dtype]


def empty_state(parameter: Tensor, entry: _core.StateEntry) -> Tensor:
    """Uninitialised state of the type, device and layout that a step expects."""
    dtype = dtype_of(parameter, entry)
    with torch.inference_mode(False):  # Later steps could not write to an inference tensor.
        if entry.sharding == "like_parameter":
            return torch.empty_like(parameter, dtype=dtype)
        if entry.sharding == "per_block":
            return empty_scales(parameter)
        return torch.empty(entry.shape, dtype=dtype, device=parameter.device)


def empty_scales(parameter: Tensor) -> Tensor:
    """One for each block of 8-bit codes. Every rank has those of its own blocks."""

    def shape_for(tensor: Tensor) -> torch.Size:
        return torch.Size([len(tensor), -(-tensor.shape[1:].numel() // _core.BLOCK)])

    shard, shape = local(parameter), shape_for(parameter)
    scales = torch.empty(shape_for(shard), dtype=torch.float32, device=shard.device)
    if not is_dtensor(parameter):
        return scales
    from torch.distributed.tensor import DTensor

    mesh, placements = parameter.device_mesh, parameter.placements
    sharded = DTensor.from_local(scales, mesh, placements, shape=shape, stride=(shape[1], 1))
    return sharded.to(shard.device)  # Under CPU offload, that is not the device of the mesh.


def fits(value: Tensor, parameter: Tensor, entry: _core.StateEntry) -> bool:
    """Whether a plain tensor of the right shape is just what `empty_state` would make."""
    strides = (
        parameter.stride() if entry.sharding == "like_parameter" else value.contiguous().stride()
    )
    found = value.dtype, value.device, value.stride()
    return owns_memory(type(parameter)) and found == (
        dtype_of(parameter, entry),
        parameter.device,
        strides,
    )


def completed(
    state: State, parameter: Tensor, options: _core.Options, entries: Schema, position: int
) -> State:
    """A copy of the state, with initial values for all that it lacks.

    `position` counts through the parameters of all groups.
    """
    added = {}
    for entry in (entry for entry in entries if entry.name not in state):
        new = added[entry.name] = empty_state(parameter, entry)
        if entry.initial == "parameter":
            new.copy_(parameter.detach())
        elif entry.initial == "seed":
            new.fill_(_core.rounding_seed(position))
        elif entry.initial == "graft":
            has_momentum = moment_of(state, _core.MOMENTUM) is not None
            for at, value in enumerate(_core.first_graft_row(options.momentum, has_momentum)):
                new[:, at] = value
        else:
            new.zero_()
    return state | added
