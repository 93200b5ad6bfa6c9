"""Checks that an optimizer holds exactly the trainable parameters of a model."""

from typing import Any

from torch.optim import Optimizer

from .. import _core
from .._wrappers import unwrap_optimizer
from .models import ModelsLike, as_module
from .overrides import find_excluded
from .tree import read_tree


def audit(model: ModelsLike, optimizer: Optimizer) -> list[str]:
    """Check that `optimizer`, ours or any other, trains every trainable parameter once.

    Parameters that the `overrides` of `from_model` exclude are not missing.

    Returns:
        Notes on what is allowed but may be a surprise: frozen parameters, an idle Muon side.

    Raises:
        RoutingError: Lists every parameter that is missing, doubled or no longer in the model
            and, for routed groups, every name or tie that has changed since routing.
    """
    groups = getattr(optimizer, "param_groups", None)
    if groups is None:
        raise TypeError(f"audit needs a PyTorch optimizer, not a {type(optimizer).__name__}")
    with read_tree(as_module(model)) as tree:
        excluded = find_excluded(tree, getattr(unwrap_optimizer(optimizer), "overrides", None))
        excluded -= {id(parameter) for group in groups for parameter in group["params"]}
        uses = [
            (id(p), use.name, p.requires_grad)
            for use in tree.uses
            if id(p := use.parameter) not in excluded
        ]
        held = [(_side(group), "tied_names" in group, routed_names(group)) for group in groups]
    return _core.audit(uses, held)


def _side(group: dict[str, Any]) -> str | None:
    algorithm = group.get("algorithm")
    return algorithm if isinstance(algorithm, str) else None


def routed_names(group: dict[str, Any]) -> list[tuple[int, list[str]]]:
    """Each member's identity, and all the names that the group has for it."""
    ties = {names[0]: list(names) for names in group.get("tied_names", ())}
    names = [ties.get(name, [name]) for name in group.get("param_names", ())]
    return [
        (id(parameter), names[index] if index < len(names) else [])
        for index, parameter in enumerate(group["params"])
    ]
