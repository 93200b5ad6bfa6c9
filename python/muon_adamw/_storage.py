"""Reads and writes weights and moments as float32 stacks, however they are stored.

Every function takes plain tensors of like-shaped parameters that are stored alike. A stack that
is stored is overwritten on the way.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from . import _core, _encoding, compat

States = Sequence[Mapping[str, Tensor]]

MOMENTS = (_core.MOMENTUM, "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
MASTERS = (_core.MASTER, _core.REMAINDER)


def moment_of(state: Mapping[str, Tensor], name: str) -> Tensor | None:
    """The moment or its codes, if the state has it."""
    return state.get(name, state.get(name + _core.CODES))


def noise(states: States, shape: torch.Size, first_row: int | Tensor = 0) -> Tensor | None:
    """What all random rounding of these parameters draws on in this step, if there is any."""
    if _core.ROUNDING_COUNTER not in states[0]:
        return None
    return _encoding.noise(stack(_column(states, _core.ROUNDING_COUNTER)), shape, first_row)


def load_moment(states: States, name: str) -> Tensor:
    if name in states[0]:
        return stack(_column(states, name), torch.float32)
    codes, scales = (stack(_column(states, name + end)) for end in (_core.CODES, _core.SCALES))
    return _encoding.dequantize(codes, scales)


def store_moment(
    states: States, name: str, values: Tensor, noise: Tensor | None, skip: Tensor | None = None
) -> None:
    """Without noise it rounds to the nearest. Where `skip` is 1, the values are those loaded."""
    if name in states[0]:
        _store_rounded(_column(states, name), values, noise)
        return
    codes, scales = (_column(states, name + end) for end in (_core.CODES, _core.SCALES))
    encoded = _encoding.quantize(values, codes[0].dtype, noise)
    for targets, new in zip((codes, scales), encoded, strict=True):
        # Only here can a value change by being loaded and stored.
        _unstack(targets, new if skip is None else new.where(skip == 0, stack(targets)))


def load_weights(params: Sequence[Tensor], states: States) -> Tensor:
    """Half-precision parameters, with all the digits that are kept of them."""
    if _core.MASTER in states[0]:
        # An element that is no longer its rounded master was written by the user, and is kept.
        rounded, masters = stack(params), stack(_column(states, _core.MASTER))
        return torch.where(masters.to(rounded.dtype) == rounded, masters, rounded, out=masters)
    values = stack(params, torch.float32)
    if _core.REMAINDER in states[0]:
        return _encoding.join_remainder_(values, stack(_column(states, _core.REMAINDER)))
    return values


def store_weights(
    params: Sequence[Tensor], states: States, values: Tensor, noise: Tensor | None
) -> None:
    if _core.MASTER in states[0]:
        _unstack(_column(states, _core.MASTER), values)
        _unstack(params, values)
    elif _core.REMAINDER in states[0]:
        rounded, remainders = _encoding.split_remainder_(values)
        _unstack(_column(states, _core.REMAINDER), remainders)
        _unstack(params, rounded)
    else:
        _store_rounded(params, values, noise)


def row_ranges(shape: torch.Size, most_elements: int) -> list[slice]:
    """Pieces along the first axis, each of at most this many elements or of one row."""
    rows = max(most_elements // max(shape[1:].numel(), 1), 1)
    # Pieces that end with a whole vector keep the rounding of PyTorch's kernels as it is.
    rows -= rows % 64 if rows > 64 else 0
    return [slice(start, start + rows) for start in range(0, shape[0], rows)]


def _store_rounded(targets: Sequence[Tensor], values: Tensor, noise: Tensor | None) -> None:
    if noise is not None and targets[0].dtype != values.dtype:
        values = _encoding.round_randomly_(values, targets[0].dtype, noise)
    _unstack(targets, values)


def _column(states: States, name: str) -> list[Tensor]:
    return [state[name] for state in states]


def stack(tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous stack. That of one tensor may be a view of it."""
    if len(tensors) == 1:
        return tensors[0].to(dtype or tensors[0].dtype).contiguous()[None]
    stacked = tensors[0].new_empty(len(tensors), *tensors[0].shape, dtype=dtype)
    compat.copy_all(stacked.unbind(), tensors)
    return stacked


def _unstack(targets: Sequence[Tensor], values: Tensor) -> None:
    if len(targets) == 1:
        targets[0].copy_(values[0])  # It returns at once for a view of the target.
    else:
        compat.copy_all(targets, values.unbind())
