"""A progress bar on a terminal, and plain lines in a log."""

from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


class StepProgress(Progress):
    """Counts training steps, and estimates the time left. Use it in a `with` statement."""

    def __init__(self, total: int, *, done: int = 0, show: bool = True) -> None:
        console = Console(stderr=True, quiet=not show, markup=False, emoji=False, highlight=False)
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=120,
            redirect_stdout=False,
            disable=not (show and console.is_terminal),
        )
        self._id = self.add_task("", total=total, completed=done)

    def step(self, status: str) -> None:
        self.update(self._id, advance=1, description=status)

    def expect(self, steps_left: int) -> None:
        self.update(self._id, total=self.tasks[0].completed + steps_left)

    def report(self, line: str) -> None:
        """Prints a line that stays. Where no bar is drawn, the line also gives the time left."""
        seconds = self.tasks[0].time_remaining
        if seconds and not self.console.is_terminal:
            line += f"  ({timedelta(seconds=seconds)} left)"
        self.console.print(line, soft_wrap=True)
