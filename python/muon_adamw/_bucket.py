"""The unit of a step: active parameters of one group with one class, device and type."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _core
from ._groups import Group, check_parameter, parameter_label
from ._state import Schema, State
from ._tensors import on_host, owns_memory, widened


class UpdateNorms(NamedTuple):
    """‖ΔW‖² and ‖W‖² of some weights. Tensors stay on their device until a report reads them."""

    side: tuple[int, str]
    """The index of a group, and an algorithm."""
    member: Tensor | None
    """One of the parameters, which shows how they are sharded."""
    change: Tensor | float
    weight: Tensor | float


@dataclass(eq=False)
class Bucket:
    index: int
    group: Group
    options: _core.Options
    members: list[Tensor]
    """All of the group's parameters with these options, active or not."""
    originals: list[Tensor]
    """The active ones. `params` are the same tensors, or the parts of them to work on."""
    params: list[Tensor]
    grads: list[Tensor]
    states: list[State]
    """State that gains or loses an entry is a copy, until the step has been taken."""
    entries: Schema = field(default_factory=list)
    """The first parameter's schema. The others' differ only in their shapes."""
    has_new_state: bool = False
    offsets: list[int] | None = None
    """Of shards and blocks: where each one's first element is in its whole parameter."""
    skip: Tensor | None = None
    """Under `capturable`, a float32 scalar on the device: 1 if this step must change nothing."""

    def __post_init__(self) -> None:
        first = self.params[0]
        self.algorithm: str = self.options.algorithm
        self.side = self.index, self.algorithm
        self.device, self.on_host = first.device, on_host(first)
        self.state_dtype = widened(first.dtype)
        self.is_half = first.dtype != self.state_dtype
        self._columns: dict[str, list[Tensor]] = {}

    @property
    def label(self) -> Callable[[int], str]:
        # A bound method would tie this object into a cycle, and keep the gradients alive.
        return partial(_label, self.index, self.group, self.originals)

    @cached_property
    def is_compact(self) -> bool:
        """Whether its weights or its moments are stored in fewer bits than a step works in."""
        return self.is_half or _core.ROUNDING_COUNTER in self.state_names

    def take(self, chosen: list[int]) -> "Bucket":
        """Some of the members."""
        names = ("originals", "params", "grads", "states", "offsets")
        columns = {name: column for name in names if (column := getattr(self, name))}
        taken: dict[str, Any] = {n: [each[at] for at in chosen] for n, each in columns.items()}
        return replace(self, **taken)

    def select(self, chosen: list[int], view: Callable[[Tensor], Tensor]) -> "Bucket":
        """Some of the members, with this view of each of their tensors."""
        return replace(
            self,
            originals=[self.originals[at] for at in chosen],
            params=[view(self.params[at]).detach() for at in chosen],
            grads=[view(self.grads[at]) for at in chosen],
            states=[{n: view(self.states[at][n]) for n in self.state_names} for at in chosen],
        )

    @cached_property
    def lr(self) -> Tensor | float:
        """A number, unless the user keeps the learning rate on the device."""
        lr = self.group["lr"]
        if isinstance(lr, Tensor) and not (lr.is_cpu or self.on_host):
            return lr.detach().to(self.device, self.state_dtype).reshape(())
        return float(self.options.lr)

    def state(self, name: str) -> list[Tensor]:
        if name not in self._columns:
            self._columns[name] = list(map(itemgetter(name), self.states))
        return self._columns[name]

    def schema(self, at: int) -> Schema:
        """The state of a parameter, which users and libraries may have changed meanwhile."""
        try:
            return check_parameter(self.params[at], self.options, was_accepted=True)
        except ValueError as error:
            raise ValueError(f"{self.label(at)}: {error}") from None

    @cached_property
    def state_names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    def norms(self, change: Tensor | float, weight: Tensor | float) -> UpdateNorms:
        return UpdateNorms(self.side, self.originals[0], change, weight)

    @cached_property
    def irregular(self) -> list[int]:
        """Parameters that are not plainly dense and laid out like their gradient and state."""
        alike = [self.state(e.name) for e in self.entries if e.sharding == "like_parameter"]
        counts = self.state("step") if "step" in self.state_names else None
        has_others = len(alike) + (counts is not None) < len(self.entries)
        if has_others or not owns_memory(type(self.params[0])):
            return list(range(len(self.params)))
        return _core.find_irregular(self.params, self.grads, alike, counts)

    def views(self, tensors: list[Tensor], role: str) -> _core.Tensors:
        """Checks host tensors against their storage."""
        return _core.Tensors(tensors, role, self.label)

    @cached_property
    def grad_views(self) -> _core.Tensors:
        try:
            return self.views(self.grads, "gradient")
        except ValueError:  # Too rare to look for beforehand: sparse or lazily negated gradients.
            for at in range(len(self.grads)):
                self.refuse_sparse_gradient(at)
            return self.views([grad.resolve_neg() for grad in self.grads], "gradient")

    def refuse_sparse_gradient(self, at: int) -> None:
        if self.grads[at].layout is not torch.strided:
            raise RuntimeError(
                f"{self.label(at)} has a sparse gradient, which MuonAdamW does not support; build "
                "its module with sparse=False, or leave it out with overrides={its_name: "
                "'exclude'} and give it to torch.optim.SparseAdam"
            ) from None


def _label(index: int, group: Group, originals: list[Tensor], at: int) -> str:
    return parameter_label(index, group, list(map(id, group["params"])).index(id(originals[at])))
