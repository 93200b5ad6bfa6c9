"""The open registry that says what the parameters of each module type are."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


@dataclass(frozen=True, slots=True)
class Layout:
    """How a hidden weight is stored. Rows are outputs and columns are inputs.

    Attributes:
        parts: The fused parts down the rows: a count of equal parts, or each part's rows.
        interleaved: The sizes in `parts` repeat down the rows, and like blocks form one matrix.
        stack: The rows hold this many independent blocks, each of which is cut into `parts`.
        transposed: Storage is (..., in, out).
        kernel: Trailing axes are a convolution kernel. Otherwise leading axes count matrices.
        head_dim: Rows per attention head, for `per_head=True`.
    """

    parts: int | tuple[int, ...] = 1
    interleaved: bool = False
    stack: int = 1
    transposed: bool = False
    kernel: bool = False
    head_dim: int | None = None

    def __post_init__(self) -> None:
        parts = self.parts if isinstance(self.parts, tuple | list) else (self.parts,)
        for size in (*parts, self.stack, 1 if self.head_dim is None else self.head_dim):
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{self} holds {size!r}; every size must be a positive integer")
        if self.interleaved and isinstance(self.parts, int):
            raise ValueError(f"{self} is interleaved, so parts must give the rows of each block")


ONE_LAYER = "layer"
"""Says of a module that its layers act side by side, so that all of them are heads or none is."""

Entries = Mapping[str, str | Layout]
Rule = Entries | Callable[[Any], Entries]
ModuleType = type[nn.Module] | str

_rules: OrderedDict[int, tuple[ModuleType, Rule]] = OrderedDict()


def register_rule(module_type: ModuleType, rule: Rule) -> RemovableHandle:
    """Say what the parameters of a module type, and of its subclasses, are.

    Args:
        module_type: A module class, or a glob such as `"transformers.*Router"` that is matched
            against `package.ClassName`, for a class that you would rather not import.
        rule: A mapping, or a function from the module to one. Each key is the name of a parameter
            or submodule, or `""` for the module itself. Each value is a `Layout`, which declares
            a hidden weight, or a role: `"hidden"`, `"embedding"`, `"input"`, `"head"`, `"router"`,
            `"bias"`, `"gain"` or `"unknown"`. `"layer"` says that a module's layers act side by
            side, as a graph convolution's do.

    Returns:
        A handle whose `remove()` withdraws the rule. It is also a context manager.

    Where rules disagree, an outer module's wins, then a subclass's, then the newest.
    """
    is_class = isinstance(module_type, type) and issubclass(module_type, nn.Module)
    if not is_class and not isinstance(module_type, str):
        raise TypeError(f"register_rule needs a module class or a glob, not {module_type!r}")
    if not isinstance(rule, Mapping) and not callable(rule):
        raise TypeError(f"a rule is a mapping such as {{'weight': 'hidden'}}, not {rule!r}")
    handle = RemovableHandle(_rules)
    _rules[handle.id] = (module_type, rule)
    return handle


def _names(cls: type, module_type: ModuleType) -> bool:
    if not isinstance(module_type, str):
        return cls is module_type
    return fnmatchcase(f"{cls.__module__.partition('.')[0]}.{cls.__name__}", module_type)


def rules_for(cls: type) -> list[Rule]:
    """The rules that apply to a class, weakest first."""
    return [
        rule
        for base in reversed(cls.__mro__)
        for module_type, rule in _rules.values()
        if _names(base, module_type)
    ]


def register_library(package: str, rules: Mapping[str, Rule]) -> None:
    """Register our own rules, each under space-separated class-name globs.

    Libraries change their modules between versions. So an entry for something that a module lacks
    is dropped, as is a rule that reads a missing attribute, and the weight stays whole.
    """
    for patterns, rule in rules.items():
        for pattern in patterns.split():
            register_rule(f"{package}.{pattern}", _tolerant(rule))


def _tolerant(rule: Rule) -> Rule:
    def entries(module: nn.Module) -> Entries:
        try:
            found = rule(module) if callable(rule) else rule
        except AttributeError:
            return {}
        return {key: value for key, value in found.items() if _has(module, key)}

    return entries


def _has(module: nn.Module, key: str) -> bool:
    child, dot, rest = key.partition(".")
    if dot:
        holder = module._modules.get(child)
        return holder is not None and _has(holder, rest)
    # Not hasattr: reading a parametrized weight computes it, and may advance its state.
    return (
        not key
        or module._parameters.get(key) is not None
        or module._modules.get(key) is not None
        or key in getattr(module._modules.get("parametrizations"), "_modules", ())
        or f"{key}_v" in module._parameters
        or f"{key}_orig" in module._parameters
    )
