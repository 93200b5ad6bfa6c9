"""Text as bytes: read from a file as needed, cut into splits and drawn as seeded batches."""

import hashlib
import io
import itertools
import os
import stat
import sysconfig
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from .model import CONTEXT

BATCH_WINDOWS = 16
_WINDOW = CONTEXT + 1
# Validation and test each take one part in this many, from the end.
_PARTS = 20
MIN_BYTES = _PARTS * _WINDOW
_BLOCK_BYTES = 2**18


class TextChangedError(ValueError):
    """The file was written to while it was in use."""


class Text:
    """The bytes of a file, or without one the source of Python's standard library."""

    def __init__(self, path: Path | None = None) -> None:
        self.name = "the Python standard library" if path is None else path.name
        self._path = path
        # Not a memory map, which kills the process if the file shrinks, and counts as its memory.
        self._file = _standard_library() if path is None else _open(path)
        weakref.finalize(self, self._file.close)
        self._opened_as = self._size_and_mtime()
        self.size = self._file.seek(0, os.SEEK_END)
        part = self.size // _PARTS
        self._splits = {
            "train": (0, self.size - 2 * part),
            "validation": (self.size - 2 * part, part),
            "test": (self.size - part, part),
        }

    def batches(self, split: str, seed: int, start: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless (inputs, targets), from batch number `start` on.

        A batch depends only on the seed and its number, so the place in the data is one integer.
        """
        first, length = self._splits[split]
        for number in itertools.count(start):
            random = np.random.default_rng([seed, number])
            offsets = first + random.integers(length - _WINDOW + 1, size=BATCH_WINDOWS)
            windows = torch.tensor([list(row) for row in self._read(offsets.tolist(), _WINDOW)])
            yield windows[:, :-1], windows[:, 1:]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the length and of every byte."""
        return self._hash(stride=_BLOCK_BYTES)

    def has_fingerprint(self, saved: str) -> bool:
        # Version 0.1.0 hashed only 256 evenly spaced blocks of a text beyond 64 MiB.
        return saved == self.fingerprint or saved == self._hash(max(_BLOCK_BYTES, self.size // 256))

    def _hash(self, stride: int) -> str:
        digest = hashlib.sha256(str(self.size).encode())
        for block in self._read(range(0, self.size, stride), _BLOCK_BYTES):
            digest.update(block)
        return digest.hexdigest()[:16]

    def _read(self, offsets: Iterable[int], length: int) -> Iterator[bytes]:
        for offset in offsets:
            self._file.seek(offset)
            yield self._file.read(length)
        if self._size_and_mtime() != self._opened_as:
            raise TextChangedError(
                f"{self._path} was modified during the run; restore it and continue, or start "
                "again on a copy that nothing writes to"
            )

    def _size_and_mtime(self) -> tuple[int, int] | None:
        if self._path is None:
            return None
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


def _open(path: Path) -> BinaryIO:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is a folder, pipe or device; save the text as one regular file")
    if status.st_size < MIN_BYTES:
        fault = "empty" if status.st_size == 0 else f"too short ({status.st_size:,} bytes)"
        raise ValueError(f"{path} is {fault}; give a text of at least {MIN_BYTES:,} bytes")
    return path.open("rb", buffering=0)


def _standard_library() -> BinaryIO:
    # Names that start with an underscore include files generated for this particular machine.
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    source = b"".join(module.read_bytes() for module in modules)
    if len(source) < MIN_BYTES:
        raise ValueError("this Python has no standard library source to train on; use --text FILE")
    return io.BytesIO(source)
