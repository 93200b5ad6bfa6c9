"""Groups in the flattened layout of `torch.distributed.checkpoint`, across pipeline stages.

That layout repeats a group under the name of each member, so that the members can be divided among
optimizers in another way. The entries that list the members then no longer hold.
"""

from typing import Any

from .. import _core, compat
from .._groups import ROUTES_KEY, SCALE_KEY, Group

_OF_MEMBERS = ("param_names", "tied_names", ROUTES_KEY)
_SETTINGS = [*dict(_core.Options.defaults()), SCALE_KEY, "logical_group", _core.FORMAT_KEY]


def merge(live: Group, saved: list[Group]) -> Group | None:
    """One group from those that the live members were saved in. None if their settings differ."""
    distinct = {repr([group.get(key) for key in _SETTINGS]) for group in saved}
    if len(distinct) != 1:
        return None
    first, routes = saved[0], saved[0].get(ROUTES_KEY)
    had_these_members = (
        all(group.get(ROUTES_KEY) == routes for group in saved)
        and (routes is None or sum(len(route[-1]) for route in routes) == len(saved))
        and list(first.get("param_names", ())) == list(live.get("param_names", ()))
    )
    if had_these_members:
        return first
    return first | {
        key: live[key] for key in (*_OF_MEMBERS, "name") if key in live and key in first
    }


def with_live_members(groups: list[Group], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Mends what a calling `set_state_dict` has made of each group's first member alone."""
    flat = compat.distributed_checkpoint_being_loaded()
    if not flat or "state" in flat or len(checkpoint.get("param_groups", ())) != len(groups):
        return checkpoint

    def mended(live: Group, given: Group) -> Group:
        names = given["params"]
        saved = [{key: flat.get(f"param_groups.{name}.{key}") for key in given} for name in names]
        return (merge(live, saved) or given) | {"params": names}

    return checkpoint | {"param_groups": list(map(mended, groups, checkpoint["param_groups"]))}
