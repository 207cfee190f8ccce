"""Evaluates a stored run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from towers.console import log
from towers.data.from_python import as_source
from towers.data.reading import storage
from towers.data.scaling import scaled
from towers.data.source import Dataset, Source
from towers.data.splits import image_keys, pooled
from towers.engine.sessions import PredictEngine
from towers.errors import UserError
from towers.evaluation.evaluator import Evaluation, evaluate_source
from towers.fields import refuse_unknown
from towers.runs import inputs
from towers.runs.checkpoints import Marker
from towers.runs.failures import explained
from towers.runs.job import Job
from towers.runs.sizing import misfit_notes
from towers.runs.splitting import for_scoring
from towers.tasks.base import Figures

CHECKPOINTS = ("best", "last")


@dataclasses.dataclass(frozen=True)
class Scored:
    """A split's figures with all that led to them, and the engine, still open."""

    figures: Figures
    evaluation: Evaluation
    dataset: Dataset
    source: Source
    marker: Marker
    engine: PredictEngine


@contextlib.contextmanager
def restored(job: Job, checkpoint: str = "best") -> Iterator[tuple[PredictEngine, Marker]]:
    """An engine for the stage that was trained last, with that stage's weights."""
    refuse_unknown([checkpoint], CHECKPOINTS, "checkpoint")
    marker, state = job.folder.checkpoints.load(best=checkpoint == "best")
    refuse_unknown([marker.stage], job.stages, "stage")
    for name, record in marker.stages.items():
        if record.stale:
            log.warning(f"Stage {name} is stale: an earlier stage has trained since. Run it again.")
    if marker.record.diverged:
        log.warning(f"Stage {marker.stage} diverged, so these weights are probably useless.")
    stage = job.stages[marker.stage]
    # A pass of training fits in memory, so it is the batch here.
    stage = dataclasses.replace(stage, batch_size=-(-stage.batch_size // job.settings.accumulate))
    plan = dataclasses.replace(job.plan(stage, marker=marker), accumulate=1)
    with explained(job.placement), PredictEngine(plan) as engine:
        engine.load(state)
        yield engine, marker


def evaluate_job(job: Job, data: Any, split: str | None, checkpoint: str) -> Figures:
    with scored(job, data, split, checkpoint) as result:
        return result.figures


@contextlib.contextmanager
def scored(job: Job, data: Any, split: str | None, checkpoint: str) -> Iterator[Scored]:
    dataset, split, source = _data_to_score(job, data, split)
    with restored(job, checkpoint) as (engine, marker):
        evaluation = evaluate_source(engine, job.task, job.loader(source), job.framing)
        record, notices = marker.record, engine.graph.notices
        calibration = record.calibration | job.set_by_hand
        figures = evaluation.figures(job.task, calibration, job.facts.class_names)
        notes = [*dataset.notes, *notices, *figures.pop("warnings", ())]
        if shape := job.facts.image_shape:
            sizes = {n: size for i, n in enumerate(source.names) if (size := source.known(i).size)}
            notes += misfit_notes(sizes, shape[:2], job.framing)
        if split == "val" and (record.calibration or (checkpoint == "best" and record.best_step)):
            notes.append("This split also chose the checkpoint or threshold, which flatters it.")
        if split == "train" or (split == "all" and data is None and _on_its_own_data(job)):
            notes.append("Training saw samples of this split, which flatters it.")
        elif split != "val" and (seen := _count_seen(job, source)):
            notes.append(
                f"Training or validation saw {seen} of these {len(source)} images, which flatters "
                "the figures."
            )
        about = {
            "model_dir": job.folder.path,
            "stage": marker.stage,
            "step": record.step,
            "data": dataset.name,
            "synthetic": dataset.synthetic,
            "split": split,
        }
        figures = {**about, **figures, "notes": notes}
        yield Scored(figures, evaluation, dataset, source, marker, engine)


def _count_seen(job: Job, source: Source) -> int:
    seen = job.folder.seen_images()
    return sum(key in seen for key in image_keys(source))


def _on_its_own_data(job: Job) -> bool:
    given = job.settings.data_dir
    return job.folder.settings().run.get("data_dir") == (given and storage.absolute(given))


def _data_to_score(job: Job, data: Any, split: str | None) -> tuple[Dataset, str, Source]:
    if data is not None and not isinstance(data, Dataset):
        source = as_source(data)
        dataset = Dataset(train=source, class_names=tuple(job.facts.class_names), name="arrays")
        job.task.check_data(dataset)
        return dataset, "all", source
    if data is None and job.facts.from_python and not job.settings.data_dir:
        raise UserError(
            f"{job.folder.path} was trained on data from Python. Pass --data_dir, or call "
            "towers.evaluate(model_dir, data)."
        )
    dataset = _read_again(job, data)
    if split == "all":
        dataset = scaled(dataset, job.facts.pixel_scale, is_own=False)
    else:
        is_in_place = data is None and _on_its_own_data(job)
        dataset = for_scoring(dataset, job.settings, job.folder, data is not None, is_in_place)
    split = split or next((name for name in ("test", "val") if name in dataset.splits), "all")
    refuse_unknown([split], [*dataset.splits, "all"], "split")
    return dataset, split, pooled(dataset) if split == "all" else dataset.splits[split]


def _read_again(job: Job, data: Dataset | None) -> Dataset:
    """The run's data, or other data with the run's class indices."""
    path, trained_on = job.settings.data_dir, job.facts.class_names
    if data is None and path and _on_its_own_data(job) and not storage.exists(path):
        raise UserError(f"The run's data is no longer at {path}. Pass its place as --data_dir.")
    classes = () if job.facts.from_python else trained_on
    reading = inputs.reading_of(job.model, job.settings, job.facts)
    dataset = inputs.read_data(job.model, path, data, classes=classes, reading=reading)
    if classes and list(dataset.class_names) != trained_on:
        raise UserError(
            f"The data's classes are {list(dataset.class_names)}, but the run was trained on "
            f"{trained_on}. Give the same classes in the same order."
        )
    return dataset
