"""The checkpoint file of `muon-adamw train`."""

import io
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from muon_adamw.training.files import write_atomically

_FORMAT = "muon-adamw train 1"


@dataclass(frozen=True)
class Recipe:
    """What a run of `train` was asked to do."""

    text: str | None = None
    steps: int = 500
    lr: float = 0.01
    weight_decay: float = 0.1
    seed: int = 0


@dataclass(frozen=True)
class Checkpoint:
    recipe: Recipe
    text_fingerprint: str
    trainer: dict[str, Any]

    def save(self, path: Path) -> None:
        buffer = io.BytesIO()
        torch.save({**vars(self), "format": _FORMAT, "recipe": asdict(self.recipe)}, buffer)
        write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        fault = f"{path} is damaged, or is not a checkpoint of `muon-adamw train`"
        with path.open("rb") as file:
            try:
                saved = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:  # Its type depends on where the bytes stop making sense.
                raise ValueError(fault) from error
        if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
            raise ValueError(fault)
        return cls(Recipe(**saved["recipe"]), saved["text_fingerprint"], saved["trainer"])
