"""Applies the registry's rules to a tree, and reads off each parameter's role and layout."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from .._core import RoutingError
from .decay import exempt_from_decay
from .rules import ONE_LAYER, Layout, rules_for
from .tree import Node, Tree, Use

Description = tuple[int, str, tuple[int, ...], str, Layout | None, bool, int]


def apply_rules(tree: Tree) -> None:
    """Record in each node what the rules say about it. Outer modules have the last word."""
    rules = {cls: rules_for(cls) for cls in {type(node.module) for node in tree.nodes}}
    for node in reversed(tree.nodes):
        for rule in rules[type(node.module)]:
            for key, value in rule.entries(node.module).items():
                _declare(node, key, value, must_exist=not rule.is_built_in)


def _declare(owner: Node, key: str, value: str | Layout, must_exist: bool) -> None:
    if not isinstance(value, (str, Layout)):
        raise TypeError(f"{_rule(owner)} gives {value!r} for {key!r}; give a role or a Layout")
    node, path = owner, key.split(".") if key else []
    while path and path[0] in node.children:
        node = node.children[path.pop(0)]
    if len(path) == 1 and path[0] in [use.attribute for use in node.uses]:
        _declare_parameter(node, path[0], value)
    elif path and not must_exist:
        return
    elif path:
        known = ", ".join(map(repr, [*(use.attribute for use in node.uses), *node.children]))
        raise RoutingError(f"{_rule(owner)} names {key!r}, which it lacks. Use one of: {known}.")
    elif value == ONE_LAYER:
        node.is_one_layer = True
    elif isinstance(value, str):
        node.role = value
    else:
        node.has_outer_layout |= node is not owner
        _declare_parameter(node, "weight", value)


def _declare_parameter(node: Node, attribute: str, value: str | Layout) -> None:
    if isinstance(value, str):
        node.roles[attribute] = value
        return
    if stored := node.layouts.get(attribute):
        # An outer module knows the parts, but only the layer knows how it stores them.
        value = replace(
            value,
            transposed=value.transposed or stored.transposed,
            kernel=value.kernel or stored.kernel,
            stack=stored.stack if stored.kernel and value.stack == 1 else value.stack,
        )
    node.roles[attribute], node.layouts[attribute] = "hidden", value


def _rule(node: Node) -> str:
    return f"the rule for {type(node.module).__name__}"


def describe(tree: Tree, is_wanted: Callable[[Tensor], bool]) -> list[Description]:
    """Each use of a wanted parameter, in the form that the core reads."""
    exempt = exempt_from_decay(tree)
    return [
        (
            id(parameter),
            use.name,
            parameter.shape,
            role_of(use),
            use.node.layouts.get(use.attribute),
            id(parameter) in exempt,
            parameter.element_size(),
        )
        for use in tree.uses
        if is_wanted(parameter := use.parameter)
    ]


def role_of(use: Use) -> str:
    if use.is_gain:
        return "gain"
    own = use.node.roles.get(use.attribute, "bias" if use.attribute == "bias" else "unknown")
    if own in ("hidden", "unknown") and use.parameter.is_complex():
        return "complex"
    inherited = use.node.inherited_role()
    if inherited is None or own not in ("hidden", "unknown"):
        return own
    if own == "hidden" or use.attribute == "weight":
        return inherited
    # Such as an adapter's factor on an embedding. A stray scale is not, and nothing is hidden
    # merely for being in a hidden module.
    is_matrix = use.parameter.numel() > max(use.parameter.shape, default=1)
    return inherited if is_matrix and inherited != "hidden" else own
