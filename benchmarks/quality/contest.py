"""Tunes AdamW on a task, and runs every contestant at the rates around its best."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from . import tasks
from .contestants import BASELINE
from .runs import Runs
from .task import Scores, Task
from .verdict import Verdict, judge

GRID_FACTOR = 3
# Places on the grid, counted from AdamW's best rate.
OFFSETS = (-1, 0, 1)
_GRID_LIMIT = 8


@dataclass(frozen=True)
class Row:
    """One task at one rate. For each contestant it has each seed's scores, None if it diverged."""

    task: Task
    offset: int
    lr: float
    scores: dict[str, list[Scores | None]]

    def verdict(self, contestant: str) -> Verdict:
        return judge(*(costs(self.task, self.scores[name]) for name in (contestant, BASELINE)))


def contest(
    runs: Runs,
    name: str,
    contestants: Sequence[str],
    seeds: int | None,
    offsets: Sequence[int] = OFFSETS,
) -> list[Row]:
    task = tasks.load(name)
    seeds = seeds or task.seeds

    def lr(place: int) -> float:
        return task.first_lr * GRID_FACTOR**place

    def scores(contestant: str, place: int, seeds: int) -> list[Scores | None]:
        return [runs.scores(name, contestant, lr(place), seed) for seed in range(seeds)]

    def cost(place: int, seeds: int) -> float:
        return statistics.fmean(costs(task, scores(BASELINE, place, seeds)))

    # One seed finds the neighbourhood cheaply, and the mean of all decides.
    best = descend(lambda place: cost(place, 1), 0)
    best = descend(lambda place: cost(place, seeds), best)
    return [
        Row(
            task,
            offset,
            lr(best + offset),
            {each: scores(each, best + offset, seeds) for each in (BASELINE, *contestants)},
        )
        for offset in offsets
    ]


def costs(task: Task, seeds: Sequence[Scores | None]) -> list[float]:
    """The deciding score of each seed, signed so that lower is better."""
    sign = -1 if task.higher_is_better else 1
    return [sign * scores[task.metric] if scores else math.inf for scores in seeds]


def descend(cost: Callable[[int], float], place: int) -> int:
    """Walks to a place on the grid where neither neighbour has a lower cost."""
    while abs(place) <= _GRID_LIMIT:
        lowest = min((place, place - 1, place + 1), key=cost)
        if math.isinf(cost(lowest)):
            lowest = place - 1
        if lowest == place:
            return place
        place = lowest
    raise RuntimeError(f"AdamW has no best rate within {_GRID_LIMIT} grid steps of the first one")
