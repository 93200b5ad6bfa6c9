"""The most memory that a stretch of work adds."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_RESET_PEAK = Path("/proc/self/clear_refs")


class PeakMemory:
    """Bytes above the level at construction, in `peak`; None where the system cannot tell.

    On a GPU they are PyTorch's allocations. On a CPU they are the resident size of the process,
    which also covers what native code allocates.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.peak: int | None = None
        self._baseline = None
        if device.type in ("cuda", "xpu") or (
            device.type == "cpu" and os.access(_RESET_PEAK, os.W_OK)
        ):
            self._reset()
            self._baseline = self._read()

    @contextmanager
    def watching(self, own_cpu_bytes: int = 0) -> Iterator[None]:
        """Only what happens inside counts, less what the caller holds in order to measure."""
        if self._baseline is None:
            yield
            return
        baseline = self._baseline + (own_cpu_bytes if self._device.type == "cpu" else 0)
        self._reset()
        try:
            yield
        finally:
            self.peak = max(self.peak or 0, self._read() - baseline)

    def _reset(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.reset_peak_memory_stats(self._device)
            return
        # glibc keeps freed memory, which would hide this run's needs behind the last one's.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        _RESET_PEAK.write_text("5")

    def _read(self) -> int:
        if self._device.type != "cpu":
            return torch.accelerator.max_memory_allocated(self._device)
        status = Path("/proc/self/status").read_bytes()
        return 1024 * int(re.findall(rb"VmHWM:\s*(\d+)", status)[0])
