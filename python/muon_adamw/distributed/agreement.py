"""Makes all ranks take a step, skip it or fail together, with one small reduction."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import _core
from .._dtensors import is_dtensor
from .._groups import ROUTES_KEY, Group, group_label, parameter_label, read_options, step_counter
from .._messages import first_few
from ..step.nonfinite import Place, Scan
from ..step.ranks import Ranks, Vote
from ..step.signals import DeferredSignals
from .context import DistributedContext, has_dtensors
from .shardings import usable_device

_HOST = torch.device("cpu")
_OPTIONS = [name for name, _ in _core.Options.defaults()]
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

    def agree(self, vote: Vote, scan: Scan, signals: DeferredSignals) -> Vote:
        digest = int.from_bytes(hashlib.sha256(repr(self._facts).encode()).digest()[:6], "big")
        ballot = _Ballot(
            measures=vote.measures, is_idle=vote.is_idle, digest=digest, arrival=time.time()
        )
        most, least = self._count(ballot, scan)
        if most.digest != least.digest:
            facts = {self._label(key): fact for key, fact in self._facts.items()}
            raise self._mismatch(_differences(self._collect([(dist.get_rank(), facts)])))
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

    def _label(self, key: Place | str) -> str:
        return (
            key if isinstance(key, str) else parameter_label(key[0], self._groups[key[0]], key[1])
        )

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
        devices = [self._device(group) for group in self._channels] or [_HOST]
        values = torch.tensor(ballot, dtype=torch.float64, device=_HOST)
        values = values.to(devices[0], non_blocking=True)
        if scan:
            values[:2] = scan.summary(devices[0])
        both = torch.stack([values, -values])
        for group, device in zip(self._channels, devices, strict=False):
            both = both.to(device)
            dist.all_reduce(both, dist.ReduceOp.MAX, group)
        most, negated = both.tolist()
        return _Ballot(*most), _Ballot(*(-value for value in negated))

    def _collect(self, items: Sequence[Any]) -> list[Any]:
        """Every rank's items, as JSON returns them. Only a step that is not taken needs this."""
        for group in self._channels:
            # `all_gather_object` would use the current device, which need not be this rank's.
            device, text = self._device(group), json.dumps(items).encode()
            dist.all_reduce(
                size := torch.tensor(len(text), device=device), dist.ReduceOp.MAX, group
            )
            own = torch.frombuffer(bytearray(text.ljust(int(size))), dtype=torch.uint8).to(device)
            dist.all_gather(
                texts := [torch.empty_like(own) for _ in range(group.size())], own, group
            )
            items = [item for each in texts for item in json.loads(each.cpu().numpy().tobytes())]
        return list(items)

    def _device(self, group: dist.ProcessGroup) -> torch.device:
        params = (p for each in self._groups for p in each["params"])
        return usable_device(group, chain([_HOST], (p.device for p in params)))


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
