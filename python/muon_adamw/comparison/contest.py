"""The order of runs: tuning, then the winners on fresh seeds."""

from collections.abc import Callable, Mapping

from muon_adamw.comparison.run import Run, perform
from muon_adamw.comparison.sweep import Grid, Trial, best_trial, needed_trial, tune
from muon_adamw.comparison.task import OPTIMIZERS, TUNING_SEED, Task
from muon_adamw.training.progress import StepProgress


class Contest:
    """Fills `runs`. Those already in it are not made again, so a restart continues."""

    def __init__(
        self,
        task: Task,
        grids: Mapping[str, Grid],
        seeds: int,
        runs: list[Run],
        progress: StepProgress,
        after_run: Callable[[], None],
    ) -> None:
        self._task = task
        self._grids = grids
        self._seeds = seeds
        self._runs = runs
        self._progress = progress
        self._after_run = after_run

    def hold(self) -> list[str]:
        """Makes every run. Returns the optimizers whose best values are still at an edge."""
        losses = tune(self._grids, lambda name, trial: self._run(name, trial, TUNING_SEED).loss)
        for seed in range(TUNING_SEED + 1, TUNING_SEED + 1 + self._seeds):
            # Taking turns to go first evens out a machine that warms up or slows down.
            for name in OPTIMIZERS if seed % 2 else reversed(OPTIMIZERS):
                self._run(name, best_trial(losses[name]), seed)
        return [name for name, grid in self._grids.items() if needed_trial(grid, losses[name])]

    def _run(self, optimizer: str, trial: Trial, seed: int) -> Run:
        for run in self._runs:
            if (run.optimizer, run.trial, run.seed) == (optimizer, trial, seed):
                return run
        tuning = seed == TUNING_SEED
        runs_left = self._runs_left(tuning)
        self._progress.expect(runs_left * self._task.steps)
        status = f"run {len(self._runs) + 1} of {len(self._runs) + runs_left}"
        run = perform(self._task, optimizer, trial, seed, lambda: self._progress.advance(status))
        self._runs.append(run)
        self._after_run()
        stage = "tuning" if tuning else f"seed {seed}"
        outcome = "diverged" if run.diverged else f"{run.loss:.4f}"
        self._progress.log(f"{stage:<7} {optimizer:<9}  {outcome:>8}  {trial}")
        return run

    def _runs_left(self, tuning: bool) -> int:
        """The runs still to make, with the one about to start, if no grid grows again."""
        finals_done = sum(run.is_final for run in self._runs)
        finals_left = len(OPTIMIZERS) * self._seeds - finals_done
        if not tuning:
            return finals_left
        trials_done = len(self._runs) - finals_done
        rounds = max(1 + trials_done // len(OPTIMIZERS), *(g.size for g in self._grids.values()))
        return len(OPTIMIZERS) * rounds - trials_done + finals_left
