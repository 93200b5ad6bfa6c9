"""The checkpoint file of `muon-adamw train`."""

import io
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from .config import RunConfig
from .files import write_atomically

_FORMAT = "muon-adamw train 1"
# Ours take 6 MB. A large model's checkpoint, given by mistake, is refused without reading it.
_MAX_BYTES = 2**26


@dataclass(frozen=True)
class Checkpoint:
    config: RunConfig
    text_fingerprint: str
    trainer: dict[str, Any]

    def save(self, path: Path) -> None:
        buffer = io.BytesIO()
        saved = {"recipe": asdict(self.config), "text_fingerprint": self.text_fingerprint}
        torch.save({**saved, "format": _FORMAT, "trainer": self.trainer}, buffer)
        write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        with path.open("rb") as file:
            try:
                saved = torch.load(_verified(file), map_location="cpu", weights_only=True)
                if saved.pop("format") == _FORMAT:
                    return cls(RunConfig(**saved.pop("recipe")), **saved)
                raise ValueError("unknown format")
            except Exception as error:  # Its type depends on where the bytes stop making sense.
                raise ValueError(
                    f"{path} is damaged, or is not a checkpoint of `muon-adamw train`; "
                    "resume from another copy, or start again with a new --checkpoint"
                ) from error


def _verified(file: BinaryIO) -> io.BytesIO:
    """A new archive of the entries that `zipfile` read and checked; `torch.load` checks no CRC."""
    copy = io.BytesIO()
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(copy, "w") as target:
        if sum(entry.file_size for entry in source.infolist()) > _MAX_BYTES:
            raise ValueError("too large")
        for name in source.namelist():
            target.writestr(name, source.read(name))
    copy.seek(0)
    return copy
