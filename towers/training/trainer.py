"""What the loop is handed to take its steps. A subclass says what is done with a batch."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass

from towers.data.source import Sample
from towers.engine.sessions import StepResult
from towers.engine.variables import State


@dataclass
class Timing:
    """Sums over steps."""

    steps: int = 0
    seconds: float = 0.0
    waited: float = 0.0  # For input.


class Trainer(ABC):
    changes: Collection[str]  # The model's variables that its steps may change.

    def __init__(self, stream: Generator[Sample, None, None]) -> None:
        self._stream, self._taken, self.timing = stream, 0, Timing()

    def prepare(self, should_stop: Callable[[], bool]) -> bool:
        """Work before the first step. Returns False if any host was asked to stop meanwhile."""
        return True

    def step(self, rate: float, progress: float, stop: bool, reads: Collection[str]) -> StepResult:
        """Takes the next one. Its result says to stop once any host has asked to."""
        if self._taken == 1:  # The first step also optimised the graph.
            self.timing = Timing()
        asked = time.perf_counter()
        batch = next(self._stream)
        self.timing.waited += time.perf_counter() - asked
        result = self._take(batch, rate, progress, stop, reads)
        self.timing.seconds += time.perf_counter() - asked
        self.timing.steps += 1
        self._taken += 1
        return result

    @abstractmethod
    def _take(
        self, batch: Sample, rate: float, progress: float, stop: bool, reads: Collection[str]
    ) -> StepResult: ...

    @abstractmethod
    def state(self) -> State:
        """All that a checkpoint holds."""

    def close(self) -> None:
        self._stream.close()
