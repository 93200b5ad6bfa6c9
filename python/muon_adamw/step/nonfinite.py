"""Finds non-finite gradients, and keeps count of the steps that they cost."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .. import _core, compat
from .._bucket import Bucket
from .._groups import Group, step_counter
from .._messages import first_few
from .._tensors import NAMES

POLICIES = ("skip", "raise", "ignore")
NORM_DROPS_NAN = {"mps"}  # Devices whose maximum norm passes over NaN.

Place = tuple[int, int]
"""The index of a group, and a position in it."""


class NonFiniteGradientError(FloatingPointError, RuntimeError):
    """A gradient is not finite, and the step was not taken."""


class Scan:
    """Each gradient's largest magnitude. Those on a device stay there until `read`."""

    def __init__(self, buckets: list[Bucket]) -> None:
        self._host = [bucket for bucket in buckets if bucket.on_host]
        self._host_amax = _core.amax([b.grad_views for b in self._host], torch.get_num_threads())
        self._others = [
            (bucket, torch.stack(_magnitudes(grads)))
            for bucket in buckets
            if not bucket.on_host and (grads := [grad for grad in bucket.grads if grad.numel()])
        ]

    def read(self) -> list[Place]:
        """The gradients with an element that is NaN, infinite, or large enough to overflow the
        state. It waits for each device once."""
        by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
        for bucket, amax in self._others:
            by_device[bucket.device].append(amax)
        read = {device: iter(torch.cat(each).tolist()) for device, each in by_device.items()}
        places = self._read_host()
        for b, _ in self._others:
            places += _places(b, [next(read[b.device]) if g.numel() else 0.0 for g in b.grads])
        return places

    def summary(self, device: torch.device) -> Tensor:
        """On `device`: 1 if `read` would find any, and the sum of all magnitudes as a checksum."""
        host = [bool(self._read_host()), sum(map(sum, self._host_amax))]
        rows: dict[torch.device, list[Tensor]] = defaultdict(list)
        for bucket, amax in self._others:
            amax = amax.to(bucket.state_dtype)
            is_bad = amax.amax().le(_limit(bucket)).logical_not()
            rows[bucket.device].append(torch.stack([is_bad, amax.sum()]))
        total = compat.numbers_on(device, host)
        for each in rows.values():
            total += torch.stack(each).to(device).sum(0, dtype=torch.float64)
        return total

    def verdicts(self) -> Iterator[tuple[Bucket, Tensor]]:
        """For each bucket on a device, whether `read` would find nothing in it."""
        for bucket, amax in self._others:
            yield bucket, amax.amax().to(bucket.state_dtype) <= _limit(bucket)

    def _read_host(self) -> list[Place]:
        pairs = zip(self._host, self._host_amax, strict=True)
        return [place for bucket, amax in pairs for place in _places(bucket, amax)]


def _limit(bucket: Bucket) -> float:
    return bucket.options.gradient_limit(NAMES[bucket.state_dtype])


def _places(bucket: Bucket, magnitudes: list[float]) -> list[Place]:
    if sum(magnitudes) <= (limit := _limit(bucket)):  # Quick, and unlike max it keeps a NaN.
        return []
    pairs = zip(bucket.originals, magnitudes, strict=True)
    found = {id(p) for p, magnitude in pairs if not magnitude <= limit}
    return [(bucket.index, at) for at, p in enumerate(bucket.group["params"]) if id(p) in found]


def _magnitudes(grads: list[Tensor]) -> list[Tensor]:
    if grads[0].device.type in NORM_DROPS_NAN:
        return [grad.abs().nan_to_num_(math.inf, math.inf).amax() for grad in grads]
    return list(compat.foreach_norm(grads, math.inf))


def skip_step(
    groups: list[Group], places: Sequence[Place], policy: str, label: Callable[[int, int], str]
) -> None:
    """Counts a skipped step, then warns or raises."""
    for index in {index for index, _ in places}:
        groups[index]["nonfinite_steps"] += 1
    counts = {key: step_counter(groups, key) + 1 for key in ("skipped_steps", "skips_in_a_row")}
    for group in groups:
        group.update(counts)

    named = first_few((label(*place) for place in places), len(places))
    outcome = "skipped a step and changed nothing"
    if compat.calling_zero_optimizer():
        outcome = "skipped this rank's part of a step, which ZeroRedundancyOptimizer's other ranks "
        outcome += "take if their own gradients are finite"
    warn_or_raise(groups, outcome, named, policy)


def warn_or_raise(groups: list[Group], outcome: str, named: str, policy: str) -> None:
    message = f"MuonAdamW {outcome}: non-finite gradient (NaN, infinite or too large) in {named}"
    advice = "check the data and the loss, or lower the learning rate"
    if policy == "raise":
        raise NonFiniteGradientError(f"{message}; {advice}")
    if (count := step_counter(groups, "skips_in_a_row")) >= _core.MOST_SKIPS_IN_A_ROW:
        raise NonFiniteGradientError(f"{message}. That is {count} steps in a row; {advice}")
    # With the count in it, Python's filter for repeated warnings lets each one through.
    message += f" (skip {step_counter(groups, 'skipped_steps')} of this run)"
    warnings.warn(message, RuntimeWarning, stacklevel=3)
