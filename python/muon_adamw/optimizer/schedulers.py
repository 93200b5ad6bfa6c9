"""Keeps learning-rate schedulers in step with an optimizer whose groups are replaced."""

from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LRScheduler

from .. import compat
from .._groups import Group

# What schedulers write into groups, and the lists that they keep with one entry for each group.
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_GROUP_MOMENTA = ("base_momentum", "max_momentum")
_LISTED_BASE_RATES = ("base_lrs", "base_values")
_LISTED_RATES = (*_LISTED_BASE_RATES, "_last_lr", "max_lrs", "warmup_steps")
_LISTED_OTHERS = ("min_lrs", "base_momentums", "max_momentums")


class Origin(NamedTuple):
    """The old group whose schedule a group follows, and the ratio of their base learning rates."""

    position: int
    ratio: float = 1.0


def base_lr(group: Group) -> float:
    """The learning rate before any schedule."""
    return float(group["initial_lr" if "initial_lr" in group else "lr"])


def inherit_schedule(group: Group, donor: Group, ratio: float) -> None:
    """Put a new group at the point of the schedule that `donor` has reached."""
    group.update({key: donor[key] * ratio for key in _GROUP_RATES if key in donor})
    if "max_momentum" in donor:
        group.update({key: donor[key] for key in _GROUP_MOMENTA if key in donor})
        group["betas"] = (donor["betas"][0], *group["betas"][1:])


def follow_groups(
    schedulers: list[Any], old_count: int, origins: list[Origin], loaded: list[Group] | None = None
) -> None:
    """Rearrange the schedulers' per-group lists like the groups, which may have been `loaded`."""
    for scheduler in schedulers:
        # The scheduler's own checkpoint restores all of its lists but that of its functions.
        is_loaded = loaded is not None and any(
            getattr(scheduler, name, None) == [group.get("initial_lr") for group in loaded]
            for name in _LISTED_BASE_RATES
        )
        for name in ("lr_lambdas", *(() if is_loaded else _LISTED_RATES + _LISTED_OTHERS)):
            old = getattr(scheduler, name, None)
            if isinstance(old, list) and len(old) == old_count:
                is_rate = name in _LISTED_RATES
                new = [old[at] * ratio if is_rate else old[at] for at, ratio in origins]
                setattr(scheduler, name, new)


def schedulers_of(groups: list[Group]) -> list[Any]:
    """A scheduler refers to its optimizer but not the reverse, so this searches the heap."""
    return [
        found
        for found in compat.live_instances(
            lambda kind: LRScheduler in kind.__mro__ or is_timm(kind)
        )
        # Accelerate and Lightning give schedulers a wrapper, which shares the list of groups.
        if getattr(vars(found).get("optimizer"), "param_groups", None) is groups
    ]


def is_timm(kind: type) -> bool:
    """Whether it is one of timm's schedulers, which multiply by a group's `lr_scale`."""
    return any(base.__module__ == "timm.scheduler.scheduler" for base in kind.__mro__)
