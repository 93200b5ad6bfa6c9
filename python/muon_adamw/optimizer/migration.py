"""Opens the checkpoints of earlier releases: older formats, and older routing rules."""

from typing import Any, NamedTuple

from torch import Tensor

from .. import _core
from .._groups import GEOMETRY_OPTIONS, Group, move_scale_name
from .._messages import first_few
from .._state import State
from ..routing.overrides import LOGICAL_GROUPS
from ..routing.result import ROUTING_VERSION
from .from_model import Request
from .schedulers import Origin, base_lr

NEWER_THAN_FORMAT_2 = ("state_dtype", "capturable", "ns_method")
_ROUTED_OPTIONS = ("logical_group", "algorithm", *GEOMETRY_OPTIONS)

Places = dict[str, tuple[int, Tensor]]
"""By name: the index of a routed parameter's group, and the parameter."""


def upgrade_group(group: Group) -> Group:
    """Gives a saved group the entries of today's format, in place."""
    move_scale_name(group)
    # As `distributed_checkpoint.adapt` packs them.
    for key in NEWER_THAN_FORMAT_2:
        if group.get(key) == {}:
            del group[key]
    if isinstance(packed := group.get(_core.FORMAT_KEY), tuple | list):
        group[_core.FORMAT_KEY], entries = packed
        group.update(entries)
    if "tied_names" in group and "routing_version" not in group:
        decay = "decay" if group.get("weight_decay") else "no_decay"
        name, derived = str(group.get("name")), f"{group.get('algorithm')}_{decay}"
        group.update(routing_version=1, logical_group=name if name in LOGICAL_GROUPS else derived)
    return group


def upgrade_state(state: State) -> State:
    """Before format 4, the graft's row of a matrix that had taken no step was all zeros."""
    if (rows := state.get(_core.GRAFT)) is None:
        return state
    first = rows.new_tensor(_core.first_graft_row(0.0, False))
    return state | {_core.GRAFT: rows.where(rows.any(1, keepdim=True), first)}


class Regrouping(NamedTuple):
    """The optimizer's parameters, grouped as a checkpoint has them."""

    groups: list[Group]
    origins: list[Origin]
    specs: list[Group | None]
    explanation: str


def regroup_as_saved(live: list[Group], saved: list[Group], request: Request) -> Regrouping | None:
    """None unless other routing rules may explain why the groups differ. It changes nothing."""
    ours, theirs = (list(filter(_is_routed, groups)) for groups in (live, saved))
    own_groups = [index for index, group in enumerate(live) if not _is_routed(group)]
    if not _is_routed_by_other_rules(ours, theirs) or len(own_groups) != len(saved) - len(theirs):
        return None
    places: Places = {
        name: (index, parameter)
        for index, group in enumerate(live)
        if _is_routed(group)
        for name, parameter in zip(_names(group), group["params"], strict=True)
    }
    _check_adoptable(theirs, live, places, request)

    groups, origins, live_specs = [], [], request.specs_of(live)
    specs: list[Group | None] = []
    examples = {live[at]["logical_group"]: at for at, _ in reversed(places.values())}
    for group in saved:
        if not _is_routed(group):
            origins.append(Origin(index := own_groups.pop(0)))
            groups.append(live[index])
            specs.append(None)
            continue
        holders, params = zip(*map(places.__getitem__, _names(group)), strict=True)
        # It follows the schedule, such as a function of LambdaLR, of the group most like it.
        candidates = dict.fromkeys([*holders, *examples.values()])
        index = max(candidates, key=lambda at: _likeness(live[at], group))
        alike = index in holders and _rule(live[index]) == _rule(group)
        adopted = {key: group.get(key) for key in (*_ROUTED_OPTIONS, "routing_version")}
        groups.append(live[index] | adopted | {"params": [*params], "param_names": _names(group)})
        masters = (live[at]["master_weights"] for at in holders)
        groups[-1]["master_weights"] = next(filter(None, masters), False)
        origins.append(Origin(index, base_lr(group) / (base_lr(live[index]) or 1)))
        spec = live_specs[index]
        specs.append(spec if alike or spec is None else adopted | {"lr": base_lr(group)})
    return Regrouping(groups, origins, specs, _explain(theirs, live, places))


def _is_routed(group: Group) -> bool:
    return "routing_version" in group


def _names(group: Group) -> list[str]:
    return list(map(str, group.get("param_names") or ()))


def _rule(group: Group) -> list[Any]:
    return [tuple(v) if isinstance(v, list) else v for v in map(group.get, _ROUTED_OPTIONS)]


def _likeness(live: Group, saved: Group) -> list[bool]:
    same = [live[key] == saved.get(key) for key in ("algorithm", "logical_group")]
    return [*same, _rule(live) == _rule(saved)]


def _is_routed_by_other_rules(ours: list[Group], theirs: list[Group]) -> bool:
    versions = [group["routing_version"] for group in ours + theirs]
    return (
        bool(ours and theirs)
        and all(type(version) is int and version <= ROUTING_VERSION for version in versions)
        and min(versions) < ROUTING_VERSION
        and all(map(_names, theirs))
        and [(_rule(g), _names(g)) for g in ours] != [(_rule(g), _names(g)) for g in theirs]
    )


def _check_adoptable(
    theirs: list[Group], live: list[Group], places: Places, request: Request
) -> None:
    """Refuses the differences that no rule can have caused."""

    def refuse(problem: str, fix: str) -> ValueError:
        return ValueError(f"{problem}, and nothing was changed; {fix}")

    if any(isinstance(key, str) for group in theirs for key in group["params"]):
        raise refuse(
            "an earlier release routed this model differently, which set_state_dict cannot follow",
            "call optimizer.load_distributed_checkpoint(model, folder)",
        )
    rebuild = "build the optimizer for the parameters that were trained"
    missing = set(places)
    for group in theirs:
        for name in _names(group):
            if name not in missing:
                raise refuse(f"the checkpoint has {name!r}, which the optimizer lacks", rebuild)
            missing.remove(name)
            then, now = group.get("algorithm"), live[places[name][0]]["algorithm"]
            if then != now == request.overridden.get(name):
                raise refuse(
                    f"{name!r} is on {then} in the checkpoint, but an override puts it on {now}",
                    "load without that override, then pass it to reroute",
                )
    if missing:
        raise refuse(f"the optimizer has {min(missing)!r}, which the checkpoint lacks", rebuild)


def _explain(theirs: list[Group], live: list[Group], places: Places) -> str:
    def describe(group: Group) -> str:
        geometry = [f"{key}={value}" for key in GEOMETRY_OPTIONS if (value := group.get(key))]
        return " ".join([str(group.get("logical_group")), *geometry])

    lines = [
        f"{name!r}: {describe(group)}, today {describe(today)}"
        for group in theirs
        for name in _names(group)
        if _rule(today := live[places[name][0]]) != _rule(group)
    ]
    heading = (
        "The checkpoint was routed by other rules, and keeps its routing. "
        "Call optimizer.reroute(model) for today's."
    )
    return heading + "\n  " + first_few(lines, len(lines), "\n  ", most=12)
