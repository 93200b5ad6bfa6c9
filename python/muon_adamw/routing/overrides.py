"""Turns the user's `overrides` into lists of parameters with what is asked for them."""

import difflib
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core import RoutingError
from .._groups import GEOMETRY_OPTIONS
from .tree import Tree, Use

Overrides = Mapping[Any, str | Mapping[str, Any]]

LOGICAL_GROUPS = ("muon_decay", "muon_no_decay", "adamw_decay", "adamw_no_decay")
EXCLUDE = "exclude"
_SHORTHANDS = ("muon", "adamw", *LOGICAL_GROUPS, EXCLUDE)
_RESERVED = ("params", "param_names", "tied_names", "name", "logical_group", "routing_version")


class Override(NamedTuple):
    """One entry of `overrides`, in the form that the core reads."""

    ids: list[int]
    algorithm: str | None
    decay: bool | None
    geometry: dict[str, Any]
    options: dict[str, Any]


def resolve(tree: Tree, overrides: Overrides | None, must_match: bool = True) -> list[Override]:
    if overrides is None:
        return []
    if not isinstance(overrides, Mapping):
        raise TypeError(f"overrides is a mapping such as {{'*.proj': 'muon'}}, not {overrides!r}")
    matcher = _Matcher(tree)
    matches = [(key, matcher.find(key), value) for key, value in overrides.items()]
    if unmatched := [key for key, uses, _ in matches if must_match and not uses]:
        raise RoutingError("\n".join(_explain_no_match(tree, key) for key in unmatched[:10]))
    return [_parse(key, [id(u.parameter) for u in uses], value) for key, uses, value in matches]


def algorithms_asked(overrides: list[Override]) -> dict[int, str]:
    """By each parameter's identity: "muon", "adamw" or "exclude", if an override says."""
    asked: dict[int, str] = {}
    for override in overrides:
        if algorithm := override.algorithm or (override.geometry and "muon"):
            asked.update(dict.fromkeys(override.ids, algorithm))
    return asked


def find_excluded(tree: Tree, overrides: Overrides | None) -> set[int]:
    """The parameters that are left out, of a model that may have changed since routing."""
    asked = algorithms_asked(resolve(tree, overrides, must_match=False))
    return {key for key, algorithm in asked.items() if algorithm == EXCLUDE}


class _Matcher:
    """Finds what a key matches without a look at every parameter, since each may have a key."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    @cached_property
    def _by_identity(self) -> dict[int, list[Use]]:
        uses = defaultdict(list)
        for use in self._tree.uses:
            uses[id(use.parameter)].append(use)
        return uses

    @cached_property
    def _by_name(self) -> list[tuple[str, Use]]:
        pairs = [(name, use) for use in self._tree.uses for name in {use.name, use.wrapped_name}]
        return sorted(pairs, key=itemgetter(0))

    def find(self, key: object) -> list[Use]:
        if isinstance(key, str):
            return self._named(key)
        if isinstance(key, torch.Tensor):
            return self._by_identity[id(key)]
        if isinstance(key, nn.Module):
            modules = [key]
        elif isinstance(key, type) and issubclass(key, nn.Module):
            modules = [module for module in self._tree.model.modules() if isinstance(module, key)]
        else:
            raise TypeError(
                f"a key of overrides is a glob, a module type, a module or a parameter, not {key!r}"
            )
        nodes = [node for module in modules for node in self._tree.nodes_of.get(id(module), ())]
        for node in nodes:  # It grows by the descendants.
            nodes += node.children.values()
        return [use for node in nodes for use in node.uses]

    def _named(self, glob: str) -> list[Use]:
        prefix = re.split(r"[*?\[]", glob, maxsplit=1)[0]
        start = bisect_left(self._by_name, prefix, key=itemgetter(0))
        end = bisect_right(self._by_name, prefix, start, key=lambda pair: pair[0][: len(prefix)])
        named = self._by_name[start:end]
        return [use for name, use in named if name == glob or fnmatchcase(name, glob)]


def _describe(key: object) -> str:
    if isinstance(key, torch.Tensor):
        return f"for a tensor of shape {tuple(key.shape)}"
    if isinstance(key, nn.Module):
        return f"for one {type(key).__name__}"
    return f"for {key.__name__}" if isinstance(key, type) else repr(key)


def _explain_no_match(tree: Tree, key: object) -> str:
    problem = f"the override {_describe(key)} matches no parameter of the model."
    if isinstance(key, type):
        types = sorted({type(use.node.module).__name__ for use in tree.uses})
        return f"{problem} Its parameters belong to: {', '.join(types)}."
    if not isinstance(key, str):
        return f"{problem} Was it replaced, or is it from another copy of the model?"
    return f"{problem} Did you mean {' or '.join(map(repr, _near_names(tree, key)))}?"


def _near_names(tree: Tree, glob: str) -> list[str]:
    """The names in which some run of components is most like the glob's text."""
    wanted = glob.replace("*", "").strip(".")
    width = wanted.count(".") + 1
    # One name stands for all that differ only in layer numbers.
    names: dict[str, str] = {}
    for use in tree.uses:
        names.setdefault(re.sub(r"\d+", "", use.name), use.name)

    def likeness(name: str) -> float:
        parts = name.split(".")
        runs = (".".join(parts[start : start + width]) for start in range(len(parts)))
        return max(difflib.SequenceMatcher(None, wanted, run).ratio() for run in runs)

    return sorted(names.values(), key=likeness, reverse=True)[:3]


def _parse(key: object, ids: list[int], value: object) -> Override:
    if isinstance(value, str) and value in _SHORTHANDS:
        side, _, suffix = value.partition("_")
        return Override(ids, side, suffix == "decay" if suffix else None, {}, {})
    if not isinstance(value, Mapping):
        raise RoutingError(
            f"the override {_describe(key)} asks for {value!r}. "
            f"Give one of {', '.join(map(repr, _SHORTHANDS))}, or a dict of group options."
        )
    options = dict(value)
    algorithm = options.pop("algorithm", None)
    geometry = {name: options.pop(name) for name in GEOMETRY_OPTIONS if name in options}
    if algorithm not in (None, "muon", "adamw"):
        problem = f"has algorithm={algorithm!r}. Use 'muon' or 'adamw'"
    elif geometry and algorithm == "adamw":
        problem = f"sets {next(iter(geometry))} for AdamW, which has no matrices. Remove it"
    elif reserved := [name for name in _RESERVED if name in options]:
        problem = f"sets {reserved[0]!r}, which routing fills in. Remove it"
    else:
        decay = bool(options["weight_decay"] != 0) if "weight_decay" in options else None
        return Override(ids, algorithm, decay, geometry, options)
    raise RoutingError(f"the override {_describe(key)} {problem}.")
