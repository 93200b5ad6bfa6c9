"""Makes all ranks take a step, skip it or fail together, with one small reduction."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from .. import _core
from .._groups import Group, group_label, parameter_label, read_options
from .cluster import Cluster
from .dtensors import is_dtensor
from .layouts import usable_device

Item = TypeVar("Item")

_OPTIONS = [name for name, _ in _core.Options.defaults()]
_MOST_NAMED = 3
# Clipping may round differently on each replica. Gradients of different data differ by far more.
_GRADIENT_TOLERANCE = 1e-4


class RankMismatchError(RuntimeError):
    """The ranks are not about to take the same step, and none was taken."""


class Verdict(NamedTuple):
    """What holds on at least one rank."""

    culprits: list[tuple[int, str]]
    measures: bool
    is_idle: bool


class Agreement:
    """Every rank must `settle` equally often. A failure inside `together` counts as once."""

    def __init__(self, cluster: Cluster, groups: list[Group]) -> None:
        self._cluster, self._groups = cluster, groups
        self._channels = cluster.channels(groups)
        self._facts: dict[str, str] = {}

    @contextmanager
    def together(self) -> Iterator[None]:
        """Tells the other ranks about an exception, so that they do not wait for this one."""
        try:
            yield
        except Exception as error:
            self._largest(failed=True)
            self._collect([(dist.get_rank(), f"{type(error).__name__}: {error}")])
            raise

    def describe(self, on_nonfinite: str) -> None:
        """Notes all that has to be equal on the ranks."""
        facts = {"on_nonfinite": on_nonfinite, "the number of groups": str(len(self._groups))}
        for index, group in enumerate(self._groups):
            shared = [
                pair for pair in enumerate(group["params"]) if self._cluster.is_shared(pair[1])
            ]
            if shared:
                options, label = read_options(index, group), group_label(index, group)
                facts |= {f"{label}, {name}": str(getattr(options, name)) for name in _OPTIONS}
            facts |= {parameter_label(index, group, at): _describe(p) for at, p in shared}
        self._facts = facts

    def settle(
        self,
        culprits: Sequence[tuple[int, str]] = (),
        measures: bool = False,
        is_idle: bool = False,
        checksum: float = 0.0,
    ) -> Verdict:
        """`checksum` stands for gradients that should be the same everywhere."""
        digest = int.from_bytes(hashlib.sha256(repr(self._facts).encode()).digest()[:6], "big")
        checksum = checksum if math.isfinite(checksum) else 0.0
        failed, spoiled, *flags, most, least, high, low = self._largest(
            False, bool(culprits), measures, is_idle, digest, checksum
        )
        if failed:
            rank, text = self._collect(list[tuple[int, str]]())[0]
            raise RankMismatchError(f"no rank took the step, because rank {rank} failed: {text}")
        if most != -least:
            raise RankMismatchError(_differences(self._collect([(dist.get_rank(), self._facts)])))
        if spoiled:
            culprits = sorted(set(self._collect(list(culprits))))
        elif high + low > _GRADIENT_TOLERANCE * high:
            raise RankMismatchError(
                "the ranks of process_group have different gradients, and no step was taken; "
                "average the gradients first, as DistributedDataParallel does outside no_sync(), "
                "or pass process_group=None if the ranks are meant to differ"
            )
        return Verdict(list(culprits), *map(bool, flags))

    def _largest(
        self,
        failed: bool,
        spoiled: bool = False,
        measures: bool = False,
        is_idle: bool = False,
        digest: int = 0,
        checksum: float = 0.0,
    ) -> list[float]:
        """Each value's maximum over the ranks. Negated copies give minima."""
        values = [failed, spoiled, measures, is_idle, digest, -digest, checksum, -checksum]
        vector = torch.tensor(values, dtype=torch.float64, device="cpu")
        for group in self._channels:
            vector = vector.to(usable_device(group, torch.device("cpu")))
            dist.all_reduce(vector, dist.ReduceOp.MAX, group)
        return vector.tolist()

    def _collect(self, items: list[Item]) -> list[Item]:
        """Every rank's items. Only a step that is not taken needs this."""
        for group in self._channels:
            lists: list[Any] = [None] * group.size()
            dist.all_gather_object(lists, items, group)
            items = [item for each in lists for item in each]
        return items


def _describe(parameter: torch.Tensor) -> str:
    text = f"{parameter.dtype} of shape {tuple(parameter.shape)} on {parameter.device.type}"
    if is_dtensor(parameter):
        text += f" as {parameter.placements} over {parameter.device_mesh.shape}"
    if (grad := parameter.grad) is None:
        return f"{text}, without a gradient"
    return f"{text}, with a gradient" + (f" as {grad.placements}" if is_dtensor(grad) else "")


def _differences(ranks: list[tuple[int, dict[str, str]]]) -> str:
    first, ours = ranks[0]
    second, theirs = next(((r, f) for r, f in ranks if [*f.items()] != [*ours.items()]), ranks[0])
    lines = [
        f"{key}: {ours.get(key, 'absent')} on rank {first}, but {theirs.get(key, 'absent')} on "
        f"rank {second}"
        for key in ours | theirs
        if ours.get(key) != theirs.get(key)
    ] or [f"ranks {first} and {second} list their parameters in different orders"]
    return (
        "the ranks differ, and no step was taken:\n- "
        + "\n- ".join(lines[:_MOST_NAMED])
        + "\nBuild and schedule the optimizer alike on all ranks, and give a parameter a gradient "
        "on all or on none (zeros will do)"
    )
