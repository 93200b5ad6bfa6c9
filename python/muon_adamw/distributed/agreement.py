"""Makes all ranks take a step, skip it or fail together, with one small reduction."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import compat
from .._groups import Group, step_counter
from ..step.nonfinite import Scan
from ..step.ranks import Ranks, Vote
from ..step.signals import DeferredSignals
from .context import DistributedContext, has_dtensors
from .description import differences
from .replicas import NotReplicasError

# Clipping may round differently on each replica. Gradients of different data differ by far more.
_GRADIENT_TOLERANCE = 1e-4
_LONG_WAIT_SECONDS = 0.5


class RankMismatchError(RuntimeError):
    """The ranks are not about to take the same step, and none was taken."""


class _Ballot(NamedTuple):
    """What the ranks reduce."""

    has_nonfinite: float = False
    checksum: float = 0.0
    failed: float = False
    measures: float = False
    is_idle: float = False
    digest: float = 0
    arrival: float = 0.0


class Agreement(Ranks):
    """Every rank must `agree` equally often. A failure inside `raising_together` counts as once."""

    def __init__(self, context: DistributedContext, groups: list[Group], on_nonfinite: str) -> None:
        self._context, self._groups = context, groups
        self._channels = context.channels(groups)
        self._has_failed = False
        """Whether all ranks know that no step will be taken."""
        self._on_nonfinite, self._digest = on_nonfinite, 0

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
        run = "under way or loaded" if has_stepped else "at its start"
        settings: dict[str, object] = {"on_nonfinite": self._on_nonfinite, "the run": run}
        if self._context.is_assumed:
            settings["the steps taken"] = step_counter(self._groups, "steps_taken")
        are_replicas = self._context.process_group is not None
        self._digest = self._context.description.update(self._groups, settings, are_replicas)

    def agree(self, vote: Vote, scan: Scan, signals: DeferredSignals) -> Vote:
        ballot = _Ballot(
            measures=vote.measures, is_idle=vote.is_idle, digest=self._digest, arrival=time.time()
        )
        most, least = self._count(ballot, scan)
        if self._context.is_assumed and not most.has_nonfinite and most.checksum != least.checksum:
            raise NotReplicasError("the ranks have different gradients")
        if self._context.is_assumed and most.digest != least.digest:
            raise NotReplicasError("the ranks have different parameters, options or step counts")
        if most.digest != least.digest:
            facts = self._context.description.facts(self._groups)
            raise self._mismatch(differences(self._collect([(dist.get_rank(), facts)])))
        if most.has_nonfinite:
            return vote._replace(nonfinite=sorted(set(map(tuple, self._collect(scan.read())))))
        differ = most.checksum - least.checksum > _GRADIENT_TOLERANCE * most.checksum
        if differ and not has_dtensors(self._groups):  # Only replicas have the same gradients.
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

    def _mismatch(self, message: str) -> RankMismatchError:
        self._has_failed = True
        return RankMismatchError(message)

    def _count(self, ballot: _Ballot, scan: Scan | None = None) -> tuple[_Ballot, _Ballot]:
        most, least = self._reduce(ballot, scan)
        if most.failed:
            rank, text = self._collect([])[0]
            raise self._mismatch(f"no rank took the step, because rank {rank} failed: {text}")
        return most, least

    def _reduce(self, ballot: _Ballot, scan: Scan | None = None) -> tuple[_Ballot, _Ballot]:
        """Each value's maximum and minimum over the ranks. The host waits once, for the result."""
        first = self._channels[0][1] if self._channels else torch.device("cpu")
        values = compat.numbers_on(first, ballot)
        if scan:
            values[:2] = scan.summary(first)
        both = torch.stack([values, -values])
        for group, device in self._channels:
            both = both.to(device)
            dist.all_reduce(both, dist.ReduceOp.MAX, group)
        most, negated = both.tolist()
        return _Ballot(*most), _Ballot(*(-value for value in negated))

    def _collect(self, items: Sequence[Any]) -> list[Any]:
        """Every rank's items, as JSON returns them. Only a step that is not taken needs this."""
        for group, device in self._channels:
            # `all_gather_object` would use the current device, which need not be this rank's.
            text = json.dumps(items).encode()
            size = torch.tensor(len(text), device=device)
            dist.all_reduce(size, dist.ReduceOp.MAX, group)
            own = torch.frombuffer(bytearray(text.ljust(int(size))), dtype=torch.uint8).to(device)
            texts = [torch.empty_like(own) for _ in range(group.size())]
            dist.all_gather(texts, own, group)
            items = [item for each in texts for item in json.loads(each.cpu().numpy().tobytes())]
        return list(items)
