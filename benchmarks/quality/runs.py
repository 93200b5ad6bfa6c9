"""Runs a task at most once for each contestant, rate and seed, and keeps the scores in a file."""

import json
import math
import sys
import time
from pathlib import Path

from . import tasks
from .contestants import CONTESTANTS
from .fingerprints import task_fingerprint
from .task import Scores


class Runs:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._records = json.loads(path.read_text("utf-8")) if path.exists() else {}

    def scores(self, task_name: str, contestant_name: str, lr: float, seed: int) -> Scores | None:
        """None if the run diverged."""
        task, contestant = tasks.load(task_name), CONTESTANTS[contestant_name]
        code = task_fingerprint(f"{tasks.__name__}.{task_name}", task.packages)
        key = f"{task_name} {code} | {contestant.fingerprint} | lr {lr:.3g} | seed {seed}"
        if key not in self._records:
            start = time.process_time()
            try:
                scores = task.run(contestant.optimizer_class, lr, seed)
            except FloatingPointError:
                scores = None
            if scores and not all(map(math.isfinite, scores.values())):
                scores = None
            seconds = time.process_time() - start
            self._records[key] = {"scores": scores, "cpu_seconds": round(seconds, 2)}
            self._save()
            outcome = f"{task.metric} {scores[task.metric]:.4g}" if scores else "diverged"
            run = f"{task_name}, {contestant_name}, lr {lr:.2g}, seed {seed}"
            print(f"{run}: {outcome} ({seconds:.1f} s)", file=sys.stderr, flush=True)
        return self._records[key]["scores"]

    def _save(self) -> None:
        # Renamed into place, so that an interrupt never leaves half a file.
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_suffix(".tmp")
        draft.write_text(json.dumps(self._records, indent=1), "utf-8")
        draft.replace(self._path)
