"""Tuning: which hyperparameters an optimizer tries next, with as many trials for each."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

# Trials beyond the larger grid, for extending at the edges.
MAX_EXTRA_TRIALS = 6
_EXTENSION_FROM_ZERO = 3.0


@dataclass(frozen=True)
class Trial:
    """One choice of hyperparameters. Without `adamw_lr`, the hybrid's two sides share `lr`."""

    lr: float
    weight_decay: float
    adamw_lr: float | None = None

    def __str__(self) -> str:
        values = vars(self).items()
        return ", ".join(f"{name} {value:g}" for name, value in values if value is not None)


# How a trial did on validation data: lower is better, and infinite if it diverged.
Rank = tuple[float, float]
Ranks = dict[Trial, Rank]


@dataclass(frozen=True)
class Grid:
    """The hyperparameters to try, swept one axis at a time from the middle of the others.

    An axis with one value is held fixed. One whose best value is at an end is extended.

    Attributes:
        lr: The learning rates.
        weight_decay: The weight decays.
        adamw_lr: Learning rates for the hybrid's AdamW side. By default it shares `lr`.
    """

    lr: Sequence[float]
    weight_decay: Sequence[float] = (0.0, 0.1, 0.5)
    adamw_lr: Sequence[float] | None = None

    def __post_init__(self) -> None:
        for name, values in self.axes.items():
            bound = "at least 0" if name == "weight_decay" else "above 0"
            if not (
                isinstance(values, list | tuple)
                and values
                and all(isinstance(value, int | float) for value in values)
                and all(0 < v < math.inf or (v == 0 and name == "weight_decay") for v in values)
            ):
                raise ValueError(f"{name} must be a list of finite numbers {bound}, not {values!r}")
            object.__setattr__(self, name, tuple(sorted({float(value) for value in values})))

    @property
    def axes(self) -> dict[str, Sequence[float]]:
        separate = {} if self.adamw_lr is None else {"adamw_lr": self.adamw_lr}
        return {"lr": self.lr, **separate, "weight_decay": self.weight_decay}

    @property
    def centre(self) -> Trial:
        return Trial(**{name: values[(len(values) - 1) // 2] for name, values in self.axes.items()})

    @property
    def size(self) -> int:
        """The number of trials that cover the grid."""
        return 1 + sum(len(values) - 1 for values in self.axes.values())


def tune(grids: Mapping[str, Grid], evaluate: Callable[[str, Trial], Rank]) -> dict[str, Ranks]:
    """Gives each optimizer one trial a round, until none has its best value at an edge.

    An optimizer that is done early spends its rounds on finer learning rates.
    """
    ranks: dict[str, Ranks] = {name: {} for name in grids}
    for _ in range(max(grid.size for grid in grids.values()) + MAX_EXTRA_TRIALS):
        needed = {name: needed_trial(grid, ranks[name]) for name, grid in grids.items()}
        if not any(needed.values()):
            break
        for name in grids:
            if trial := needed[name] or _finer_trial(ranks[name]):
                ranks[name][trial] = evaluate(name, trial)
    return ranks


def best_trial(ranks: Ranks) -> Trial:
    """The lowest rank. Ties go to the lowest learning rate, the way out if all diverged."""
    return min(ranks, key=lambda trial: (ranks[trial], trial.lr, trial.adamw_lr or 0))


def needed_trial(grid: Grid, ranks: Ranks) -> Trial | None:
    """The next trial, or None once the grid is covered and the best is inside it on each axis."""
    if not ranks:
        return grid.centre
    best = best_trial(ranks)
    for name, values in grid.axes.items():
        tried = _tried(ranks, name)
        untried = [value for value in values if value not in tried]
        value = untried[0] if untried else _beyond_edge(tried, getattr(best, name))
        if value is not None:
            return replace(best, **{name: value})
    return None


def _beyond_edge(tried: list[float], best: float) -> float | None:
    """One more step in the grid's own ratio, if `best` is at an end. Zero decay is a true end."""
    if len(tried) == 1 or best == 0 or tried[0] < best < tried[-1]:
        return None
    neighbour = tried[1] if best == tried[0] else tried[-2]
    return _rounded(best * (best / neighbour if neighbour else _EXTENSION_FROM_ZERO))


def _finer_trial(ranks: Ranks) -> Trial | None:
    """Halves the wider of the two gaps beside the best learning rate, on a log scale."""
    best = best_trial(ranks)
    gaps = [gap for gap in pairwise(_tried(ranks, "lr")) if best.lr in gap]
    if not gaps:
        return None
    low, high = max(gaps, key=lambda gap: gap[1] / gap[0])
    return replace(best, lr=_rounded(math.sqrt(low * high)))


def _tried(ranks: Ranks, axis: str) -> list[float]:
    return sorted({getattr(trial, axis) for trial in ranks})


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
