"""A step is whole or absent: all that can fail comes before the first write."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._bucket import Bucket, UpdateNorms
from .._dtensors import local
from .._groups import Group, subgroups
from .._state import State
from .._tensors import squared_norm, storage_fault, widened
from ..backends import Backends, compact
from ..backends.protocol import Operation
from . import capture, nonfinite
from .ranks import Ranks, Vote
from .resolve import as_real, resolve
from .signals import DeferredSignals
from .validate import SharedMemoryCheck, check_tensors

_SPARE_HOST_BYTES = 4 << 20  # For Python's own objects, and the buffers of PyTorch's libraries.


class IncompleteStepError(RuntimeError):
    """A step failed after it began to write, as when another rank is lost."""

    def __str__(self) -> str:
        return (
            "a step failed after it had begun to write, so the weights and the optimizer's state "
            "hold only a part of it; reload a checkpoint of both"
        )


class Pipeline:
    """What an optimizer keeps from one step to the next. A copy gets none of its memory."""

    def __init__(self) -> None:
        self.backends = Backends()
        self.norms: dict[tuple[int, str], list[UpdateNorms]] = {}
        """By group index and algorithm, if the last step was measured."""
        self.is_incomplete = False
        self.device_counters = capture.DeviceCounters()
        self._check_shared_memory = SharedMemoryCheck()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (), {"is_incomplete": self.is_incomplete}

    def step(
        self,
        groups: list[Group],
        state: dict[Tensor, State],
        ranks: Ranks,
        before_step: Callable[[list[Group]], None],
        label: Callable[[int, int], str],
        on_nonfinite: str,
        measure: bool,
    ) -> bool:
        """Returns whether anything was written. `before_step` may raise, on any rank."""
        if self._lock.locked():
            raise RuntimeError("this optimizer is already in a step; step it from one thread")
        with DeferredSignals() as signals, self._lock, torch.no_grad():
            while True:
                with ranks.raising_together(signals):
                    if self.is_incomplete:
                        raise IncompleteStepError
                    before_step(groups)
                    buckets = list(resolve(groups, state))
                    parts = self._validate(ranks.localize(buckets, signals))
                    if on_device := capture.decides_on_device(parts, type(ranks) is Ranks):
                        self.device_counters.prepare(groups, parts)
                    else:
                        self.device_counters.release()
                    operations, reserved = self._reserve(parts, ranks, measure)
                    measured = _norms_without_gradient(groups) if measure else []
                    scan = nonfinite.Scan([] if on_nonfinite == "ignore" else parts)
                    signals.defer()
                vote = Vote(measure, not buckets)
                if not on_device:
                    vote = ranks.agree(vote, scan, signals)
                if not vote.needs_measuring_again:
                    break
                measure = True
            self.norms = {}
            if vote.nonfinite:
                nonfinite.skip_step(groups, vote.nonfinite, on_nonfinite, label)
            if vote.nonfinite or not buckets:
                return False
            try:
                reserved.clear()
                if on_device:
                    self.device_counters.decide(parts, scan)
                for operation in operations:
                    measured += operation.run() or ()
                _commit(state, buckets)
                if not on_device:
                    _count_step(groups, buckets)
                if vote.measures:
                    self.norms = {bucket.side: [] for bucket in buckets}
                    for each in ranks.sum_norms(measured):
                        self.norms.get(each.side, []).append(each)
            except Exception as error:
                self.is_incomplete = True
                raise IncompleteStepError from error
        return True

    def _validate(self, buckets: list[Bucket]) -> list[Bucket]:
        checked, unchecked = [], []
        for backend, own in self.backends.sort(buckets).items():
            for bucket in own:
                if backend.checks_tensors(bucket):
                    unchecked.append(bucket)
                    continue
                check_tensors(bucket)
                if bucket.state_dtype.is_complex:
                    check_tensors(bucket := as_real(bucket))
                checked.append(bucket)
        if checked:
            self._check_shared_memory(checked, unchecked)
        return unchecked + checked

    def _reserve(
        self, buckets: list[Bucket], ranks: Ranks, measure: bool
    ) -> tuple[list[Operation], list[Tensor]]:
        """The operations in order, and memory to free just before they allocate their scratch."""
        operations = ranks.prepare(buckets, self.backends, measure)
        operations += [compact.count_step(bucket) for bucket in buckets if bucket.is_compact]
        sizes = {(host := torch.device("cpu")): 0}
        for _, size, device in operations:
            sizes[device] = max(size, sizes.get(device, 0))
        sizes[host] += _SPARE_HOST_BYTES
        return operations, [torch.empty(n, dtype=torch.uint8, device=d) for d, n in sizes.items()]


def _norms_without_gradient(groups: list[Group]) -> list[UpdateNorms]:
    """Parameters without a gradient count towards the norm of their group."""
    return [
        UpdateNorms(
            (index, part["algorithm"]), p, 0.0, squared_norm([local(p).to(widened(p.dtype))])
        )
        for index, group in enumerate(groups)
        for part in subgroups(index, group)
        for p in part["params"]
        if p.grad is None and local(p).numel() and not storage_fault(p)
    ]


def _commit(state: dict[Tensor, State], buckets: list[Bucket]) -> None:
    for bucket in buckets:
        # Neither native code nor the fused kernel tells autograd.
        torch.autograd.graph.increment_version(bucket.params)
        if not bucket.on_host:
            torch.autograd.graph.increment_version(list(map(local, bucket.params)))
        if bucket.has_new_state:
            for parameter, new in zip(bucket.params, bucket.states, strict=True):
                if (entries := state.setdefault(parameter, new)) is not new:
                    entries.clear()
                    entries.update(new)


def _count_step(groups: list[Group], buckets: list[Bucket]) -> None:
    active = {bucket.index for bucket in buckets}
    for index, group in enumerate(groups):
        group["steps_taken"] += index in active
        group["skips_in_a_row"] = 0
