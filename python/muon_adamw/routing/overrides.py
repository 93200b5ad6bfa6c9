"""Turns the user's `overrides` into lists of parameters with what is asked for them."""

import difflib
import re
from collections.abc import Mapping
from fnmatch import translate
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core import RoutingError
from .tree import Tree, Use

Overrides = Mapping[Any, str | Mapping[str, Any]]

GEOMETRY_OPTIONS = ("muon_shape", "muon_split_sizes", "muon_transposed", "muon_interleaved")
_SHORTHANDS = ("muon", "adamw", "muon_decay", "muon_no_decay", "adamw_decay", "adamw_no_decay")
_RESERVED = ("params", "param_names", "tied_names", "name")


class Override(NamedTuple):
    """One entry of `overrides`, in the form that the core reads."""

    ids: list[int]
    algorithm: str | None
    decay: bool | None
    geometry: dict[str, Any]
    options: dict[str, Any]


def resolve(tree: Tree, overrides: Overrides | None) -> list[Override]:
    if overrides is None:
        return []
    if not isinstance(overrides, Mapping):
        raise TypeError(f"overrides is a mapping such as {{'*.proj': 'muon'}}, not {overrides!r}")
    matches = [(key, _matches(tree, key), value) for key, value in overrides.items()]
    if unmatched := [_explain_no_match(tree, key) for key, uses, _ in matches if not uses]:
        raise RoutingError("\n".join(unmatched))
    return [_parse(key, [id(u.parameter) for u in uses], value) for key, uses, value in matches]


def _matches(tree: Tree, key: object) -> list[Use]:
    if isinstance(key, str):
        fits = re.compile(translate(key)).match
        return [u for u in tree.uses if fits(u.name) or fits(u.wrapped_name) or u.name == key]
    if isinstance(key, torch.Tensor):
        return [use for use in tree.uses if use.parameter is key]
    if isinstance(key, nn.Module):
        chosen = set(tree.nodes_of.get(id(key), ()))
    elif isinstance(key, type) and issubclass(key, nn.Module):
        modules = tree.model.modules()
        chosen = {n for m in modules if isinstance(m, key) for n in tree.nodes_of.get(id(m), ())}
    else:
        raise TypeError(
            f"a key of overrides is a glob, a module type, a module or a parameter, not {key!r}"
        )
    return [use for use in tree.uses if not chosen.isdisjoint(use.node.lineage())]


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
