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


@dataclass(frozen=True, slots=True)
class RegisteredRule:
    module_type: ModuleType
    rule: Rule
    is_built_in: bool = False
    """Libraries change their modules between versions. So one of our own rules is dropped if it
    reads a missing attribute, as is its entry for a missing part, and the weight stays whole."""

    def names(self, cls: type) -> bool:
        if not isinstance(self.module_type, str):
            return cls is self.module_type
        return fnmatchcase(f"{cls.__module__.partition('.')[0]}.{cls.__name__}", self.module_type)

    def entries(self, module: nn.Module) -> Entries:
        try:
            return self.rule(module) if callable(self.rule) else self.rule
        except AttributeError:
            if self.is_built_in:
                return {}
            raise


_built_in: list[RegisteredRule] = []
_registered: OrderedDict[int, RegisteredRule] = OrderedDict()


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
    handle = RemovableHandle(_registered)
    _registered[handle.id] = RegisteredRule(module_type, rule)
    return handle


def register_library(package: str, rules: Mapping[str, Rule]) -> None:
    """Register our own rules, each under space-separated class-name globs."""
    for patterns, rule in rules.items():
        for pattern in patterns.split():
            _built_in.append(RegisteredRule(f"{package}.{pattern}", rule, is_built_in=True))


def rules_for(cls: type) -> list[RegisteredRule]:
    """The rules that apply to a class, weakest first."""
    rules = [*_built_in, *_registered.values()]
    return [rule for base in reversed(cls.__mro__) for rule in rules if rule.names(base)]
