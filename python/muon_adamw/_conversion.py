"""Moves a parameter's state from one storage to another, a few rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from . import _core, _encoding, _storage
from ._dtensors import local
from ._state import Schema, State, completed, dtype_of, empty_state, schema

_PIECE_ELEMENTS = 1 << 20
_HALF_UNIT = (1 << 15) - 1
"""The largest remainder that every way of rounding to the nearest bfloat16 drops."""


def conformed(
    state: State, parameter: Tensor, options: _core.Options, entries: Schema, position: int
) -> State:
    """A copy with the schema's entries, stored as it says, and without those of other options."""
    state = with_master_as(with_moments_as(state, parameter, entries), parameter, entries)
    unused = set(_core.STATE_NAMES).difference(entry.name for entry in entries)
    kept = {name: value for name, value in state.items() if name not in unused}
    return completed(kept, parameter, options, entries, position)


def restarted(state: State, parameter: Tensor, options: _core.Options, position: int) -> State:
    """Initial state, but for the master weight: that is the weight itself, to more digits."""
    kept = {name: state[name] for name in _storage.MASTERS if name in state}
    return kept and conformed(kept, parameter, options, schema(parameter, options), position)


def with_moments_as(state: State, parameter: Tensor, entries: Schema) -> State:
    """A copy whose moments are rounded to the schema's storage. Each stays where it was.

    What is no moment of this parameter is left for the caller's checks.
    """
    state = dict(state)
    for name in _storage.MOMENTS:
        keys = name, name + _core.CODES, name + _core.SCALES
        old, wanted = _storage.moment_of(state, name), [e for e in entries if e.name in keys]
        if not (wanted and _is_readable(state, name, parameter)) or old is None:
            continue
        was, becomes = old.dtype, dtype_of(parameter, wanted[0])
        if was == becomes or {was, becomes}.isdisjoint((torch.bfloat16, torch.int8, torch.uint8)):
            continue
        source = {key: state.pop(key) for key in keys if key in state}
        target = {entry.name: empty_state(old, entry) for entry in wanted}
        for before, after in _in_pieces(source, target):
            _storage.store_moment([after], name, _storage.load_moment([before], name), None)
        state |= target
    return state


def with_master_as(state: State, parameter: Tensor, entries: Schema) -> State:
    """A copy in which a master weight has become a remainder, or the reverse, if the schema asks.

    Only the reverse reads the parameter.
    """
    wanted = next((entry for entry in entries if entry.name in _storage.MASTERS), None)
    if wanted is None or wanted.name in state:
        return state
    (other,) = set(_storage.MASTERS) - {wanted.name}
    if not _has_shape_of(parameter, old := state.get(other)) or old is None:
        return state
    state = {name: value for name, value in state.items() if name != other}
    if other == _core.MASTER:
        state[wanted.name] = new = empty_state(old, wanted)
        for (piece,) in _in_pieces({"master": old, "remainder": new}):
            master = piece["master"].float()
            difference = master.view(torch.int32) - master.bfloat16().float().view(torch.int32)
            piece["remainder"].copy_(difference.clamp_max_(_HALF_UNIT))
    elif parameter.dtype == torch.bfloat16:
        state[wanted.name] = new = empty_state(parameter, wanted).copy_(parameter.detach())
        for (piece,) in _in_pieces({"master": new, "remainder": old}):
            remainder = piece["remainder"].clamp_min(-_HALF_UNIT).to(new.device)
            _encoding.join_remainder_(piece["master"], remainder)
    return state


def _is_readable(state: State, name: str, parameter: Tensor) -> bool:
    if name in state:
        return _has_shape_of(parameter, state[name]) and state[name].is_floating_point()
    codes, scales = state.get(name + _core.CODES), state.get(name + _core.SCALES)
    is_coded = getattr(codes, "dtype", None) in (torch.int8, torch.uint8)
    return is_coded and _has_shape_of(parameter, codes) and isinstance(scales, Tensor)


def _has_shape_of(parameter: Tensor, value: object) -> bool:
    return isinstance(value, Tensor) and value.shape == parameter.shape


def _in_pieces(*states: State) -> Iterator[list[State]]:
    """The same rows of this rank's part of every tensor."""
    shards = [{n: torch.atleast_1d(local(t).detach()) for n, t in each.items()} for each in states]
    first = next(iter(shards[0].values()))
    for rows in _storage.row_ranges(first.shape, _PIECE_ELEMENTS) if first.numel() else ():
        yield [{name: tensor[rows] for name, tensor in each.items()} for each in shards]
