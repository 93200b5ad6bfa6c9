"""Keeps signal handlers, which may raise or save a checkpoint, from running inside a step."""

import signal
import threading
from itertools import compress
from types import FrameType
from typing import Any

from .. import compat

_SIGNALS = sorted(map(int, signal.valid_signals()))


class DeferredSignals:
    """From `defer` to the end of the block, Python's signal handlers wait."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, FrameType | None] = {}
        self._is_deferring = False

    def defer(self) -> None:
        if self._is_deferring or threading.current_thread() is not threading.main_thread():
            return
        self._is_deferring = True
        for number in compress(_SIGNALS, map(callable, map(compat.get_signal_handler, _SIGNALS))):
            self._handlers[number] = compat.get_signal_handler(number)
            compat.set_signal_handler(number, self._receive)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._pending[number] = frame
        if not self._is_deferring:  # Another handler raised before this one was put back.
            self._run_pending()

    def resume(self) -> None:
        """Puts the handlers back, and runs those of the signals that came meanwhile."""
        if self._is_deferring:
            self._is_deferring = False
            try:
                for number, handler in self._handlers.items():
                    if compat.get_signal_handler(number) == self._receive:
                        compat.set_signal_handler(number, handler)
            finally:
                self._run_pending()

    def _run_pending(self) -> None:
        if self._pending:
            number = next(iter(self._pending))
            try:
                self._handlers[number](number, self._pending.pop(number))
            finally:
                self._run_pending()

    def __enter__(self) -> "DeferredSignals":
        return self

    def __exit__(self, *_: object) -> None:
        self.resume()
