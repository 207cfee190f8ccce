"""Works through many files at once."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from towers.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 16
_CHUNK = 16  # Items a task. A small file costs less than handing it to a thread.


def in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], chunk: int = _CHUNK, waits: bool = False
) -> Generator[Result | UserError, None, None]:
    """Each item's result or UserError, in order. Work that `waits` for a store needs no core."""

    def attempt(item: Item) -> Result | UserError:
        try:
            return work(item)
        except UserError as error:
            return type(error)(str(error))  # Its traceback would keep the file's bytes alive.

    chunk = max(1, min(chunk, len(items) // _MOST_THREADS))
    chunks = [items[start : start + chunk] for start in range(0, len(items), chunk)]
    pool = ThreadPoolExecutor(_MOST_THREADS if waits else min(_MOST_THREADS, os.cpu_count() or 1))
    try:
        for results in pool.map(lambda part: [attempt(item) for item in part], chunks):
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)
