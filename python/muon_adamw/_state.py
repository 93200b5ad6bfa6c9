"""Makes and checks state tensors, as the core's schema describes them."""

from typing import Any

import torch
from torch import Tensor

from . import _core
from ._tensors import FLOATS, NAMES, owns_memory

State = dict[str, Any]
Schema = list[_core.StateEntry]


def schema(parameter: Tensor, options: _core.Options) -> Schema:
    return options.state_schema(parameter.shape, NAMES[parameter.dtype.to_real()])


def dtype_of(parameter: Tensor, entry: _core.StateEntry) -> torch.dtype:
    """A complex parameter has complex moments, as under `torch.optim.AdamW`."""
    is_complex = entry.sharding == "like_parameter" and parameter.is_complex()
    return parameter.dtype if is_complex else FLOATS[entry.dtype]


def empty_state(parameter: Tensor, entry: _core.StateEntry) -> Tensor:
    """Uninitialised state of the type, device and layout that a step expects."""
    dtype = dtype_of(parameter, entry)
    with torch.inference_mode(False):  # Later steps could not write to an inference tensor.
        if entry.sharding == "like_parameter":
            return torch.empty_like(parameter, dtype=dtype)
        return torch.empty(entry.shape, dtype=dtype, device=parameter.device)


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


def completed(state: State, parameter: Tensor, options: _core.Options, entries: Schema) -> State:
    """A copy of the state, with initial values for all that it lacks."""
    added = {}
    for entry in (entry for entry in entries if entry.name not in state):
        new = added[entry.name] = empty_state(parameter, entry)
        if entry.initial == "parameter":
            new.copy_(parameter.detach())
        else:
            new.zero_()
        if entry.initial == "graft" and _core.MOMENTUM in state:
            new[:, 2] = 1 / (1 - options.momentum)  # The weight of a long sum.
    return state | added
