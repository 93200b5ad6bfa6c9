"""Reads the marks by which a model exempts its own parameters from weight decay."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import translate

from torch import nn

from .tree import Tree

# timm's methods give names or globs. Those of Swin's and others' first releases give keywords.
_METHODS = {"no_weight_decay": "{}", "no_weight_decay_keywords": "*{}*"}


def exempt_from_decay(tree: Tree) -> set[int]:
    """The ids of the parameters that the model, or any module in it, keeps from decay."""
    exempt = {id(use.parameter) for use in tree.uses if _is_marked(use.parameter)}
    types = {type(node.module) for node in tree.nodes}
    marking = {cls for cls in types if any(hasattr(cls, method) for method in _METHODS)}
    for node in tree.nodes if marking else ():
        if type(node.module) in marking and (globs := list(_globs(node.module))):
            fits = re.compile("|".join(map(translate, globs))).match
            # A module lists its parameters with the wrappers inside it, or as it was written.
            named = node.module.named_parameters(remove_duplicate=False)
            exempt.update(id(parameter) for name, parameter in named if fits(name))
            exempt.update(id(use.parameter) for name, use in node.named_uses() if fits(name))
    return exempt


def _is_marked(parameter: nn.Parameter) -> bool:
    """Mamba sets `_no_weight_decay`, and S4 keeps a parameter's own options in `_optim`."""
    marks = vars(parameter)
    if not marks:
        return False
    options = marks.get("_optim")
    has_none = isinstance(options, dict) and options.get("weight_decay") == 0
    return has_none or bool(marks.get("_no_weight_decay"))


def _globs(module: nn.Module) -> Iterator[str]:
    for method, glob in _METHODS.items():
        names = getattr(module, method, None)
        names = names() if callable(names) else names
        if isinstance(names, Iterable):
            names = [names] if isinstance(names, str) else names
            yield from (glob.format(name) for name in names if isinstance(name, str))
