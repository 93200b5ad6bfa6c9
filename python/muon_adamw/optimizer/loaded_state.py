"""Turns a parameter's saved state into live state, in this optimizer's own storage."""

from collections.abc import Mapping, Sequence
from copy import deepcopy

import torch
from torch import Tensor

from .. import _core
from .._conversion import with_master_as, with_moments_as
from .._dtensors import is_dtensor
from .._groups import Group
from .._state import State, empty_state, fits, schema
from .._storage import MOMENTS
from .._tensors import owns_memory, storage_fault
from ..distributed.resharding import copy_state

REMAINDER_IN_TRANSIT = torch.float16
"""What `torch.distributed.checkpoint` sees its bits as, since NCCL and Gloo cannot send int16."""

_INTEGER_ENTRIES = {
    _core.REMAINDER: torch.int16,
    _core.ROUNDING_COUNTER: torch.int32,
    **{name + _core.CODES: torch.uint8 if "_sq" in name else torch.int8 for name in MOMENTS},
}


def usable_shape(name: str, value: object) -> Sequence[int] | None:
    """The shape of a saved entry, if it is a dense tensor of a type that the entry can have."""
    if not isinstance(value, Tensor) or value.is_meta:
        return None
    if name in _INTEGER_ENTRIES:
        is_dense = value.layout is torch.strided and not value.is_nested
        return value.shape if is_dense and value.dtype == _INTEGER_ENTRIES[name] else None
    return None if storage_fault(value) else value.shape


def precision_to_keep(ours: Group, theirs: Group) -> Group:
    """The saved options that replace an "auto" of ours, which must round nothing that was saved."""
    kept: Group = {}
    wider = {"None": None, "float32": None, "bfloat16": torch.bfloat16}
    if ours.get("state_dtype") == "auto" and (name := _storage_name(theirs)) in wider:
        kept["state_dtype"] = wider[name]
    if ours.get("master_weights") == "auto":
        masters, dtypes = theirs.get("master_weights"), {p.dtype for p in ours["params"]}
        if masters is True or (masters == "remainder" and torch.float16 not in dtypes):
            kept["master_weights"] = masters
    return kept


def _storage_name(group: Group) -> str:
    return str(group.get("state_dtype")).removeprefix("torch.")


def as_saved(state: State, saved_group: Group) -> State:
    """The state without what `torch.distributed.checkpoint` has done to it."""
    if getattr(remainder := state.get(_core.REMAINDER), "dtype", None) == REMAINDER_IN_TRANSIT:
        state = state | {_core.REMAINDER: remainder.view(torch.int16)}  # type: ignore[union-attr]
    # `set_state_dict` can add a checkpoint's entries to the empty ones of another storage.
    has_codes = _storage_name(saved_group) in ("int8", "auto")
    pairs = [(name, name + _core.CODES, has_codes) for name in MOMENTS]
    pairs.append((_core.MASTER, _core.REMAINDER, saved_group.get("master_weights") is not True))
    extra = {
        wide if is_compact else compact
        for wide, compact, is_compact in pairs
        if wide in state and compact in state
    }
    return {name: value for name, value in state.items() if name not in extra} if extra else state


def addresses_in(states: Sequence[Mapping[Tensor, State]]) -> set[int | None]:
    return {_address(t) for state in states for each in state.values() for t in each.values()}


def _address(value: object) -> int | None:
    if isinstance(value, Tensor) and owns_memory(type(value)) and value.layout is torch.strided:
        return value.untyped_storage().data_ptr()
    return None


def to_live(
    parameter: Tensor, saved: State, options: _core.Options, in_use: set[int | None]
) -> State:
    """State on the parameter's device and in its layout, rounded only if its storage is smaller.

    A tensor that fits already is borrowed until the next step, unless another optimizer has it.
    """
    entries = {entry.name: entry for entry in schema(parameter, options)}
    _check_kinds(parameter, saved)
    saved = with_moments_as(saved, parameter, [*entries.values()])
    if _core.MASTER in saved:
        saved = with_master_as(saved, parameter, [*entries.values()])
    elif _core.REMAINDER in saved and _core.MASTER in entries:
        # The model may not be loaded yet, so the next step joins the two.
        remainders = torch.empty_like(parameter, dtype=torch.int16)
        remainder = {_core.REMAINDER: copy_state(remainders, saved[_core.REMAINDER])}
        others = {name: value for name, value in saved.items() if name not in remainder}
        return to_live(parameter, others, options, in_use) | remainder
    state = {}
    for name, value in saved.items():
        if name not in _core.STATE_NAMES:
            state[name] = deepcopy(value)
        elif entry := entries.get(name):
            address = _address(value)
            if address and address not in in_use and fits(value, parameter, entry):
                state[name] = value.detach()
            else:
                state[name] = copy_state(empty_state(parameter, entry), value.detach())
    return state


def _check_kinds(parameter: Tensor, saved: State) -> None:
    for name in MOMENTS:
        value = saved.get(name, codes := saved.get(name + _core.CODES))
        if isinstance(value, Tensor) and value.is_complex() != parameter.is_complex():
            raise ValueError(
                f"the checkpoint's {name} is {value.dtype}, but its parameter is "
                f"{parameter.dtype}, and nothing was changed; load the checkpoint that belongs "
                "to this model"
            )
        if codes is not None and is_dtensor(codes) != is_dtensor(saved.get(name + _core.SCALES)):
            raise ValueError(
                f"of the checkpoint's {name}, only the codes or only the scales are sharded, and "
                "nothing was changed; call optimizer.load_distributed_checkpoint(model, folder)"
            )
