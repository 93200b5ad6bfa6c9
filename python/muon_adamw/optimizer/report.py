"""What an optimizer is doing, for people and for loggers."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from .. import _core
from .._bucket import UpdateNorms
from .._dtensors import local
from .._groups import Group, at_rest, is_auto, read_options, subgroups
from .._state import State, moment_dtype
from .._tensors import widened
from ..backends import Backends, adamw


@dataclass(frozen=True)
class GroupReport:
    """One entry of `param_groups`, or one side of an entry that has both."""

    name: str
    """Such as `"muon_decay"` or `"group_0.muon"`."""
    algorithm: str
    """`"muon"` or `"adamw"`."""
    lr: float
    """Its learning rate now."""
    weight_decay: float
    """Its weight decay now."""
    numel: int
    """The number of elements in its parameters."""
    state_dtype: torch.dtype | None
    """What the moments of most of its elements are stored in, or None if it has none."""
    state_bytes: int
    """The size of the state that it holds now, over all shards."""
    steps: int
    """Steps in which its group was updated. The two sides of a group share this count."""
    backend: str
    """What computes its updates, such as `"native"` or `"torch"`."""
    nonfinite: int
    """Skipped steps in which its group had a non-finite gradient, on either side."""
    update_ratio: float | None
    """‖ΔW‖/‖W‖ of the last step, or None if that was not measured."""


@dataclass(frozen=True, repr=False)
class Report:
    """A snapshot of an optimizer. It prints as a table."""

    groups: tuple[GroupReport, ...]
    """A record for each group, or for each side of one."""
    skipped_steps: int
    """Steps that were skipped because of a non-finite gradient."""
    instruction_set: str
    """What the native back end uses at the default precision."""

    @property
    def state_bytes(self) -> int:
        """The sum over all groups."""
        return sum(group.state_bytes for group in self.groups)

    def to_dict(self) -> dict[str, float]:
        """The numbers, under keys like "muon_decay/lr". A repeated name gets its group's index."""
        uses = Counter(group.name for group in self.groups)
        flat: dict[str, float] = {"skipped_steps": self.skipped_steps}
        for index, group in enumerate(self.groups):
            prefix = group.name if uses[group.name] == 1 else f"{group.name}.{index}"
            numbers = ((k, v) for k, v in vars(group).items() if isinstance(v, int | float))
            flat.update((f"{prefix}/{key}", value) for key, value in numbers)
        return flat

    def __repr__(self) -> str:
        rows = [[field.name for field in fields(GroupReport)]]
        rows += [[_cell(value) for value in vars(group).values()] for group in self.groups]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        footer = f"skipped steps: {self.skipped_steps}"
        if any("native" in group.backend for group in self.groups):
            footer += f"; instruction set: {self.instruction_set}"
        return "\n".join([*lines, footer])


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"
    text = "-" if value is None else str(value).removeprefix("torch.")
    return text if text.isprintable() else ascii(text)


def describe_group(
    index: int,
    group: Group,
    state: Mapping[Tensor, State],
    norms: dict[tuple[int, str], list[UpdateNorms]],
    backends: Backends,
) -> Iterator[GroupReport]:
    """One record, or for a group of `AutoMuonAdamW`, one for each side that it has."""
    parts, name = subgroups(index, group), str(group.get("name", f"group_{index}"))
    for algorithm in sorted({part["algorithm"] for part in parts}, reverse=True):
        alike = [part for part in parts if part["algorithm"] == algorithm]
        side = alike[0] | {"params": [p for part in alike for p in part["params"]]}
        side["name"] = f"{name}.{algorithm}" if is_auto(group) else name
        yield _describe_side(index, side, state, norms.get((index, algorithm)), backends)


def _describe_side(
    index: int,
    group: Group,
    state: Mapping[Tensor, State],
    norms: list[UpdateNorms] | None,
    backends: Backends,
) -> GroupReport:
    options, params = read_options(index, at_rest(group)), group["params"]
    elements: Counter[torch.dtype] = Counter()
    kinds = {}
    for p in params:
        elements[moments := moment_dtype(p, options)] += p.numel()
        is_compact = not moments == p.dtype == widened(p.dtype)
        shard = local(p)
        kinds[type(shard), shard.device, is_compact] = shard
    used = {_backend_name(backends, options, p, key[-1]) for key, p in kinds.items()}
    held = (value for p in params for value in state.get(p, {}).values())
    return GroupReport(
        name=group["name"],
        algorithm=options.algorithm,
        lr=float(group["lr"]),
        weight_decay=options.weight_decay,
        numel=sum(p.numel() for p in params),
        state_dtype=max(elements, key=elements.__getitem__, default=None),
        state_bytes=sum(value.nbytes for value in held if isinstance(value, Tensor)),
        steps=group["steps_taken"],
        backend="+".join(sorted(used)),
        nonfinite=group["nonfinite_steps"],
        update_ratio=None if norms is None else _ratio(norms),
    )


def _backend_name(
    backends: Backends, options: _core.Options, parameter: Tensor, is_compact: bool
) -> str:
    backend = backends.choose(options, parameter)
    if options.algorithm == "muon" or (is_compact and backend is backends.native):
        return backend.name
    return "fused" if adamw.is_fused(parameter) else "torch"


def _ratio(norms: list[UpdateNorms]) -> float:
    change = sum(float(each.change) for each in norms)
    weight = sum(float(each.weight) for each in norms)
    if weight == 0:
        return math.inf if change else 0.0
    return math.sqrt(change / weight)
