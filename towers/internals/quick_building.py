"""Spares Python what it would do over and over while a graph is built."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from tensorflow.python.keras.utils import version_utils


@contextlib.contextmanager
def quick_building() -> Iterator[None]:
    """All that is made stays alive, so the collector would search it in vain.

    Each of slim's layers also sets the bases of its classes anew, which empties Python's caches.
    """
    swap, was_collecting = version_utils.swap_class, gc.isenabled()
    swapped: dict[tuple[Any, ...], Any] = {}

    def swap_once(*arguments: Any) -> Any:
        if arguments not in swapped:
            if any(earlier[-1] != arguments[-1] for earlier in swapped):  # The mode has changed.
                swapped.clear()
            swapped[arguments] = swap(*arguments)
        return swapped[arguments]

    version_utils.swap_class = swap_once
    gc.disable()
    try:
        yield
    finally:
        version_utils.swap_class = swap
        if was_collecting:
            gc.enable()
