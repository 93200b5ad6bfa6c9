"""Keeps learning-rate schedulers in step with an optimizer whose groups are replaced."""

import gc
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

# What schedulers write into groups, and the lists that they keep with one entry for each group.
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_GROUP_MOMENTA = ("base_momentum", "max_momentum")
_LISTED_RATES = ("base_lrs", "_last_lr", "max_lrs", "base_values", "warmup_steps")
_LISTED_OTHERS = ("lr_lambdas", "min_lrs", "base_momentums", "max_momentums")


class Origin(NamedTuple):
    """The old group whose schedule a group follows, and the ratio of their base rates."""

    position: int
    ratio: float = 1.0


def inherit_schedule(group: dict[str, Any], donor: dict[str, Any], ratio: float) -> None:
    """Put a new group at the point of the schedule that `donor` has reached."""
    group.update({key: _scaled(donor[key], ratio) for key in _GROUP_RATES if key in donor})
    if "max_momentum" in donor:
        group.update({key: donor[key] for key in _GROUP_MOMENTA if key in donor})
        group["betas"] = (donor["betas"][0], *group["betas"][1:])


def _scaled(rate: Any, ratio: float) -> Any:
    # A tensor that groups share, so that one write sets them all, stays shared.
    return rate if ratio == 1 else rate * ratio


def follow_groups(optimizer: Optimizer, old_count: int, origins: list[Origin]) -> None:
    """Rearrange the per-group lists of every scheduler of `optimizer` like its groups."""
    for scheduler in _schedulers_of(optimizer):
        for name in (*_LISTED_RATES, *_LISTED_OTHERS):
            old = getattr(scheduler, name, None)
            if isinstance(old, list) and len(old) == old_count:
                is_rate = name in _LISTED_RATES
                new = [_scaled(old[at], ratio) if is_rate else old[at] for at, ratio in origins]
                setattr(scheduler, name, new)


def _schedulers_of(optimizer: Optimizer) -> list[Any]:
    # A scheduler refers to its optimizer but not the reverse, so only the collector can list them.
    objects = gc.get_objects()
    kinds = set(filter(_is_scheduler, set(map(type, objects))))
    return [
        found
        for found in objects
        if type(found) in kinds
        # Accelerate and Lightning give schedulers a wrapper, which shares the list of groups.
        and getattr(vars(found).get("optimizer"), "param_groups", None) is optimizer.param_groups
    ]


def _is_scheduler(kind: type) -> bool:
    return any(
        base is LRScheduler or base.__module__ == "timm.scheduler.scheduler"
        for base in kind.__mro__
    )
