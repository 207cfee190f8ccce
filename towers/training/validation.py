"""Evaluation during training: figures, calibration, pictures, and which checkpoint is best."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from towers.console import log
from towers.data.source import Dataset, Subset
from towers.engine.sessions import PredictEngine
from towers.evaluation.evaluator import check_predictions, evaluate_source
from towers.runs.checkpoints import Marker, StageRecord
from towers.runs.job import Job
from towers.stage import Stage

_PICTURES = 4


class Validator:
    """Without a validation split it only draws, from a few training samples."""

    def __init__(self, job: Job, stage: Stage, dataset: Dataset) -> None:
        self._job, self._dataset = job, dataset
        self._validates = "val" in dataset.splits
        source = dataset.splits.get("val", dataset.train)
        by_label = np.argsort(-source.labels, kind="stable")  # Defects first.
        rarest = np.unique(source.labels, return_counts=True)[1].min()
        # A handful of defects would pick a checkpoint by chance, often an undertrained one.
        self._keeps_last = rarest < job.task.least_to_rank and not job.settings.patience
        self._drawn = [*by_label[: _PICTURES - 1], by_label[-1]]
        if not self._validates:
            source, self._drawn = Subset(source, self._drawn), list(range(len(self._drawn)))
        self._loader = job.loader(source)
        # In float32, like every later command that applies the threshold fitted here.
        self._engine = PredictEngine(dataclasses.replace(job.plan(stage), precision="float32"))
        self._awaits_whole_images = bool(stage.window and stage.whole_share)
        check_predictions(self._engine.graph.towers[0], job.task)

    def close(self) -> None:
        self._engine.session.close()

    def run(
        self, state: Mapping[str, np.ndarray], record: StageRecord, is_last: bool
    ) -> list[np.ndarray]:
        """Write the figures and the calibration into `record`, and return the pictures."""
        task, settings = self._job.task, self._job.settings
        self._engine.load(state)
        evaluation = evaluate_source(self._engine, task, self._loader, keep=self._drawn)
        if not math.isfinite(evaluation.means["loss"]):
            log.warning(f"Evaluation at step {record.step} gave a loss that is not finite.")
            record.validation, record.calibration = {}, {}
            return []
        calibration = {}
        if self._validates:
            calibration = task.calibrate(evaluation.records, settings.target_recall)
        figures = evaluation.figures(task, calibration, self._dataset.class_names)
        # Early in a stage, poor figures are no cause for a warning.
        warnings = [*calibration.pop("warnings", ()), *figures.pop("warnings", ())]
        for warning in dict.fromkeys(warnings) if is_last else ():
            log.warning(warning)
        if self._validates:
            record.calibration = calibration
            record.validation = {
                name: value
                for name, value in figures.items()
                if not isinstance(value, list | tuple)
                and not (isinstance(value, float) and not math.isfinite(value))
            }
            self._rank(record)
        panels = (task.panels(*example, self._dataset) for example in evaluation.examples.values())
        return [np.concatenate(parts, axis=1) for parts in panels if parts]

    def _rank(self, record: StageRecord) -> None:
        """A tie goes to the later weights, which have trained longer, but is no improvement."""
        task, patience = self._job.task, self._job.settings.patience
        value = record.validation.get(task.key_metric)
        if value is None:
            return
        gain = math.inf
        if record.best_value is not None:
            gain = value - record.best_value if task.maximize else record.best_value - value
        is_stalled = gain <= 0 and not self._awaits_whole_images
        record.evaluations_since_best = record.evaluations_since_best + 1 if is_stalled else 0
        record.stopped_early = bool(patience and record.evaluations_since_best >= patience)
        if gain >= 0 or self._keeps_last:
            record.best_value, record.best_step = value, record.step


def recalibrate(job: Job, dataset: Dataset, resumed: Marker) -> None:
    """Fit each kept checkpoint's calibration again, as for a new --target_recall."""
    checkpoints = job.folder.checkpoints
    for marker, state in checkpoints.load_all():
        if not marker.record.calibration:
            continue
        scratch, is_resumed = dataclasses.replace(marker.record), marker.number == resumed.number
        with contextlib.closing(Validator(job, job.stages[marker.stage], dataset)) as validator:
            validator.run(state, scratch, is_last=is_resumed)
        for record in (marker.record, resumed.record)[: 1 + is_resumed]:
            record.calibration, record.validation = scratch.calibration, scratch.validation
        if job.placement.host.index == 0:
            checkpoints.write_marker(marker)
