"""Writes a trace of a few steps into the run's folder."""

import os
from collections.abc import Collection

from towers.engine.readings import TRACE
from towers.internals.console import log
from towers.internals.tensorflow_names import Timeline
from towers.runs import documents
from towers.training.hook import Hook, Step


class Profiler(Hook):
    def __init__(self, folder: str, first_step: int) -> None:
        # A graph's first steps are not typical.
        self._folder, self._traced = folder, range(first_step + 3, first_step + 6)

    def reads(self, step: int) -> Collection[str]:
        return [TRACE] if step in self._traced else []

    def __call__(self, step: Step) -> None:
        if step.step in self._traced and TRACE in step.tensors:
            path = os.path.join(self._folder, f"trace-{step.stage}-{step.step}.json")
            trace = Timeline(step.tensors[TRACE].step_stats)
            documents.write_text(path, trace.generate_chrome_trace_format())
            log.info(f"Wrote {path}; Perfetto and chrome://tracing open it.")
