"""Makes all ranks take a step, skip it or fail together, with one small reduction."""

from __future__ import annotations

import hashlib
import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from .. import _core
from .._dtensors import is_dtensor
from .._groups import ROUTES_KEY, Group, group_label, parameter_label, read_options, step_counter
from .._messages import first_few
from ..step.nonfinite import Place
from ..step.ranks import Ranks, Vote
from ..step.signals import DeferredSignals
from .context import DistributedContext, has_dtensors
from .shardings import usable_device

Item = TypeVar("Item")

_OPTIONS = [name for name, _ in _core.Options.defaults()]
# Clipping may round differently on each replica. Gradients of different data differ by far more.
_GRADIENT_TOLERANCE = 1e-4
_LONG_WAIT_SECONDS = 0.5


class RankMismatchError(RuntimeError):
    """The ranks are not about to take the same step, and none was taken."""


class _Ballot(NamedTuple):
    """What the ranks reduce."""

    failed: float = False
    has_nonfinite: float = False
    measures: float = False
    is_idle: float = False
    digest: float = 0
    checksum: float = 0.0
    arrival: float = 0.0


class Agreement(Ranks):
    """Every rank must `agree` equally often. A failure inside `raising_together` counts as once."""

    def __init__(self, context: DistributedContext, groups: list[Group], on_nonfinite: str) -> None:
        self._context, self._groups = context, groups
        self._channels = context.channels(groups)
        self._has_failed = False
        """Whether all ranks know that no step will be taken."""
        self._facts: dict[Place | str, object] = {"on_nonfinite": on_nonfinite}
        self._facts["the number of groups"] = len(groups)

    @contextmanager
    def raising_together(self, signals: DeferredSignals) -> Iterator[None]:
        """Tells the other ranks about an exception, so that they do not wait for this one."""
        try:
            yield
        except BaseException as error:
            if not self._has_failed:
                signals.defer()
                self._has_failed = True
                self._reduce(_Ballot(failed=True))
                self._collect([(dist.get_rank(), f"{type(error).__name__}: {error}")])
            raise

    def describe_step(self) -> None:
        """Notes all that has to be equal on the ranks."""
        has_stepped = step_counter(self._groups, "steps_taken") > 0
        self._facts["the run"] = "under way or loaded" if has_stepped else "at its start"
        for index, group in enumerate(self._groups):
            members = enumerate(group["params"])
            if shared := [(at, p) for at, p in members if self._context.is_shared(p)]:
                options, label = read_options(index, group), group_label(index, group)
                self._facts |= {f"{label}, {n}": str(getattr(options, n)) for n in _OPTIONS}
                self._facts[f"{label}, the routing"] = json.dumps(group.get(ROUTES_KEY))
                self._facts |= {(index, at): _describe(p) for at, p in shared}

    def agree(self, vote: Vote, signals: DeferredSignals) -> Vote:
        digest = int.from_bytes(hashlib.sha256(repr(self._facts).encode()).digest()[:6], "big")
        # Only replicas have the same gradients.
        is_comparable = math.isfinite(vote.checksum) and not has_dtensors(self._groups)
        flags = bool(vote.nonfinite), vote.measures, vote.is_idle
        most, least = self._count(
            _Ballot(False, *flags, digest, vote.checksum if is_comparable else 0.0, time.time())
        )
        if most.digest != least.digest:
            facts = {self._label(key): fact for key, fact in self._facts.items()}
            raise self._mismatch(_differences(self._collect([(dist.get_rank(), facts)])))
        if most.has_nonfinite:
            return vote._replace(nonfinite=sorted(set(self._collect(vote.nonfinite))))
        if most.checksum - least.checksum > _GRADIENT_TOLERANCE * most.checksum:
            raise self._mismatch(
                "the ranks of process_group have different gradients, and no step was taken; "
                "average the gradients first, as DistributedDataParallel does outside no_sync(), "
                "or pass process_group=None if the ranks are meant to differ"
            )
        # A signal that came during a long wait for other ranks can still stop all of them. Every
        # rank sees the same times, so clocks that differ cost only a second reduction.
        if most.arrival - least.arrival > _LONG_WAIT_SECONDS:
            with self.raising_together(signals):
                signals.resume()
                signals.defer()
            self._count(_Ballot())
        measures = bool(most.measures and not most.is_idle)  # An idle rank would not join the sum.
        return vote._replace(measures=measures, needs_measuring_again=measures > least.measures)

    def _label(self, key: Place | str) -> str:
        return (
            key if isinstance(key, str) else parameter_label(key[0], self._groups[key[0]], key[1])
        )

    def _mismatch(self, message: str) -> RankMismatchError:
        self._has_failed = True
        return RankMismatchError(message)

    def _count(self, ballot: _Ballot) -> tuple[_Ballot, _Ballot]:
        most, least = self._reduce(ballot)
        if most.failed:
            rank, text = self._collect(list[tuple[int, str]]())[0]
            raise self._mismatch(f"no rank took the step, because rank {rank} failed: {text}")
        return most, least

    def _reduce(self, ballot: _Ballot) -> tuple[_Ballot, _Ballot]:
        """Each value's maximum and minimum over the ranks."""
        values = [ballot, [-value for value in ballot]]
        both = torch.tensor(values, dtype=torch.float64, device="cpu")
        for group in self._channels:
            both = both.to(usable_device(group, torch.device("cpu")))
            dist.all_reduce(both, dist.ReduceOp.MAX, group)
        most, negated = both.tolist()
        return _Ballot(*most), _Ballot(*(-value for value in negated))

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


def _differences(ranks: list[tuple[int, dict[str, object]]]) -> str:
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
        + first_few(lines, len(lines), "\n- ")
        + "\nBuild, load and schedule the optimizer alike on all ranks, and give a parameter a "
        "gradient on all or on none (zeros will do)"
    )
