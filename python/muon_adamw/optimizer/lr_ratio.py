"""Refuses a schedule that wipes out the different learning rates that `from_model` was given.

A user of `from_model` does not see the groups, and one number such as `OneCycleLR`'s `max_lr`
replaces the learning rate of all of them.
"""

from typing import Any

from torch import Tensor

from .._groups import Group, group_label
from .from_model import Request
from .schedulers import schedulers_of

_PEAKS = ("max_lr", "swa_lr")
_FLOORS = ("eta_min", "lr_min")


class LearningRateRatio:
    """Watches the two groups with the lowest and the highest learning rate that was asked for."""

    def __init__(self, request: Request) -> None:
        asked = [_number(request.lr_asked(spec)) for spec in request.specs]
        rates = {rate: index for index, rate in enumerate(asked) if rate}
        self._asked = [(rates[r], r) for r in (min(rates), max(rates))] if len(rates) > 1 else []
        self._common: float | None = None
        self._were_apart = self._saw_schedulers = False

    def accept(self, groups: list[Group]) -> None:
        """A run that was loaded or rerouted goes on with the schedule that it had."""
        self._were_apart = self._saw_schedulers = True
        if self._asked and self._find_cause(groups):
            self._asked = []

    def check(self, groups: list[Group]) -> None:
        if self._asked and (cause := self._find_cause(groups)):
            low, high = (f"{lr:g} for {group_label(at, groups[at])}" for at, lr in self._asked)
            raise ValueError(
                f"from_model was given the learning rates {high} and {low}, but {cause}, and no "
                "step was taken. Scale each group's own rate, as in OneCycleLR(optimizer, "
                "max_lr=[group['lr'] for group in optimizer.param_groups], ...), or give "
                "from_model one learning rate"
            )

    def _find_cause(self, groups: list[Group]) -> str | None:
        (first, lowest), (second, _) = self._asked
        if max(first, second) >= len(groups):
            return None
        low, high = groups[first], groups[second]
        for key in _PEAKS:
            if (peak := _number(low.get(key))) and peak == _number(high.get(key)):
                return f"a scheduler gives both the {key} {peak:g}"
        if not self._saw_schedulers and "initial_lr" in low:
            for scheduler in schedulers_of(groups):
                if cause := _common_limit(scheduler, first, second, _number(low["initial_lr"])):
                    return cause
            self._saw_schedulers = True
        # Many warm-ups start from one small value, and a user may level the rates later by choice.
        rate = _number(low["lr"])
        if rate and not self._were_apart:
            self._were_apart = rate != _number(high["lr"])
            self._common = self._common or rate
            if not self._were_apart and (rate > lowest or rate != self._common):
                return f"the schedule gives both {rate:g}"
        return None


def _common_limit(scheduler: Any, first: int, second: int, lowest: float | None) -> str | None:
    name, peaks = type(scheduler).__name__, getattr(scheduler, "max_lrs", ())
    if max(first, second) < len(peaks) and peaks[first] == peaks[second]:
        return f"{name} gives both the max_lr {float(peaks[first]):g}"
    for key in _FLOORS:
        if lowest and (floor := _number(getattr(scheduler, key, None))) and floor > lowest:
            return f"{name} would raise the lower one to its {key} of {floor:g}"
    return None


def _number(value: Any) -> float | None:
    """None for what is absent, or on a device, where reading it would wait."""
    if isinstance(value, Tensor):
        return float(value) if value.is_cpu and value.numel() == 1 else None
    return value if isinstance(value, int | float) else None
