"""Refuses a schedule that wipes out the different learning rates that `from_model` was given.

A user of `from_model` does not see the groups, and one number such as `OneCycleLR`'s `max_lr`
replaces the learning rate of all of them.
"""

from typing import Any

from torch import Tensor

from .._groups import Group, group_label
from .from_model import Request
from .schedulers import schedulers_of

_HARMLESS_SHARE = 0.05
"""Of the highest learning rate. Warm-ups start, and decays end, at one value below that."""


class LearningRateRatio:
    """Watches the two groups with the lowest and the highest learning rate that was asked for."""

    def __init__(self, request: Request) -> None:
        asked = [_number(request.lr_asked(spec)) for spec in request.specs]
        rates = {rate: index for index, rate in enumerate(asked) if rate}
        self._asked = [(rates[r], r) for r in (min(rates), max(rates))] if len(rates) > 1 else []
        self._saw_schedulers = False

    def accept(self, groups: list[Group]) -> None:
        """A run that was loaded or rerouted goes on with the schedule that it had."""
        if self._asked and self._find_cause(groups, is_strict=True):
            self._asked = []

    def check(self, groups: list[Group]) -> None:
        if not (self._asked and (cause := self._find_cause(groups))):
            return
        if any(hasattr(scheduler, "end_lr") for scheduler in schedulers_of(groups)):
            self._asked = []  # A learning-rate finder's sweep, which is no training run.
            return
        low, high = (f"{lr:g} for {group_label(at, groups[at])}" for at, lr in self._asked)
        raise ValueError(
            f"from_model was given the learning rates {high} and {low}, but {cause}, and no step "
            "was taken. Give the schedule a value for each group, as in max_lr=[group['lr'] for "
            "group in optimizer.param_groups], or give from_model one learning rate"
        )

    def _find_cause(self, groups: list[Group], is_strict: bool = False) -> str | None:
        (first, lowest), (second, highest) = self._asked
        if max(first, second) >= len(groups):
            return None
        harmless = max(lowest, _HARMLESS_SHARE * highest)
        for key, limit in ("max_lr", 0), ("swa_lr", harmless), ("lr", 0 if is_strict else harmless):
            if (
                limit
                < (value := _number(groups[first].get(key)))
                == _number(groups[second].get(key))
            ):
                return f"the schedule gives both the {key} {value:g}"
        if "initial_lr" in groups[first] and not self._saw_schedulers:
            for scheduler in schedulers_of(groups):
                name, peaks = type(scheduler).__name__, getattr(scheduler, "max_lrs", ())
                if max(first, second) < len(peaks) and peaks[first] == peaks[second]:
                    return f"{name} gives both the max_lr {float(peaks[first]):g}"
                for key in ("eta_min", "lr_min"):
                    if (floor := _number(getattr(scheduler, key, None))) > harmless:
                        return f"{name} would raise the lower one to its {key} of {floor:g}"
            self._saw_schedulers = True
        return None


def _number(value: Any) -> float:
    """Zero for what is absent, or on a device, where reading it would wait."""
    if isinstance(value, Tensor):
        return float(value) if value.is_cpu and value.numel() == 1 else 0
    return value if isinstance(value, int | float) else 0
