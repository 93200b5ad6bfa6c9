"""Routes a given list of parameters, frozen or not, within the modules that hold them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .. import _core
from .._core import RoutingError
from .._tensors import storage_fault
from .boundaries import mark_boundaries
from .layers import find_layers
from .models import Models
from .overrides import EXCLUDE, Override, Overrides, resolve
from .result import Routing
from .roles import apply_rules, describe
from .tree import read_tree

Uses = list[tuple[Any, ...]]
"""A parameter's descriptions for the core, one for each of its names, without its identity."""


def describe_parameters(
    params: Sequence[Tensor], owners: list[nn.Module], overrides: Overrides | None, must_match: bool
) -> tuple[dict[int, Uses], list[Override]]:
    """By identity, the uses of those parameters that the owners hold; and the overrides."""
    kinds = Counter(names := [type(owner).__name__ for owner in owners])
    keys = [name + f"_{at}" * (kinds[name] > 1) for at, name in enumerate(names)]
    model = owners[0] if len(owners) == 1 else Models(dict(zip(keys, owners, strict=True)))
    wanted = {id(parameter) for parameter in params if not storage_fault(parameter)}
    described: dict[int, Uses] = defaultdict(list)
    with read_tree(model) as tree:
        apply_rules(tree)
        mark_boundaries(tree, find_layers(tree), {})
        resolved = resolve(tree, overrides, must_match)
        for key, *use in describe(tree, lambda parameter: id(parameter) in wanted):
            described[key].append(tuple(use))
    if any(o.options or o.decay is not None or o.algorithm == EXCLUDE for o in resolved):
        raise RoutingError(
            "the groups are yours, so an override can only choose 'muon', 'adamw' or a geometry "
            "such as muon_shape; put other options in a group, or leave the parameter out of them"
        )
    if isinstance(model, Models):
        described.update({key: _agreed(uses) for key, uses in described.items()})
    return dict(described), resolved


def _agreed(uses: Uses) -> Uses:
    """Muon takes a parameter of several models only if they all see the same matrices in it."""
    views = defaultdict(set)
    for name, _, role, layout, *_ in uses:
        views[name.partition(".")[0]].add((role, repr(layout)))
    if len(set(map(frozenset, views.values()))) == 1:
        return uses
    return [(*use[:2], "unknown" if use[2] == "hidden" else use[2], *use[3:]) for use in uses]


def route_parameters(
    params: Sequence[tuple[str, Tensor, Uses | None]], overrides: list[Override], per_head: bool
) -> Routing:
    """Takes each parameter with its uses, and a name for when it has none."""
    described = []
    named: dict[str, Tensor] = {}
    for name, p, uses in params:
        for key, *use in uses or [(name, p.shape, "unknown", None, False, p.element_size())]:
            if named.setdefault(key, p) is not p:  # Such as a head, and the one that replaced it.
                named[key := f"{key}#{len(named)}"] = p
            described.append((id(p), key, *use))
    return Routing(_core.route(described, overrides, per_head), overrides, named)  # type: ignore[arg-type]
