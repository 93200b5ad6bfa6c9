"""Brings an optimizer up to date with a model that was frozen, unfrozen, tied or extended."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from .. import _groups
from .._groups import Group
from .auditing import routed_names
from .building import MEMBER_KEYS, Request, needs_masters, spec_of
from .overrides import GEOMETRY_OPTIONS, Overrides
from .result import Routing
from .schedulers import Origin, follow_groups, inherit_schedule

if TYPE_CHECKING:
    from ..optimizer import MuonAdamW


class _Planned(NamedTuple):
    group: Group
    spec: Group | None
    origin: Origin
    continues_origin: bool


def reroute(optimizer: MuonAdamW, model: nn.Module, overrides: Overrides | None) -> Routing:
    request = optimizer._request or Request()
    if overrides is not None:
        request = replace(request, overrides=overrides)
    routing = request.route(model)
    old = list(optimizer.param_groups)
    specs = [*request.specs, *[None] * len(old)][: len(old)]

    # Everything is planned and checked before anything changes.
    users = _users_groups(old, specs, model, routing, keep_outsiders=request.lr is not None)
    taken = {id(parameter) for plan in users for parameter in plan.group["params"]}
    routed = [
        _plan(_with_members(group, free), optimizer, specs, request)
        for group in routing.param_groups
        if (free := [at for at, p in enumerate(group["params"]) if id(p) not in taken])
    ]
    plans = users + routed if request.lr is None else routed + users
    for index, plan in enumerate(plans):
        if needs_masters(plan.group):
            plan.group["master_weights"] = True
        plan.group.update(_groups.build_group(index, plan.group, optimizer.defaults))
    _groups.check_distinct([plan.group for plan in plans])

    _drop_outdated_state(optimizer, [plan.group for plan in plans])
    for plan in plans:
        if plan.continues_origin:  # In place, for those who hold on to a group.
            old[plan.origin.position].update(plan.group)
    optimizer.param_groups[:] = [
        old[plan.origin.position] if plan.continues_origin else plan.group for plan in plans
    ]
    optimizer._request = replace(request, specs=[plan.spec for plan in plans])
    origins = [plan.origin for plan in plans]
    if origins != list(map(Origin, range(len(old)))):
        follow_groups(optimizer, len(old), origins)
    return routing


def _with_members(group: Group, positions: list[int]) -> Group:
    listed = (key for key in ("params", "param_names") if key in group)
    part = group | {key: [group[key][at] for at in positions] for key in listed}
    if "tied_names" in group:
        names = set(part["param_names"])
        part["tied_names"] = [tie for tie in group["tied_names"] if tie[0] in names]
    return part


def _users_groups(
    old: list[Group],
    specs: list[Group | None],
    model: nn.Module,
    routing: Routing,
    keep_outsiders: bool,
) -> list[_Planned]:
    """Groups that the user passed in keep those of their members that have not changed."""
    in_model = set(map(id, model.parameters()))
    names_now = {route.id: route.names for route in routing.values()}
    plans, outsiders = [], 0
    for index, group in enumerate(old):
        if specs[index] is not None:
            continue
        staying = []
        for at, (key, names) in enumerate(routed_names(group)):
            if key not in in_model:
                outsiders += not keep_outsiders
                staying += [at] * keep_outsiders
            elif key in names_now and ("tied_names" not in group or names == names_now[key]):
                staying.append(at)
        if staying:
            plans.append(_Planned(_with_members(group, staying), None, Origin(index), True))
    if outsiders:
        warnings.warn(f"reroute drops {outsiders} parameters that the model lacks", stacklevel=4)
    return plans


def _plan(
    group: Group, optimizer: MuonAdamW, specs: list[Group | None], request: Request
) -> _Planned:
    """A routed group continues the one with its options, or starts on another's schedule."""
    old, spec = optimizer.param_groups, spec_of(group)
    if spec in specs:
        index = specs.index(spec)
        members = {key: group[key] for key in MEMBER_KEYS}
        return _Planned(old[index] | members, spec, Origin(index), True)

    def base_rate(options: Group | None, live: Group) -> float:
        asked = None if options is None else options.get("lr", request.lr)
        observed: Any = live.get("initial_lr", live["lr"])
        return float(observed if asked is None else asked)

    rates = [base_rate(each, live) for each, live in zip(specs, old, strict=True)]
    donor = max(
        range(len(old)), key=lambda at: (rates[at] > 0, old[at]["algorithm"] == spec["algorithm"])
    )
    same_side = old[donor]["algorithm"] == spec["algorithm"]
    rate = base_rate(spec, old[donor] if same_side else optimizer.defaults)
    ratio = rate / rates[donor] if rates[donor] else 1.0
    started = optimizer.defaults | group
    started.update({key: old[donor][key] for key in ("skipped_steps", "skips_in_a_row")})
    inherit_schedule(started, old[donor], ratio)
    return _Planned(started, spec, Origin(donor, ratio), False)


def _drop_outdated_state(optimizer: MuonAdamW, new: list[Group]) -> None:
    """State means something only under the algorithm and geometry that gathered it."""

    def meanings(groups: list[Group]) -> dict[int, list[object]]:
        keys = ("algorithm", *GEOMETRY_OPTIONS)
        return {id(p): [group[key] for key in keys] for group in groups for p in group["params"]}

    before, after = meanings(optimizer.param_groups), meanings(new)
    for parameter in list(optimizer.state):
        if before.get(id(parameter)) != after.get(id(parameter)):
            del optimizer.state[parameter]
