"""Times several workloads side by side: each in its own process, warmed up, taking turns."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from towers.errors import UserError
from towers.internals.allocator import keep_freed_memory


@dataclass(frozen=True)
class Work:
    """`function`, as "module:name", is called with `arguments` and returns what is timed."""

    function: str
    arguments: Mapping[str, Any]
    calls: int = 1  # In each round.
    lead: int = 0  # Untimed calls before each round's, to use up what was prefetched meanwhile.
    warm_up: bool = True
    cores: int | None = None  # Pin it to this many.
    on_tensorflow: bool = True


@dataclass(frozen=True)
class Counted:
    """Something to time whose arithmetic is known."""

    call: Callable[[], object]
    gigaflop: float

    def __call__(self) -> object:
        return self.call()


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    peak_gb: float = 0.0
    gigaflop: float = 0.0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def summary(self) -> dict[str, float]:
        spread = {"least": min(self.seconds), "most": max(self.seconds)}
        rate = {"gigaflop_per_second": self.gigaflop / self.median} if self.gigaflop else {}
        return {"median": self.median, **spread, "peak_gb": self.peak_gb, **rate}


def time_in_turns(works: Sequence[Work], rounds: int) -> list[Timing]:
    context, timings = multiprocessing.get_context("spawn"), [Timing() for _ in works]
    with contextlib.ExitStack() as stack:
        pipes = []
        for work in works:
            mine, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(work, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            pipes.append(stack.enter_context(mine))
        for pipe, timing in zip(pipes, timings, strict=True):
            if isinstance(first := pipe.recv(), Exception):
                raise first
            timing.gigaflop = first
        for _ in range(rounds):
            for pipe, timing in zip(pipes, timings, strict=True):
                pipe.send("go")
                seconds, timing.peak_gb = pipe.recv()
                timing.seconds.append(seconds)
    return timings


def medians_in_turns(works: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Returns the median seconds of each, all in this process."""
    seconds: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, times in zip(works, seconds, strict=True):
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
    return [statistics.median(times) for times in seconds]


def _serve(work: Work, pipe: Connection) -> None:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    if work.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: work.cores])
    keep_freed_memory()  # For every side alike.
    module, name = work.function.split(":")
    if module != "workloads":
        os.environ.pop("TF_OVERRIDE_GLOBAL_THREADPOOL")  # Our setting, which would slow Keras.
    if work.on_tensorflow:
        importlib.import_module("towers.internals.quiet").import_quietly("tensorflow")
    try:
        call = getattr(importlib.import_module(module), name)(**work.arguments)
    except UserError as error:
        pipe.send(error)
        return
    for _ in range(max(work.calls, 2) * work.warm_up):
        call()
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(call.gigaflop if isinstance(call, Counted) else 0.0)
        while pipe.recv():
            for _ in range(work.lead):
                call()
            started = time.perf_counter()
            for _ in range(work.calls):
                call()
            seconds = (time.perf_counter() - started) / work.calls
            unit = 1 if sys.platform == "darwin" else 1024
            pipe.send((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9))
