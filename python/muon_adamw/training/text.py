"""Text as bytes: mapped from a file, cut into splits and drawn as seeded batches."""

import hashlib
import itertools
import stat
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from muon_adamw.training.model import CONTEXT

BATCH_WINDOWS = 16
_WINDOW = CONTEXT + 1
# Validation and test each take one part in this many, from the end.
_PARTS = 20
MIN_BYTES = _PARTS * _WINDOW
_FINGERPRINT_BLOCKS = 256
_FINGERPRINT_BLOCK_BYTES = 2**18


class Text:
    """The bytes of a file, or without one the source of Python's standard library."""

    def __init__(self, path: Path | None = None) -> None:
        self.name = "the Python standard library" if path is None else path.name
        self._data = _standard_library() if path is None else _map_file(path)
        part = len(self) // _PARTS
        self._splits = {
            "train": self._data[: -2 * part],
            "validation": self._data[-2 * part : -part],
            "test": self._data[-part:],
        }

    def __len__(self) -> int:
        return len(self._data)

    def batches(self, split: str, seed: int, start: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless (inputs, targets), from batch number `start` on.

        A batch depends only on the seed and its number, so the place in the data is one integer.
        """
        data = self._splits[split]
        for number in itertools.count(start):
            random = np.random.default_rng([seed, number])
            offsets = random.integers(len(data) - _WINDOW + 1, size=(BATCH_WINDOWS, 1))
            windows = torch.tensor(data[offsets + np.arange(_WINDOW)], dtype=torch.int64)
            yield windows[:, :-1], windows[:, 1:]

    def fingerprint(self) -> str:
        """A hash of the length and the bytes; beyond 64 MiB, of evenly spaced blocks of them."""
        digest = hashlib.sha256(str(len(self)).encode())
        stride = max(_FINGERPRINT_BLOCK_BYTES, len(self) // _FINGERPRINT_BLOCKS)
        for offset in range(0, len(self), stride):
            digest.update(self._data[offset : offset + _FINGERPRINT_BLOCK_BYTES].data)
        return digest.hexdigest()[:16]


def _map_file(path: Path) -> NDArray[np.uint8]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is a folder, pipe or device; save the text as one regular file")
    if status.st_size < MIN_BYTES:
        fault = "empty" if status.st_size == 0 else f"too short ({status.st_size:,} bytes)"
        raise ValueError(f"{path} is {fault}; give a text of at least {MIN_BYTES:,} bytes")
    return np.memmap(path, dtype=np.uint8, mode="r")


def _standard_library() -> NDArray[np.uint8]:
    # Names that start with an underscore include files generated for this particular machine.
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    source = b"".join(module.read_bytes() for module in modules)
    if len(source) < MIN_BYTES:
        raise ValueError("this Python has no standard library source to train on; use --text FILE")
    return np.frombuffer(source, dtype=np.uint8)
