"""`route`, and the `Routing` that it returns."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import nn

from .. import _core, compat
from .._core import Route
from .._groups import AUTO_DEFAULTS, build_defaults, state_bytes
from . import table
from .boundaries import mark_boundaries
from .dataflow import Findings, observe
from .layers import find_layers
from .models import ModelsLike, as_module
from .overrides import EXCLUDE, LOGICAL_GROUPS, Override, Overrides, algorithms_asked, resolve
from .roles import apply_rules, describe
from .tree import read_tree

ROUTING_VERSION = 2
"""Raise it whenever a rule changes where some parameter goes, so that older checkpoints load."""

_OTHER_STORAGES: dict[str, dict[str, Any]] = {
    "auto_state_bytes": AUTO_DEFAULTS,
    "smallest_state_bytes": {"state_dtype": "int8", "master_weights": "stochastic"},
}


def route(
    model: ModelsLike,
    *,
    overrides: Overrides | None = None,
    per_head: bool = False,
    example_inputs: object = None,
) -> "Routing":
    """Give every trainable parameter of `model` to Muon or to AdamW, with a reason.

    Args:
        model: Any module, or a list or dict of modules and parameters. Without `example_inputs`
            only its structure is read, so it may be on the meta device.
        overrides: Maps a glob, a module type, a module or a parameter to `"muon"`, `"adamw"`, a
            group name such as `"adamw_no_decay"`, `"exclude"`, or a dict of group options. Later
            entries win.
        per_head: Treat each attention head's query, key and value rows as matrices of their own.
        example_inputs: A tensor, a tuple of positional arguments or a mapping of keyword
            arguments; for several models, one such entry or None for each. One forward pass then
            settles the heads, and leaves the model and the random generators as they were.

    Raises:
        RoutingError: An override matches nothing, a layout does not fit its weight, the model
            fails on `example_inputs`, or there is nothing to train.
    """
    return route_and_observe(model, overrides, per_head, example_inputs, {})[0]


@compat.collector_paused()  # Until the tree is freed, so that the collector never walks it.
def route_and_observe(
    model: ModelsLike,
    overrides: Overrides | None,
    per_head: bool,
    example_inputs: object,
    findings: Findings,
) -> "tuple[Routing, Findings]":
    """`route`, and what its forward pass found. Without an example, earlier `findings` stand."""
    with read_tree(as_module(model)) as tree:
        apply_rules(tree)
        layers = find_layers(tree)
        if example_inputs is not None:
            findings = observe(tree, layers, example_inputs)
        mark_boundaries(tree, layers, findings)
        resolved = resolve(tree, overrides)
        asked = algorithms_asked(resolved)
        described = describe(tree, lambda p: p.requires_grad and asked.get(id(p)) != EXCLUDE)
        parameters = {use.wrapped_name: use.parameter for use in tree.uses}
        parameters |= {use.name: use.parameter for use in tree.uses}
        routing = Routing(_core.route(described, resolved, per_head), resolved, parameters)
    if per_head and not any(layout and layout.head_dim for *_, layout, _, _ in described):
        warnings.warn(
            "per_head=True changed nothing: no trainable attention projection has a known head "
            "size. Declare one with register_rule(MyAttention, {'qkv': Layout(3, head_dim=64)}).",
            stacklevel=4,
        )
    return routing, findings


def name_groups(groups: list[dict[str, Any]]) -> None:
    """Name each routed group after its logical group, with its index if that name repeats."""

    def is_ours(group: dict[str, Any]) -> bool:
        name = str(group.get("name", LOGICAL_GROUPS[0]))
        return "logical_group" in group and name.rstrip(".0123456789") in LOGICAL_GROUPS

    uses = Counter(str(g["logical_group"] if is_ours(g) else g.get("name")) for g in groups)
    for index, group in enumerate(groups):
        if is_ours(group):
            name = str(group["logical_group"])
            group["name"] = name if uses[name] == 1 else f"{name}.{index}"


class Routing(Mapping[str, Route]):
    """Where each trainable parameter goes. Look one up under any of its names.

    Iteration gives one name for each parameter, tied or not, in the model's order.
    """

    def __init__(
        self,
        decisions: _core.Decisions,
        overrides: list[Override],
        parameters: dict[str, nn.Parameter],
    ) -> None:
        self._decisions = decisions
        self._overrides = overrides
        self._parameters = parameters
        self._routes = decisions.routes()
        self.optimizer_state_bytes: int | None = None
        """Set by the optimizer whose routing this is, for its own options."""

    @cached_property
    def _by_name(self) -> dict[str, Route]:
        by_id = {route.id: route for route in self._routes}
        return {name: by_id[id(p)] for name, p in self._parameters.items() if id(p) in by_id}

    def __getitem__(self, name: str) -> Route:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return (route.name for route in self._routes)

    def __len__(self) -> int:
        return len(self._routes)

    @cached_property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups for `MuonAdamW`: one for each logical group, geometry and set of options."""
        groups = []
        for logical_group, geometry, applied, members in self._decisions.groups():
            routes = [self._routes[index] for index in members]
            group = {"logical_group": logical_group, "algorithm": routes[0].algorithm, **geometry}
            group["routing_version"] = ROUTING_VERSION
            for index in applied:
                group.update(self._overrides[index].options)
            if not routes[0].decay:
                group["weight_decay"] = 0.0
            elif group.get("weight_decay") == 0:  # A later override turned decay back on.
                del group["weight_decay"]
            group["param_names"] = [route.name for route in routes]
            group["params"] = [self._parameters[name] for name in group["param_names"]]
            group["tied_names"] = [names for route in routes if len(names := route.names) > 1]
            groups.append(group)
        name_groups(groups)
        return groups

    @cached_property
    def overridden(self) -> dict[str, str]:
        """What overrides ask for each parameter, by name: `"muon"`, `"adamw"` or `"exclude"`."""
        asked = algorithms_asked(self._overrides)
        return {name: asked[id(p)] for name, p in self._parameters.items() if id(p) in asked}

    @property
    def numel(self) -> dict[str, int]:
        """How many trainable elements `"muon"` and `"adamw"` each get."""
        return self._decisions.numel()

    @property
    def advice(self) -> str | None:
        """What to do about large matrices of unknown role, if there are any."""
        return self._decisions.advice()

    def to_dict(self) -> dict[str, Any]:
        """The table as plain data: `rows` with repeated layers folded, totals and costs."""
        summary = self._decisions.summary()
        if self.optimizer_state_bytes is not None:
            return summary | {"state_bytes": self.optimizer_state_bytes}
        for key, options in _OTHER_STORAGES.items():
            defaults = build_defaults(options)
            summary[key] = state_bytes([defaults | group for group in self._bare_groups()])
        return summary

    def _bare_groups(self) -> list[dict[str, Any]]:
        return [
            {
                **geometry,
                "algorithm": self._routes[members[0]].algorithm,
                "params": [self._parameters[self._routes[index].name] for index in members],
            }
            for _, geometry, _, members in self._decisions.groups()
        ]

    def __repr__(self) -> str:
        return table.as_text(self.to_dict())

    def _repr_html_(self) -> str:
        return table.as_html(self.to_dict())
