"""`route`, and the `Routing` that it returns."""

import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import nn

from .. import _core
from .._core import Route
from . import table
from .boundaries import mark_boundaries
from .overrides import Override, Overrides, resolve
from .roles import apply_rules, role_of
from .tree import read_tree


def route(
    model: nn.Module, *, overrides: Overrides | None = None, per_head: bool = False
) -> "Routing":
    """Give every trainable parameter of `model` to Muon or to AdamW, with a reason.

    Args:
        model: Any module. Only its structure is read, so it may be on the meta device.
        overrides: Maps a glob, a module type, a module or a parameter to `"muon"`, `"adamw"`, a
            group name such as `"adamw_no_decay"`, or a dict of group options. Later entries win.
        per_head: Treat each attention head's query, key and value rows as matrices of their own.

    Raises:
        RoutingError: An override matches nothing, a layout does not fit its weight, or there is
            nothing to train.
    """
    with read_tree(model) as tree:
        apply_rules(tree)
        mark_boundaries(tree)
        resolved = resolve(tree, overrides)
        described = [
            (id(p), use.name, p.shape, role_of(use), use.node.layouts.get(use.attribute))
            for use in tree.uses
            if (p := use.parameter).requires_grad
        ]
        parameters = {use.name: use.parameter for use in tree.uses}
        parameters = {use.wrapped_name: use.parameter for use in tree.uses} | parameters
        routing = Routing(_core.route(described, resolved, per_head), resolved, parameters)
    if per_head and not any(layout and layout.head_dim for *_, layout in described):
        warnings.warn(
            "per_head=True changed nothing: no trainable attention projection has a known head "
            "size. Declare one with register_rule(MyAttention, {'qkv': Layout(3, head_dim=64)}).",
            stacklevel=2,
        )
    return routing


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
        for name, geometry, applied, members in self._decisions.groups():
            routes = [self._routes[index] for index in members]
            group = {"name": name, "algorithm": routes[0].algorithm, **geometry}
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
        return groups

    @property
    def numel(self) -> dict[str, int]:
        """How many trainable values `"muon"` and `"adamw"` each get."""
        return self._decisions.numel()

    @property
    def advice(self) -> str | None:
        """What to do about large matrices of unknown role, if there are any."""
        return self._decisions.advice()

    def to_dict(self) -> dict[str, Any]:
        """The table as plain data: `rows` with repeated layers folded, totals and costs."""
        return self._decisions.summary()

    def __repr__(self) -> str:
        return table.as_text(self.to_dict())

    def _repr_html_(self) -> str:
        return table.as_html(self.to_dict())
