"""Evaluation during training: figures, calibration, pictures, and which checkpoint is best."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np

from towers.data.feeding.sampler import evenly_spaced
from towers.data.source import Dataset, Subset
from towers.data.splits.held_out import for_validation
from towers.engine.sessions import PredictEngine
from towers.engine.variables import State
from towers.inference.evaluator import evaluate_source
from towers.inference.predictor import predictor_for
from towers.internals.console import log
from towers.internals.plain import plain
from towers.runs.checkpoints import CALIBRATED_ON, Metadata, StageRecord
from towers.runs.job import Job
from towers.runs.training_state import TrainingState
from towers.stage import Stage
from towers.training.hook import Hook, Step

_PICTURES, _ON_THE_WAY, _MOST_DOUBTFUL = 4, 48, 50
_OF_VALIDATION = ("validation", "calibration", "earlier_calibrations", "scores", "doubtful")


class Validator:
    """With nothing to validate on it only draws, from a few training samples."""

    def __init__(self, job: Job, stage: Stage, dataset: Dataset, marker: Metadata) -> None:
        self.task, self._dataset = job.task, dataset
        self._target_recall = job.settings.target_recall
        source = for_validation(dataset)
        self._validates, source = source is not None, source or dataset.train
        earlier = [each.name for each in job.running_stages()[:-1]]
        # Then a later stage sets the threshold, and a sample is enough to show the progress.
        self._is_on_the_way = job.model.holds_out and stage.name in earlier
        if self._is_on_the_way:
            by_label = np.argsort(source.labels, kind="stable")
            source = Subset(source, by_label[evenly_spaced(len(source), _ON_THE_WAY)])
        by_label = np.argsort(-source.labels, kind="stable")  # Defects first.
        rarest = np.unique(source.labels, return_counts=True)[1].min()
        # A handful of defects would pick a checkpoint by chance, often an undertrained one.
        self.is_too_small_to_rank = rarest < job.task.least_to_rank
        self._drawn = [*by_label[: _PICTURES - 1], by_label[-1]]
        if not self._validates:
            source, self._drawn = Subset(source, self._drawn), list(range(len(self._drawn)))
        self._source, self._by_hand = source, job.set_by_hand
        job.loader(source)  # Refuses samples that do not fit, before any step.
        # In float32, like every later command that applies the threshold fitted here.
        plan = job.plan(stage, marker=marker)
        self._engine = PredictEngine(dataclasses.replace(plan, precision="float32"))
        self.awaits_whole_images = bool(stage.window and stage.whole_share)
        self._predictor = predictor_for(job, self._engine, {})

    def close(self) -> None:
        self._engine.close()

    def run(
        self, state: Mapping[str, np.ndarray], record: StageRecord, is_last: bool
    ) -> list[np.ndarray]:
        """Write the figures and the calibration into `record`, and return the pictures."""
        task = self.task
        self._engine.load(state)
        evaluation = evaluate_source(self._predictor, self._source, self._drawn)
        record.evaluation_failed = not math.isfinite(evaluation.means["loss"])
        if record.evaluation_failed:
            log.warning(f"Evaluation at step {record.step} gave a loss that is not finite.")
            record.validation, record.calibration = {}, {}
            return []
        calibration = (
            task.calibrate(evaluation.records, self._target_recall) if self._validates else {}
        )
        figures = evaluation.figures(task, calibration | self._by_hand, self._dataset.class_names)
        # Early in a stage, poor figures are no cause for a warning.
        warnings = [*calibration.pop("warnings", ()), *figures.pop("warnings", ())]
        if calibration:
            warnings += task.warnings_on(evaluation.records, calibration, self._source.names)
        for warning in dict.fromkeys(warnings) if is_last and not self._is_on_the_way else ():
            log.warning(warning)
        if self._validates:
            if CALIBRATED_ON in record.calibration:
                log.warning("Training replaces the threshold of towers calibrate. Repeat that.")
            record.set_calibration(plain(calibration))
            in_use, classes = calibration | self._by_hand, self._dataset.class_names
            record.scores = evaluation.sampled_scores(task, in_use, classes)
            doubtful = task.doubtful_labels(evaluation.records, in_use, self._source.groups)
            record.doubtful = [self._source.names[row] for row in doubtful[:_MOST_DOUBTFUL]]
            record.validation = {
                name: value
                for name, value in plain(figures).items()
                if not isinstance(value, list | tuple)
                and not (isinstance(value, float) and not math.isfinite(value))
            }
        panels = (task.panels(*example, self._dataset) for example in evaluation.examples.values())
        return [np.concatenate(parts, axis=1) for parts in panels if parts]


class Validation(Hook):
    """Evaluates every `every` steps, by default four times a stage, and tells the later hooks."""

    def __init__(
        self,
        validator: Validator,
        state: Callable[[], State],
        progress: TrainingState,
        every: int | None,
        patience: int | None,
    ) -> None:
        self._validator, self._state, self._progress = validator, state, progress
        self._every, self._patience = every or -(-progress.last_step // 4), patience

    def __call__(self, step: Step) -> Step:
        if step.step != step.last_step and step.step % self._every:
            return step
        pictures = self.evaluate()
        figures = self._progress.record.validation or None
        return dataclasses.replace(step, validation=figures, pictures=pictures, is_logged=True)

    def evaluate(self) -> list[np.ndarray]:
        validator, record = self._validator, self._progress.record
        record.owes_evaluation, task = True, validator.task
        pictures = validator.run(self._state(), record, record.step == self._progress.last_step)
        record.owes_evaluation = False
        if (value := record.validation.get(task.key_metric)) is not None:
            self._progress.rank(
                value,
                1 if task.maximize else -1,
                keeps=validator.is_too_small_to_rank and not self._patience,
                waits=validator.awaits_whole_images,
                patience=self._patience,
            )
        return pictures


def catch_up(job: Job, dataset: Dataset, progress: TrainingState, log_lines: int) -> None:
    """Take the evaluation that the run's data vanished in, and save its result."""
    stage, settings = job.stages[progress.marker.stage], job.settings
    progress.begin(stage, max(progress.record.goal or progress.record.length, progress.record.step))
    with contextlib.closing(Validator(job, stage, dataset, progress.marker)) as validator:
        Validation(validator, lambda: progress.state, progress, None, settings.patience).evaluate()
    progress.save(progress.state, log_lines, settings.keep_checkpoints)


def recalibrate(job: Job, dataset: Dataset, resumed: Metadata) -> None:
    """Fit each kept checkpoint's calibration again, as for a new --target_recall."""
    checkpoints = job.folder.checkpoints
    for marker, state in checkpoints.load_all():
        if not marker.record.calibration:
            continue
        record, is_resumed = marker.record, marker.number == resumed.number
        with contextlib.closing(
            Validator(job, job.stages[marker.stage], dataset, marker)
        ) as validator:
            validator.run(state, record, is_last=is_resumed)
        if is_resumed:
            vars(resumed.record).update({name: getattr(record, name) for name in _OF_VALIDATION})
        if job.placement.host.index == 0:
            checkpoints.write_marker(marker)
