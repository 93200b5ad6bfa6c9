"""`capturable=True`: a step that decides and counts on the device, for CUDA graphs to replay."""

from operator import is_

import torch
from torch import Tensor

from .._bucket import Bucket
from .._groups import Group, group_label, step_counter
from .._messages import first_few
from .._tensors import owns_memory, widened
from . import nonfinite

DEVICES = {"cuda", "xpu"}  # Their fused kernels can skip by a flag.

_WARM_UP = "take a few ordinary steps first, with gradients for the same parameters"


def decides_on_device(buckets: list[Bucket], is_alone: bool) -> bool:
    """Whether this step goes without a wait. One that cannot is refused only during a capture."""
    obstacle = _obstacle(buckets, is_alone)
    if _is_capturing(buckets) and (obstacle := obstacle or _obstacle_to_replay(buckets)):
        raise RuntimeError(f"a CUDA graph cannot capture this step: {obstacle}")
    return bool(buckets) and not obstacle


def _is_capturing(buckets: list[Bucket]) -> bool:
    is_on_cuda = any(bucket.device.type == "cuda" for bucket in buckets)
    return is_on_cuda and torch.cuda.is_current_stream_capturing()


def _obstacle(buckets: list[Bucket], is_alone: bool) -> str | None:
    if not all(bucket.options.capturable for bucket in buckets):
        return "build the optimizer with capturable=True, for all of its groups"
    if not is_alone or not all(owns_memory(type(bucket.params[0])) for bucket in buckets):
        return (
            "ranks that share a step wait for each other's vote; capture only the forward and "
            "backward passes, or give replicas process_group=None"
        )
    if len({b.device for b in buckets}) > 1 or any(b.device.type not in DEVICES for b in buckets):
        return "its parameters are not all on one GPU; give each device an optimizer of its own"
    return None


def _obstacle_to_replay(buckets: list[Bucket]) -> str | None:
    for bucket in buckets:
        label, lr = group_label(bucket.index, bucket.group), bucket.group["lr"]
        if bucket.has_new_state:
            return f"each replay would make the state of {label} anew; {_WARM_UP}"
        if not isinstance(lr, Tensor):
            return f"the lr of {label} is a number, which a replay would never change; {_WARM_UP}"
        if lr.device != bucket.device:
            return f"the lr of {label} is on {lr.device}; put it on {bucket.device}"
        if "max_momentum" in bucket.group:
            return "a replay cannot follow a cycled momentum; pass cycle_momentum=False"
    return None


class DeviceCounters:
    """The groups' counters since they were last read, and the rates that were moved here."""

    def __init__(self) -> None:
        self._groups: list[Group] = []
        self._rates: dict[int, Tensor] = {}
        self._counts = self._skip = torch.empty(0, device="cpu")
        self._unreported: dict[str, None] = {}
        """The groups whose non-finite gradients the user has not been told of."""
        self._unreported_skips = 0

    def prepare(self, groups: list[Group], buckets: list[Bucket]) -> None:
        """Puts the learning rates on the device, and gives the buckets the flag to skip by."""
        device = buckets[0].device
        is_same = len(groups) == len(self._groups) and all(map(is_, groups, self._groups))
        with torch.inference_mode(False):
            if not is_same or self._counts.device != device:
                if _is_capturing(buckets):
                    raise RuntimeError(f"a CUDA graph cannot capture this step: {_WARM_UP}")
                self.collect()
                # Steps taken by each group, its non-finite ones, skips, and skips in a row.
                self._counts = torch.zeros(2 * len(groups) + 2, dtype=torch.int64, device=device)
                self._skip = torch.zeros((), dtype=torch.float32, device=device)
                self._groups, self._rates = list(groups), {}
            for bucket in buckets:
                bucket.skip = self._skip
                if not isinstance(lr := bucket.group["lr"], Tensor):
                    if bucket.index not in self._rates:
                        dtype = widened(bucket.params[0].dtype)
                        self._rates[bucket.index] = torch.empty((), dtype=dtype, device=device)
                    bucket.group["lr"] = self._rates[bucket.index].fill_(float(lr))

    def decide(self, buckets: list[Bucket], scan: nonfinite.Scan) -> None:
        """Sets the flag, and counts the step as taken or skipped."""
        taken, bad_steps, skips = self._counts.split([len(self._groups)] * 2 + [2])
        is_fine = torch.ones_like(taken, dtype=torch.bool)
        for bucket, is_within_limit in scan.verdicts():
            is_fine[bucket.index].logical_and_(is_within_limit)
        is_taken = is_fine.all()
        self._skip.copy_(is_skipped := ~is_taken)
        bad_steps.add_(~is_fine)
        skips.add_(is_skipped)[1].mul_(is_skipped)
        for index in {bucket.index for bucket in buckets}:
            taken[index].add_(is_taken)

    def collect(self) -> None:
        """Moves the counts into their groups. It waits for the device if there are any."""
        if not (groups := self._groups):
            return
        *counts, skips, in_a_row = self._counts.tolist()
        self._counts.zero_()
        taken, bad_steps = counts[: len(groups)], counts[len(groups) :]
        totals = {
            "skipped_steps": skips + step_counter(groups, "skipped_steps"),
            "skips_in_a_row": in_a_row + (not any(taken)) * step_counter(groups, "skips_in_a_row"),
        }
        for index, group in enumerate(groups):
            group["steps_taken"] += taken[index]
            group["nonfinite_steps"] += bad_steps[index]
            group.update(totals)
            if bad_steps[index]:
                self._unreported[group_label(index, group)] = None
        self._unreported_skips += skips

    def report(self, groups: list[Group], policy: str) -> None:
        """Collects, then warns of the steps that were skipped meanwhile, or raises."""
        self.collect()
        if skips := self._unreported_skips:
            named = first_few(iter(self._unreported), len(self._unreported))
            self._unreported, self._unreported_skips = {}, 0
            outcome = f"skipped {skips} step{'s' * (skips > 1)} on the device"
            nonfinite.warn_or_raise(groups, outcome, named, policy)

    def release(self) -> None:
        """Before a step that counts on the host."""
        self.collect()
        self._groups = []
