"""Ctrl-C and SIGTERM ask a run to stop after its current step."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from towers.errors import TrainingError

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(TrainingError):
    """A signal stopped the run, and its state was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


@dataclass
class StopRequest:
    signal_number: int = 0
    by_hook: bool = False
    is_alone: bool = True  # Whether there is no other host to tell.

    def __bool__(self) -> bool:
        return bool(self.signal_number or self.by_hook)


@contextlib.contextmanager
def stop_on_signals(is_alone: bool = True) -> Iterator[StopRequest]:
    """A second Ctrl-C stops at once; the last checkpoint is safe either way."""
    request = StopRequest(is_alone=is_alone)
    if threading.current_thread() is not threading.main_thread():
        yield request
        return

    def handle(number: int, _: object) -> None:
        if request.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = number

    earlier = [signal.signal(number, handle) for number in _SIGNALS]
    try:
        yield request
    finally:
        for number, handler in zip(_SIGNALS, earlier, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)  # None if it was set outside Python.
