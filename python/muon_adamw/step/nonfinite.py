"""Finds non-finite gradients, and keeps count of the steps that they cost."""

import math
import warnings
from collections import defaultdict

import torch
from torch import Tensor

from .. import _core, compat
from .._bucket import Bucket
from .._groups import Group, parameter_label, step_counter
from .._messages import first_few
from .._tensors import NAMES

POLICIES = ("skip", "raise", "ignore")
NORM_DROPS_NAN = {"mps"}  # Devices whose maximum norm passes over NaN.

Place = tuple[int, int]
"""The index of a group, and a position in it."""


class NonFiniteGradientError(FloatingPointError, RuntimeError):
    """A gradient is not finite, and the step was not taken."""


def scan(buckets: list[Bucket]) -> tuple[list[Place], float]:
    """The gradients with an element that is NaN, infinite, or large enough to overflow the state.

    The sum of all gradients' largest magnitudes comes with them, as a checksum.
    """
    host = [bucket for bucket in buckets if bucket.on_host]
    others = [bucket for bucket in buckets if not bucket.on_host]
    amax = _core.amax([b.grad_views for b in host], torch.get_num_threads())
    amax += _device_amax(others) if others else []
    places, checksum = [], 0.0
    for bucket, magnitudes in zip(host + others, amax, strict=True):
        limit = bucket.options.gradient_limit(NAMES[bucket.state_dtype])
        checksum += (total := sum(magnitudes))
        if not total <= limit:  # Quicker than a look at each, and unlike max it keeps a NaN.
            pairs = zip(bucket.originals, magnitudes, strict=True)
            found = {id(p) for p, magnitude in pairs if not magnitude <= limit}
            members = enumerate(bucket.group["params"])
            places += [(bucket.index, position) for position, p in members if id(p) in found]
    return places, checksum


def _device_amax(buckets: list[Bucket]) -> list[list[float]]:
    """Waits for each device once."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for bucket in buckets:
        if grads := [grad for grad in bucket.grads if grad.numel()]:
            by_device[bucket.device].append(torch.stack(_magnitudes(grads)))
    read = {device: iter(torch.cat(each).tolist()) for device, each in by_device.items()}
    return [[next(read[b.device]) if grad.numel() else 0.0 for grad in b.grads] for b in buckets]


def _magnitudes(grads: list[Tensor]) -> list[Tensor]:
    if grads[0].device.type in NORM_DROPS_NAN:
        return [grad.abs().nan_to_num_(math.inf, math.inf).amax() for grad in grads]
    return list(compat.foreach_norm(grads, math.inf))


def skip_step(groups: list[Group], places: list[Place], policy: str) -> None:
    """Counts a skipped step, then warns or raises."""
    for index in {index for index, _ in places}:
        groups[index]["nonfinite_steps"] += 1
    counts = {key: step_counter(groups, key) + 1 for key in ("skipped_steps", "skips_in_a_row")}
    for group in groups:
        group.update(counts)

    named = first_few((parameter_label(i, groups[i], at) for i, at in places), len(places))
    outcome = "skipped a step and changed nothing"
    if compat.calling_zero_optimizer():
        outcome = "skipped this rank's part of a step, which ZeroRedundancyOptimizer's other ranks "
        outcome += "take if their own gradients are finite"
    message = f"MuonAdamW {outcome}: non-finite gradient (NaN, infinite or too large) in {named}"
    advice = "check the data and the loss, or lower the learning rate"
    if policy == "raise":
        raise NonFiniteGradientError(f"{message}; {advice}")
    if (count := counts["skips_in_a_row"]) >= _core.MOST_SKIPS_IN_A_ROW:
        raise NonFiniteGradientError(f"{message}. That is {count} steps in a row; {advice}")
    # With the count in it, Python's filter for repeated warnings lets each one through.
    message += f" (skip {counts['skipped_steps']} of this run)"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
