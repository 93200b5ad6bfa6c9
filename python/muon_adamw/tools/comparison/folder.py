"""The output folder: finished runs are saved as they come, and found again after a restart."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ... import _core
from ..training.files import write_atomically
from .run import Point, Run
from .sweep import Trial

RESULTS = "results.json"
REPORT = "report.html"
PLOT = "loss.svg"
_FORMAT = "muon-adamw compare 3"
_FORMAT_WITHOUT_CHECKSUM = "muon-adamw compare 1"


class Folder:
    """Holds one experiment. With no path, it holds nothing."""

    def __init__(self, path: Path | None, settings: dict[str, Any]) -> None:
        self._path = path
        self._settings = json.loads(json.dumps(settings))

    def finished_runs(self, log: Callable[[str], None]) -> list[Run]:
        """The runs of an earlier attempt. Refuses a folder that holds something else."""
        if self._path is None:
            return []
        if self._path.exists() and not self._path.is_dir():
            raise self.refusal("is a file")
        if not (self._path / RESULTS).exists():
            for name in (REPORT, PLOT):
                if (self._path / name).exists():
                    raise self.refusal(f"already holds a {name} from something else")
            return []
        try:
            saved = json.loads((self._path / RESULTS).read_bytes())
            is_unchecked = saved["format"] == _FORMAT_WITHOUT_CHECKSUM and "checksum" not in saved
            if not is_unchecked and saved.pop("checksum") != _checksum(saved):
                raise ValueError("wrong checksum")
            settings = saved["settings"]
            version = settings["versions"]["muon-adamw"]
            outdated = version != _core.__version__ or saved["format"] != _FORMAT
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise self.refusal(f"holds a {RESULTS} that is damaged, edited or not ours") from error
        if outdated:  # Its losses, times and memory were not measured as the new ones will be.
            kept = Path(tempfile.mkdtemp(prefix="earlier-", dir=self._path))
            for name in (REPORT, PLOT, RESULTS):
                if (self._path / name).exists():
                    (self._path / name).rename(kept / name)
            log(f"Starting afresh. The results of another version are now in {kept.name}.")
            return []
        keys = {**self._settings, **settings}
        if differences := [key for key in keys if settings.get(key) != self._settings.get(key)]:
            raise self.refusal(f"holds another experiment ({', '.join(differences)} differ)")
        return [_parse_run(run) for run in saved["runs"]]

    def save_results(self, runs: list[Run], **conclusions: Any) -> None:
        results = {"format": _FORMAT, "settings": self._settings, **conclusions, "runs": runs}
        results["checksum"] = _checksum(results)
        self.write(RESULTS, json.dumps(results, indent=1, default=asdict, allow_nan=False) + "\n")

    def write(self, name: str, text: str) -> None:
        if self._path is not None:
            self._path.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path / name, text.encode(errors="replace"))

    def refusal(self, fault: str) -> ValueError:
        return ValueError(f"{self._path} {fault}; name another output folder, or move this one")


def _checksum(results: dict[str, Any]) -> str:
    """Of the content, so that a change of indentation, key order or line endings does no harm."""
    content = json.loads(json.dumps(results, default=asdict))
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _parse_run(saved: dict[str, Any]) -> Run:
    curve = [Point(**point) for point in saved["curve"]]
    return Run(**{**saved, "trial": Trial(**saved["trial"]), "curve": curve})
