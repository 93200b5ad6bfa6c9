"""Checks a checkpoint against an optimizer, and readies it for loading."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _core, compat
from .._groups import (
    ROUTES_KEY,
    SCALE_KEY,
    Group,
    at_rest,
    is_auto,
    read_options,
    settings_of,
    subgroups,
)
from .._state import State
from .._tensors import FLOATS
from ..routing.result import name_groups
from . import loaded_state
from .from_model import Request
from .migration import Regrouping, regroup_as_saved, upgrade_group, upgrade_state


class Load(NamedTuple):
    groups: list[Group]
    state: dict[Tensor, State]
    regrouping: Regrouping | None


def prepare(
    groups: list[Group],
    checkpoint: Any,
    request: Request,
    keep_execution_options: bool,
    live_states: Sequence[Mapping[Tensor, State]],
) -> Load:
    """The groups and state to install. `live_states` are those of other optimizers."""
    try:
        saved_groups = [upgrade_group(deepcopy(dict(g))) for g in checkpoint["param_groups"]]
        saved_state = {key: _with_tensor_step(each) for key, each in checkpoint["state"].items()}
        parts = [
            (at, p) for at, group in enumerate(saved_groups) for p in _checked_parts(at, group)
        ]
        saved = [(_saved_settings(part), _describe_saved(part, saved_state)) for _, part in parts]
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            "this is not a whole MuonAdamW checkpoint; pass what state_dict() returned. For "
            "another optimizer's, load it there and call adopt_state(that_optimizer)"
        ) from error
    if regrouping := regroup_as_saved(groups, saved_groups, request):
        groups = regrouping.groups
    groups = _with_saved_routes(groups, saved_groups)
    live_parts = [(at, part) for at, group in enumerate(groups) for part in subgroups(at, group)]
    live = [(read_options(at, at_rest(part)), _describe_live(part)) for at, part in live_parts]
    try:
        kept = _core.check_checkpoint(live, saved, keep_execution_options)
    except ValueError as error:  # The core has counted the parts.
        message = re.sub(
            r"(?<=^- group )\d+", lambda at: str(parts[int(at[0])][0]), str(error), flags=re.M
        )
        raise ValueError(message) from None
    kept_by_group = {index: names for (index, _), names in zip(parts, kept, strict=True)}
    _refuse_unclaimed_state(saved_groups, saved_state)

    in_use = loaded_state.addresses_in(live_states)
    merged, state = [], {}
    for index, (ours, theirs) in enumerate(zip(groups, saved_groups, strict=True)):
        labels = {key: ours[key] for key in ("name", "param_names") if key in ours}
        keys = [SCALE_KEY if name == "lr_scale" else name for name in kept_by_group[index]]
        keys += {"params", "routing_version"} & ours.keys()
        group = labels | {"ns_method": "quintic"} | theirs | {key: ours[key] for key in keys}
        group |= loaded_state.precision_to_keep(ours, theirs)
        options = read_options(index, at_rest(group))
        group["ns_dtype"], group[_core.FORMAT_KEY] = FLOATS[options.ns_dtype], _core.FORMAT_VERSION
        if options.algorithm == "muon":
            group.setdefault("scheduled_momentum", options.momentum)
        merged.append(group)
        saved_keys = dict(zip(map(id, ours["params"]), theirs["params"], strict=True))
        for part in subgroups(index, group):
            options = read_options(index, at_rest(part))
            for parameter in part["params"]:
                if entries := saved_state.get(saved_keys[id(parameter)]):
                    entries = loaded_state.as_saved(entries, theirs)
                    entries = loaded_state.to_live(parameter, entries, options, in_use)
                    state[parameter] = upgrade_state(entries)
    name_groups(merged)
    return Load(merged, state, regrouping)


def _checked_parts(index: int, saved: Group) -> list[Group]:
    parts = subgroups(index, saved)
    if is_auto(saved) and Counter(k for p in parts for k in p["params"]) != Counter(
        saved["params"]
    ):
        raise ValueError("its routes list a parameter twice")
    return parts


def _with_saved_routes(groups: list[Group], saved: list[Group]) -> list[Group]:
    """Groups of `AutoMuonAdamW` take the checkpoint's routing, if they are otherwise the same."""
    if not any(map(is_auto, groups + saved)) or not all(_core.FORMAT_KEY in g for g in saved):
        return groups
    here, there = (
        [(str(g["algorithm"]), len(g["params"])) for g in each] for each in (groups, saved)
    )
    if here != there:
        raise ValueError(
            f"the checkpoint's groups have the algorithms and sizes {there}, but these {here}, "
            "and nothing was changed; build the optimizer as it was when it was saved"
        )
    pairs = zip(groups, saved, strict=True)
    return [g | {ROUTES_KEY: theirs[ROUTES_KEY]} if is_auto(theirs) else g for g, theirs in pairs]


def copy_borrowed_state(state: Mapping[Tensor, State]) -> None:
    """Call it before a step writes to loaded state, so that the checkpoint stays as it was.

    By now the checkpoint is usually gone, so this needs room for only one tensor at a time.
    """
    with torch.inference_mode(False):
        for entries in state.values():
            for name, value in entries.items():
                entries[name] = value.clone() if isinstance(value, Tensor) else value


def _with_tensor_step(state: Any) -> Any:
    step = state.get("step") if isinstance(state, Mapping) else None
    is_count = isinstance(step, Real) and float(step) >= 0 and float(step).is_integer()
    return (
        {**state, "step": torch.tensor(state["step"], dtype=torch.float32)} if is_count else state
    )


def _saved_settings(group: Group) -> Group:
    settings = settings_of(at_rest(group))
    return {key: value for key, value in settings.items() if key != "lr_scale" or value is not None}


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
    if len(names) != len(group["params"]):  # As in one rank's part of a ZeroRedundancyOptimizer.
        names = ()
    if ROUTES_KEY in group:  # These are the user's own, and show how the model was wrapped.
        wrappers = ("module", *compat.WRAPPED_CHILDREN)
        names = [".".join(k for k in str(name).split(".") if k not in wrappers) for name in names]
    return [str(name) for name in names] or [None] * len(group["params"])


def _describe_live(group: Group) -> list[tuple[str | None, Sequence[int]]]:
    return [(name, p.shape) for name, p in zip(_names(group), group["params"], strict=True)]


def _describe_saved(
    group: Group, state: Mapping[Any, State]
) -> list[tuple[str | None, dict[str, Sequence[int] | None]]]:
    described = []
    for name, key in zip(_names(group), group["params"], strict=True):
        entries = loaded_state.as_saved(state.get(key, {}), group).items()
        described.append((name, {str(n): loaded_state.usable_shape(n, t) for n, t in entries}))
    return described
