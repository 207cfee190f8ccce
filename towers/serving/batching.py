"""Computes waiting requests together. None waits for company: a batch is what queued up."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from towers.data.rows import concatenated, rows_of
from towers.exporting.saved_model import Arrays

Run = Callable[[str, Arrays], Arrays]  # Of one version: from a signature's inputs to its outputs.


@dataclass(frozen=True, eq=False)
class _Request:
    run: Run
    signature: str
    inputs: Arrays

    @property
    def rows(self) -> int:
        return len(next(iter(self.inputs.values())))


class Batcher:
    """One thread computes, since each op spreads over the cores by itself."""

    def __init__(self, max_batch: int) -> None:
        self._max_batch = max_batch
        self._waiting: list[_Request] = []
        # Not in the requests: an error's traceback holds those, and its future holds the error.
        self._answers: dict[_Request, Future[Arrays]] = {}
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="batcher", daemon=True)
        self._thread.start()

    def submit(self, run: Run, signature: str, inputs: Arrays) -> Future[Arrays]:
        request, answer = _Request(run, signature, inputs), Future[Arrays]()
        answer.set_running_or_notify_cancel()  # So that it cannot be cancelled mid-batch.
        with self._changed:
            self._answers[request] = answer
            self._waiting.append(request)
            self._changed.notify()
        return answer

    def close(self) -> None:
        """Answers all that is waiting first."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while batch := self._next_batch():
            self._answer(batch)
            del batch  # Or an idle server would keep a replaced version in memory.

    def _next_batch(self) -> list[_Request]:
        """The oldest request, and those of its version and signature that fit beside it."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            batch = self._waiting[:1]
            for other in self._waiting[1:]:
                fits = other.rows + sum(request.rows for request in batch) <= self._max_batch
                if fits and (other.run, other.signature) == (batch[0].run, batch[0].signature):
                    batch.append(other)
            self._waiting = [request for request in self._waiting if request not in batch]
            return batch

    def _answer(self, batch: list[_Request]) -> None:
        """A batch that fails is halved until the request at fault is alone."""
        try:
            outputs = self._compute(batch)
        except Exception as error:
            if len(batch) == 1:
                self._answers.pop(batch[0]).set_exception(error)
            else:
                self._answer(batch[: len(batch) // 2])
                self._answer(batch[len(batch) // 2 :])
            return
        start = 0
        for request in batch:
            self._answers.pop(request).set_result(
                rows_of(outputs, slice(start, start + request.rows))
            )
            start += request.rows

    def _compute(self, batch: list[_Request]) -> Arrays:
        inputs, first = concatenated([request.inputs for request in batch]), batch[0]
        starts = range(0, sum(request.rows for request in batch), self._max_batch)
        parts = (rows_of(inputs, slice(start, start + self._max_batch)) for start in starts)
        return concatenated([first.run(first.signature, part) for part in parts])
