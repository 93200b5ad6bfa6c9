"""Gathers what a step will work on, and checks it. Nothing here changes the optimizer."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from operator import contains
from typing import NamedTuple

import torch
from torch import Tensor

from . import _core
from ._groups import (
    Group,
    check_parameter,
    follow_cycled_momentum,
    move_scale_name,
    parameter_label,
    read_options,
)
from ._state import Schema, State, completed, dtype_of, schema
from ._tensors import on_host, owns_memory, storage_fault, widened


class Movement(NamedTuple):
    """‖ΔW‖² and ‖W‖² of some weights. Tensors stay on their device until a report reads them."""

    change: Tensor | float
    weight: Tensor | float


@dataclass
class Work:
    """The active parameters of one group that have one class, device and type."""

    index: int
    group: Group
    options: _core.Options
    params: list[Tensor]
    grads: list[Tensor]
    states: list[State]
    """New and completed states are copies, which `commit_state` hands to the optimizer."""
    has_new_state: bool = False
    positions: list[int] = field(default_factory=list)
    """If `params` are parts of the group's parameters, where those are in the group."""

    def label(self, at: int) -> str:
        if self.positions:
            return parameter_label(self.index, self.group, self.positions[at])
        position = [id(p) for p in self.group["params"]].index(id(self.params[at]))
        return parameter_label(self.index, self.group, position)

    @cached_property
    def on_host(self) -> bool:
        return on_host(self.params[0])

    @cached_property
    def state_dtype(self) -> torch.dtype:
        return widened(self.params[0].dtype)

    @property
    def has_masters(self) -> bool:
        return self.params[0].dtype != self.state_dtype

    @cached_property
    def weights(self) -> list[Tensor]:
        """What the update is applied to."""
        return self.state(_core.MASTER) if self.has_masters else self.params

    @cached_property
    def lr(self) -> Tensor | float:
        """A number, unless the user keeps the rate on the device."""
        lr = self.group["lr"]
        if isinstance(lr, Tensor) and not (lr.is_cpu or self.on_host):
            return lr.detach().to(self.params[0].device, self.state_dtype).reshape(())
        return float(self.options.lr)

    @cached_property
    def host_grads(self) -> _core.Tensors:
        try:
            return self.views(self.grads, "gradient")
        except ValueError:  # Too rare to look for beforehand: sparse or lazily negated gradients.
            _refuse_sparse_gradients(self, range(len(self.grads)))
            return self.views([grad.resolve_neg() for grad in self.grads], "gradient")

    @cached_property
    def state_names(self) -> list[str]:
        return [entry.name for entry in _entries(self, 0)]

    @cached_property
    def irregular(self) -> list[int]:
        """Parameters that are not plainly dense and laid out like their gradient and state."""
        names = self.state_names
        if _core.ROW_MOMENT in names or not owns_memory(type(self.params[0])):
            return list(range(len(self.params)))
        counts = self.state("step") if "step" in names else None
        states = [self.state(name) for name in names if name != "step"]
        return _core.find_irregular(self.params, self.grads, states, counts)

    def state(self, name: str) -> list[Tensor]:
        return [state[name] for state in self.states]

    def views(self, tensors: list[Tensor], role: str) -> _core.Tensors:
        """Checks host tensors against their storage."""
        # A bound method would tie this object into a cycle, and keep the gradients alive.
        twin = Work(
            self.index, self.group, self.options, self.params, [], [], False, self.positions
        )
        return _core.Tensors(tensors, role, twin.label)

    def commit_state(self, state: dict[Tensor, State]) -> None:
        if self.has_new_state:
            for parameter, entries in zip(self.params, self.states, strict=True):
                state.setdefault(parameter, {}).update(entries)


def gather(groups: list[Group], state: Mapping[Tensor, State]) -> Iterator[Work]:
    for index, group in enumerate(groups):
        options = read_options(index, group)
        move_scale_name(group)
        if options.algorithm == "muon" and follow_cycled_momentum(group, options):
            options = read_options(index, group)
        for params, grads in _core.sort_active(group["params"]):
            work = Work(
                index, group, options, params, grads, list(map(state.get, params, repeat({})))
            )
            if params[0].is_cpu and isinstance(lr := group["lr"], Tensor) and not lr.is_cpu:
                work.options = read_options(index, group | {"lr": lr.item()})
            _complete_states(work)
            yield work


def _refuse_sparse_gradients(work: Work, suspects: Iterable[int]) -> None:
    for at in suspects:
        if work.grads[at].layout is not torch.strided:
            raise RuntimeError(
                f"{work.label(at)} has a sparse gradient, which MuonAdamW does not support; build "
                "its module with sparse=False, or give it to torch.optim.SparseAdam"
            ) from None


def _entries(work: Work, at: int) -> Schema:
    """The state of a parameter, which users may have changed meanwhile."""
    parameter = work.params[at]
    try:
        check_parameter(parameter, work.options)
    except ValueError as error:
        raise ValueError(f"{work.label(at)}: {error}") from None
    return schema(parameter, work.options)


def _complete_states(work: Work) -> None:
    names = work.state_names
    if all(all(map(contains, work.states, repeat(name))) for name in names):
        return
    for at, state in enumerate(work.states):
        if not all(name in state for name in names):
            work.states[at] = completed(state, work.params[at], _entries(work, at))
            work.has_new_state = True


def check_tensors(work: Work) -> None:
    """Checks gradients and state against their parameters, for back ends that do not."""
    if work.options.algorithm == "muon":  # Each shape must still fit the group's geometry.
        for at in {p.shape: at for at, p in enumerate(work.params)}.values():
            _entries(work, at)
    _refuse_sparse_gradients(work, work.irregular)
    for at in work.irregular:
        p, grad, state = work.params[at], work.grads[at], work.states[at]
        shape, device = p.shape, p.device
        if storage_fault(grad) or grad.shape != shape or grad.device != device:
            raise ValueError(
                f"{work.label(at)}: its gradient is {_describe(grad)}, but the parameter is "
                f"{_describe(p)}; compute the gradient anew"
            )
        for entry in _entries(work, at):
            name, sizes = entry.name, entry.shape
            found, dtype = state[name], dtype_of(p, entry)
            if not (
                isinstance(found, Tensor)
                and found.layout is torch.strided
                and (found.dtype, found.device, list(found.shape)) == (dtype, device, sizes)
                and (found.is_contiguous() or not _core.may_overlap_itself(sizes, found.stride()))
            ):
                raise ValueError(
                    f"{work.label(at)}: its {name} is {_describe(found)}, but must be a dense "
                    f"{dtype} of shape {tuple(sizes)} on {device}; after moving or casting a "
                    "model, call optimizer.load_state_dict(optimizer.state_dict()), and after "
                    "resizing a parameter, delete its entry of optimizer.state"
                )
    if work.on_host and work.irregular:  # PyTorch's kernels trust a tensor to fit its storage.
        work.views(work.params, "weight")
        _ = work.host_grads
        for name in work.state_names:
            work.views(work.state(name), name)


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{value.dtype} of shape {tuple(value.shape)} on {value.device}"
