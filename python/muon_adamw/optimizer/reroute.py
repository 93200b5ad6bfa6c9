"""Brings an optimizer up to date with a model that was frozen, unfrozen, tied or extended."""

import warnings
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _groups
from .._conversion import restarted
from .._groups import GEOMETRY_OPTIONS, Group
from ..routing import Routing
from ..routing.auditing import routed_names
from ..routing.result import name_groups
from .from_model import MEMBER_KEYS, Request, needs_masters, spec_of
from .schedulers import Origin, base_lr, follow_groups, inherit_schedule, is_timm, schedulers_of
from .tensor_lr import TensorLearningRates


class _Planned(NamedTuple):
    group: Group
    spec: Group | None
    origin: Origin
    continues_origin: bool


def reroute(
    optimizer: Optimizer,
    model: nn.Module,
    request: Request,
    tensor_rates: TensorLearningRates,
    example_inputs: object,
) -> Routing:
    """Changes the optimizer's groups and state, its schedulers and `request`, or only `request`."""
    routing = request.route(model, example_inputs)
    groups = optimizer.param_groups
    old, specs = list(groups), request.specs_of(groups)

    # Everything is planned and checked before anything changes.
    users = _users_groups(old, specs, model, routing, keep_outsiders=request.lr is not None)
    taken = {id(parameter) for plan in users for parameter in plan.group["params"]}
    planner = _Planner(old, optimizer.defaults, request)
    routed = [
        planner.plan(_with_members(group, free))
        for group in routing.param_groups
        if (free := [at for at, p in enumerate(group["params"]) if id(p) not in taken])
    ]
    plans = users + routed if request.lr is None else routed + users
    origins = [plan.origin for plan in plans]
    schedulers = [] if origins == list(map(Origin, range(len(old)))) else schedulers_of(groups)
    for index, plan in enumerate(plans):
        if needs_masters(plan.group) and not plan.group.get("master_weights"):
            plan.group["master_weights"] = True
        plan.group.update(_groups.build_group(index, plan.group, optimizer.defaults))
    _groups.check_distinct([plan.group for plan in plans])

    _drop_outdated_state(optimizer, [plan.group for plan in plans])
    values = {}
    for index, (group, spec, origin, continues_origin) in enumerate(plans):
        if continues_origin:  # In place, for those who hold on to a group.
            old[origin.position].update(group)
            continue
        if any(is_timm(type(scheduler)) for scheduler in schedulers):
            group["lr"] *= group.get("lr_scale", 1) / (old[origin.position].get("lr_scale") or 1)
        if isinstance(lr := (spec or {}).get("lr", optimizer.defaults["lr"]), Tensor):
            group["lr"], values[index] = lr, group["lr"]
    groups[:] = [old[p.origin.position] if p.continues_origin else p.group for p in plans]
    name_groups(groups)
    tensor_rates.separate(groups, values)
    request.specs = [plan.spec for plan in plans]
    follow_groups(schedulers, len(old), origins)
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


class _Planner:
    """A routed group continues the old one with its options, or starts on another's schedule."""

    def __init__(self, old: list[Group], defaults: Group, request: Request) -> None:
        self._old, self._defaults, self._request = old, defaults, request
        specs = request.specs_of(old)
        self._places = {_key(spec): at for at, spec in enumerate(specs) if spec is not None}
        # Schedulers write to a tensor, so its first value is found only in a group that has it.
        self._holders = {id(request.lr_asked(spec)): old[at] for at, spec in enumerate(specs)}
        self._rates = [self._base_lr(spec, group) for spec, group in zip(specs, old, strict=True)]
        self._donors = {
            side: max(range(len(old)), key=lambda at: (self._rates[at] > 0, _is(old[at], side)))
            for side in ("muon", "adamw")
        }

    def plan(self, group: Group) -> _Planned:
        old, spec = self._old, spec_of(group)
        if (index := self._places.get(_key(spec))) is not None:
            members = {key: group[key] for key in (*MEMBER_KEYS, "routing_version")}
            return _Planned(old[index] | members, spec, Origin(index), True)
        at = self._donors[spec["algorithm"]]
        rate = self._base_lr(spec, old[at] if _is(old[at], spec["algorithm"]) else self._defaults)
        ratio = rate / self._rates[at] if self._rates[at] else 1.0
        started = self._defaults | group
        _groups.move_scale_name(started)
        started.update({key: old[at][key] for key in ("skipped_steps", "skips_in_a_row")})
        inherit_schedule(started, old[at], ratio)
        return _Planned(started, spec, Origin(at, ratio), False)

    def _base_lr(self, spec: Group | None, like: Group) -> float:
        asked = self._request.lr_asked(spec)
        if isinstance(asked, Tensor) and id(asked) in self._holders:
            asked, like = None, self._holders[id(asked)]
        return base_lr(like) if asked is None else float(asked)


def _is(group: Group, algorithm: str) -> bool:
    return bool(group["algorithm"] == algorithm)


def _key(spec: Group) -> str:
    """Equal for equal options, which need not be hashable."""
    return repr(sorted((k, id(v) if isinstance(v, Tensor) else v) for k, v in spec.items()))


def _drop_outdated_state(optimizer: Optimizer, new: list[Group]) -> None:
    """State means something only under the algorithm and geometry that gathered it."""

    def meanings(groups: list[Group]) -> dict[int, list[object]]:
        keys = ("algorithm", *GEOMETRY_OPTIONS)
        return {id(p): [group[key] for key in keys] for group in groups for p in group["params"]}

    before, after = meanings(optimizer.param_groups), meanings(new)
    members = ((p, group) for group in new for p in group["params"])
    places = {id(p): (position, group) for position, (p, group) in enumerate(members)}
    for parameter in list(optimizer.state):
        if before.get(id(parameter)) != after.get(id(parameter)):
            old = optimizer.state.pop(parameter)
            if id(parameter) in places:
                position, group = places[id(parameter)]
                options = _groups.read_options(0, _groups.at_rest(group))
                if fresh := restarted(old, parameter, options, position):
                    optimizer.state[parameter] = fresh
