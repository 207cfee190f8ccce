"""Evaluates a stored run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from towers.cluster.failures import explained
from towers.config.fields import refuse_unknown
from towers.data.source import Dataset, Source
from towers.engine.sessions import PredictEngine
from towers.inference.evaluator import Evaluation, evaluate_source
from towers.inference.predictor import Predictor, predictor_for
from towers.inference.scored_data import data_to_score
from towers.runs.checkpoints import Metadata
from towers.runs.job import Job
from towers.runs.probe import refuse_other_code
from towers.runs.readiness import doubts_about
from towers.tasks.base import Metrics

CHECKPOINTS = ("best", "last")


@dataclasses.dataclass(frozen=True)
class Scored:
    """A split's figures with all that led to them, and the predictor, still open."""

    figures: Metrics
    evaluation: Evaluation
    dataset: Dataset
    source: Source
    marker: Metadata
    predictor: Predictor


@contextlib.contextmanager
def restored(job: Job, checkpoint: str = "best") -> Iterator[tuple[PredictEngine, Metadata]]:
    """An engine for the stage that was trained last, with that stage's weights."""
    refuse_unknown([checkpoint], CHECKPOINTS, "checkpoint")
    marker, state = job.folder.checkpoints.load(best=checkpoint == "best")
    refuse_unknown([marker.stage], job.stages, "stage")
    refuse_other_code(job, marker, state, resumed=())
    stage = job.stages[marker.stage]
    # A pass of training fits in memory, so it is the batch here.
    stage = dataclasses.replace(stage, batch_size=-(-stage.batch_size // job.settings.accumulate))
    plan = dataclasses.replace(job.plan(stage, marker=marker), accumulate=1)
    with explained(job.placement), PredictEngine(plan) as engine:
        engine.load(state)
        yield engine, marker


def evaluate_job(job: Job, data: Any, split: str | None, checkpoint: str) -> Metrics:
    with scored(job, *data_to_score(job, data, split), checkpoint) as result:
        return result.figures


@contextlib.contextmanager
def scored(
    job: Job, dataset: Dataset, split: str, source: Source, checkpoint: str = "best"
) -> Iterator[Scored]:
    with restored(job, checkpoint) as (engine, marker):
        evaluation = evaluate_source(predictor := predictor_for(job, engine, {}), source)
        record, notices = marker.record, engine.graph.notices
        calibration = record.calibration | job.set_by_hand
        figures = evaluation.figures(job.task, calibration, job.facts.class_names)
        notes = [*dataset.notes, *doubts_about(job, marker), *notices, *figures.pop("warnings", ())]
        notes += job.task.warnings_on(evaluation.records, {}, source.names)
        if split == "val" and (record.calibration or (checkpoint == "best" and record.best_step)):
            notes.append("This split also chose the checkpoint or threshold, which flatters it.")
        about = {
            "model_dir": job.folder.path,
            "stage": marker.stage,
            "step": record.step,
            "data": dataset.name,
            "synthetic": dataset.synthetic,
            "split": split,
        }
        figures = {**about, **figures, "notes": notes}
        yield Scored(figures, evaluation, dataset, source, marker, predictor)
