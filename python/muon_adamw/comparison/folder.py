"""The output folder: finished runs are saved as they come, and found again after a restart."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from muon_adamw.comparison.run import Point, Run
from muon_adamw.comparison.sweep import Trial
from muon_adamw.training.files import write_atomically

RESULTS = "results.json"
REPORT = "report.html"
PLOT = "loss.svg"
_FORMAT = "muon-adamw compare 1"


class Folder:
    """Holds one experiment. With no path, it holds nothing."""

    def __init__(self, path: Path | None, settings: dict[str, Any]) -> None:
        self._path = path
        self._settings = json.loads(json.dumps(settings))

    def finished_runs(self) -> list[Run]:
        """The runs of an earlier attempt. Refuses a folder that holds something else."""
        if self._path is None:
            return []
        if self._path.exists() and not self._path.is_dir():
            raise self._refusal("is a file")
        if not (self._path / RESULTS).exists():
            for name in (REPORT, PLOT):
                if (self._path / name).exists():
                    raise self._refusal(f"already holds a {name} from something else")
            return []
        try:
            saved = json.loads((self._path / RESULTS).read_bytes())
            differences = _differences(saved["settings"], self._settings)
            runs = [] if differences else [_parse_run(run) for run in saved["runs"]]
            if saved["format"] != _FORMAT:
                differences.append("format")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._refusal(f"holds a {RESULTS} that is damaged or not ours") from error
        if differences:
            raise self._refusal(f"holds another experiment ({', '.join(differences)} differ)")
        return runs

    def save_results(self, runs: list[Run], **conclusions: Any) -> None:
        results = {"format": _FORMAT, "settings": self._settings, **conclusions, "runs": runs}
        self.write(RESULTS, json.dumps(results, indent=1, default=asdict, allow_nan=False) + "\n")

    def write(self, name: str, text: str) -> None:
        if self._path is not None:
            self._path.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path / name, text.encode(errors="replace"))

    def _refusal(self, fault: str) -> ValueError:
        return ValueError(f"{self._path} {fault}; name another output folder, or move this one")


def _differences(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    return [key for key in {**wanted, **saved} if saved.get(key) != wanted.get(key)]


def _parse_run(saved: dict[str, Any]) -> Run:
    curve = [Point(**point) for point in saved["curve"]]
    run = Run(**{**saved, "trial": Trial(**saved["trial"]), "curve": curve})
    if not (run.diverged or run.curve):
        raise ValueError("a finished run has no loss")
    return run
