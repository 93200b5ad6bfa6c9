"""Makes checkpoints safe to load with `weights_only=True`, and readies them for loading."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from torch import Tensor

from . import _core
from ._groups import Group, ScaleName, at_rest, read_options, suit_schedulers
from ._tensors import FLOATS, storage_fault, widened
from ._work import State, completed, new_state, state_shapes
from .distributed.checkpoints import copy_state


def without_numpy(value: Any) -> Any:
    """Schedules often leave NumPy numbers in a group, which `torch.load` refuses by default."""
    if isinstance(value, ScaleName):  # It would refuse this too.
        return str(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(without_numpy, value))
    return value


def adapt_to_distributed_checkpoint(groups: list[Group], checkpoint: dict[str, Any]) -> None:
    """That library needs state for every trainable parameter, and cannot gather a dtype."""
    state = checkpoint["state"]
    for index, (group, saved) in enumerate(zip(groups, checkpoint["param_groups"], strict=True)):
        options = read_options(index, at_rest(group))
        saved["ns_dtype"] = options.ns_dtype
        for p, key in zip(group["params"], saved["params"], strict=True):
            if p.requires_grad:
                state[key] = completed(state.get(key, {}), p, state_shapes(p, options))


def prepare_load(
    groups: list[Group], checkpoint: Any, keep_execution_options: bool
) -> tuple[list[Group], dict[Tensor, State]]:
    """The checkpoint's groups and a copy of its state, checked against the live groups."""
    try:
        saved_groups, saved_state = checkpoint["param_groups"], checkpoint["state"]
        saved = [(at_rest(dict(g)), _describe_saved(g, saved_state)) for g in saved_groups]
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            "this is not a whole MuonAdamW checkpoint; pass what state_dict() returned. For "
            "another optimizer's, load it there and call adopt_state(that_optimizer)"
        ) from error
    options = [read_options(index, at_rest(group)) for index, group in enumerate(groups)]
    live = [(each, _describe_live(group)) for each, group in zip(options, groups, strict=True)]
    kept = _core.check_checkpoint(live, saved, keep_execution_options)
    _refuse_unclaimed_state(saved_groups, saved_state)

    merged, state = [], {}
    for index, (ours, theirs) in enumerate(zip(groups, saved_groups, strict=True)):
        label = {"name": ours["name"]} if "name" in ours else {}
        merged.append(label | dict(theirs) | {name: ours[name] for name in kept[index]})
        loaded_options = read_options(index, at_rest(suit_schedulers(merged[-1])))
        merged[-1]["ns_dtype"] = FLOATS[loaded_options.ns_dtype]
        for parameter, key in zip(ours["params"], theirs["params"], strict=True):
            if entries := saved_state.get(key):
                state[parameter] = _conform(parameter, entries, loaded_options)
    return merged, state


def _refuse_unclaimed_state(groups: list[Group], state: Mapping[Any, State]) -> None:
    listed = {key for group in groups for key in group["params"]}
    # Tools that flatten a checkpoint turn the keys of its state into strings.
    if unclaimed := [key for key, entries in state.items() if entries and key not in listed]:
        raise ValueError(
            f"the checkpoint has state under the key {unclaimed[0]!r}, which none of its groups "
            "lists, and nothing was changed; make the keys of 'state' those in each group's "
            "'params', or remove that entry"
        )


def _names(group: Group) -> Sequence[str | None]:
    names = group.get("param_names") or ()
    return [str(name) for name in names] or [None] * len(group["params"])


def _describe_live(group: Group) -> list[tuple[str | None, Sequence[int]]]:
    return [(name, p.shape) for name, p in zip(_names(group), group["params"], strict=True)]


def _describe_saved(
    group: Group, state: Mapping[Any, State]
) -> list[tuple[str | None, dict[str, Sequence[int] | None]]]:
    def shape(value: object) -> Sequence[int] | None:
        usable = isinstance(value, Tensor) and not (storage_fault(value) or value.is_meta)
        return value.shape if usable and isinstance(value, Tensor) else None

    return [
        (name, {str(entry): shape(value) for entry, value in state.get(key, {}).items()})
        for name, key in zip(_names(group), group["params"], strict=True)
    ]


def _conform(parameter: Tensor, saved: State, options: _core.Options) -> State:
    """Copies state to the parameter's device and layout. It never passes through half precision."""
    shapes = state_shapes(parameter, options)
    return {
        name: copy_state(new_state(parameter, name, shapes[name]), value.detach())
        if name in shapes
        else deepcopy(value)
        for name, value in saved.items()
        if name != _core.MASTER or parameter.dtype != widened(parameter.dtype)
    }
