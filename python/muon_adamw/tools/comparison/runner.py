"""The order of runs: tuning, then the winners on fresh seeds."""

from collections.abc import Callable, Mapping

from ..training.progress import StepProgress
from .run import Run, train_run
from .sweep import Grid, Rank, Trial, best_trial, needed_trial, tune
from .task import TUNING_SEED, Task


def run_all(
    task: Task,
    grids: Mapping[str, Grid],
    seeds: int,
    runs: list[Run],
    progress: StepProgress,
    save: Callable[[list[Run]], None],
) -> list[str]:
    """Adds the runs that `runs` lacks. Returns the optimizers whose best trial is at an edge."""

    def rank(optimizer: str, trial: Trial, seed: int = TUNING_SEED) -> Rank:
        for run in runs:
            if (run.optimizer, run.trial, run.seed) == (optimizer, trial, seed):
                return run.rank(task.criterion)
        trials = sum(not run.is_final for run in runs)
        if seed == TUNING_SEED:  # The total supposes that no grid grows again.
            rounds = max(1 + trials // len(grids), *(grid.size for grid in grids.values()))
            trials = len(grids) * rounds
        total = trials + len(grids) * seeds
        progress.expect((total - len(runs)) * task.steps)
        status = f"run {len(runs) + 1} of {total}"
        runs.append(run := train_run(task, optimizer, trial, seed, lambda: progress.step(status)))
        save(runs)
        stage = f"seed {seed}" if run.is_final else "tuning"
        outcome = "diverged" if run.diverged else f"{task.criterion.value(run):.4f}"
        progress.report(f"{stage:<7} {optimizer:<{max(map(len, grids))}}  {outcome:>8}  {trial}")
        return run.rank(task.criterion)

    ranks = tune(grids, rank)
    for seed in range(TUNING_SEED + 1, TUNING_SEED + 1 + seeds):
        # Taking turns to go first evens out a machine that warms up or slows down.
        for name in grids if seed % 2 else reversed(list(grids)):
            rank(name, best_trial(ranks[name]), seed)
    return [name for name, grid in grids.items() if needed_trial(grid, ranks[name])]
