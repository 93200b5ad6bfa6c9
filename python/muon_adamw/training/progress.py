"""A progress bar on a terminal, and plain lines in a log."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


class StepProgress:
    """Counts training steps, and estimates the time left."""

    def __init__(self, bar: Progress, total: int, done: int) -> None:
        self._bar = bar
        self._task = bar.add_task("", total=total, completed=done)

    def advance(self, status: str) -> None:
        self._bar.update(self._task, advance=1, description=status)

    def expect(self, steps_left: int) -> None:
        self._bar.update(self._task, total=self._bar.tasks[0].completed + steps_left)

    def log(self, line: str) -> None:
        """Prints a line that stays. Where no bar is drawn, the line also gives the time left."""
        seconds = self._bar.tasks[0].time_remaining
        if seconds and not self._bar.console.is_terminal:
            line += f"  ({timedelta(seconds=seconds)} left)"
        self._bar.console.print(line, soft_wrap=True)


@contextmanager
def step_progress(total: int, *, done: int = 0, show: bool = True) -> Iterator[StepProgress]:
    console = Console(stderr=True, quiet=not show, markup=False, emoji=False, highlight=False)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=120,
        redirect_stdout=False,
        disable=not (show and console.is_terminal),
    ) as bar:
        yield StepProgress(bar, total, done)
