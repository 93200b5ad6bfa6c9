"""Finds gradients that would spoil the state, and keeps count of the steps that they cost."""

import math
import warnings
from collections import defaultdict

import torch
from torch import Tensor

from . import _core
from ._groups import Group
from ._tensors import NAMES
from ._work import Work

POLICIES = ("skip", "raise", "ignore")
NORM_DROPS_NAN = {"mps"}  # Devices whose maximum norm passes over NaN.
_MOST_NAMED = 3


class NonFiniteGradientError(FloatingPointError, RuntimeError):
    """A gradient is not finite, and the step was not taken."""


Peaks = list[tuple[Work, list[float]]]


def find_peaks(works: list[Work], policy: str) -> Peaks:
    """The largest magnitude in each gradient of each work, unless the policy is not to look."""
    if policy == "ignore":
        return []
    host = [work for work in works if work.on_host]
    others = [work for work in works if not work.on_host]
    peaks = _core.peaks([work.host_grads for work in host], torch.get_num_threads())
    return list(zip(host + others, peaks + _device_peaks(others), strict=True))


def find_culprits(peaks: Peaks) -> list[tuple[int, str]]:
    """Each gradient with an entry that is NaN, infinite, or large enough to overflow the state."""
    culprits: list[tuple[int, str]] = []
    for work, values in peaks:
        limit = work.options.gradient_limit(NAMES[work.state_dtype])
        if not sum(values) <= limit:  # Quicker than a look at each, and unlike max it keeps a NaN.
            spoiled = (at for at, peak in enumerate(values) if not peak <= limit)
            culprits += [(work.index, work.label(at)) for at in spoiled]
    return culprits


def _device_peaks(works: list[Work]) -> list[list[float]]:
    """Waits for each device once."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for work in works:
        if grads := [grad for grad in work.grads if grad.numel()]:
            by_device[work.params[0].device].append(torch.stack(_magnitudes(grads)))
    read = {device: iter(torch.cat(peaks).tolist()) for device, peaks in by_device.items()}
    return [
        [next(read[work.params[0].device]) if grad.numel() else 0.0 for grad in work.grads]
        for work in works
    ]


def _magnitudes(grads: list[Tensor]) -> list[Tensor]:
    if grads[0].device.type in NORM_DROPS_NAN:
        return [grad.abs().nan_to_num_(math.inf, math.inf).amax() for grad in grads]
    return list(torch._foreach_norm(grads, math.inf))


def skip_step(groups: list[Group], culprits: list[tuple[int, str]], policy: str) -> None:
    """Counts a skipped step, then warns or raises. A culprit is a group's index and a label."""
    for index in {index for index, _ in culprits}:
        groups[index]["nonfinite_steps"] += 1
    for counter in ("skipped_steps", "skips_in_a_row"):
        count = total(groups, counter) + 1
        for group in groups:
            group[counter] = count

    named = "; ".join(label for _, label in culprits[:_MOST_NAMED])
    more = f" and {len(culprits) - _MOST_NAMED} more" if len(culprits) > _MOST_NAMED else ""
    message = (
        f"MuonAdamW skipped a step and changed nothing: non-finite gradient (NaN, infinite or too "
        f"large) in {named}{more}"
    )
    advice = "check the data and the loss, or lower the rate"
    if policy == "raise":
        raise NonFiniteGradientError(f"{message}; {advice}")
    if count >= _core.MOST_SKIPS_IN_A_ROW:
        raise NonFiniteGradientError(f"{message}. That is {count} steps in a row; {advice}")
    # With the count in it, Python's filter for repeated warnings lets each one through.
    message += f" (skip {total(groups, 'skipped_steps')} of this run)"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def total(groups: list[Group], counter: str) -> int:
    """A count of the whole optimizer. Each group repeats it, because checkpoints keep groups."""
    return max((int(group[counter]) for group in groups), default=0)
