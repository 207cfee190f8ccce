"""Cross-validation: one ordinary run a fold, and their test records pooled."""

from __future__ import annotations

import copy
import csv
import dataclasses
import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from towers.config.resolution import ModelLike, default_model_dir, model_for, new_job, stored_job
from towers.config.settings import Layer, Settings
from towers.data.io import storage
from towers.data.io.options import Reading
from towers.data.io.writing import created, csv_heading, csv_line
from towers.data.layouts import data_name
from towers.data.source import KIND_NAME
from towers.data.splits.drawing import make_folds, take_fold
from towers.data.splits.folds import read_folds
from towers.data.splits.pooling import pooled
from towers.errors import UserError
from towers.inference.evaluator import Evaluation, evaluate_source
from towers.inference.pooling import bootstrap_interval, pool
from towers.inference.predictor import predictor_for
from towers.inference.scored_data import seen_in, without
from towers.inference.scoring import restored
from towers.internals.console import log
from towers.model import Model
from towers.runs import documents, inputs
from towers.runs.facts import DataFacts
from towers.runs.folder import RunFolder
from towers.runs.job import Job
from towers.tasks.base import Metrics
from towers.tasks.defect.guard.limits import CAUSE
from towers.training.chosen_hooks import HooksLike, made_hooks
from towers.training.hook import AnyHook, Hook
from towers.training.stages import Commands, train_job

_UNLISTED = ("index", CAUSE, KIND_NAME)  # Programs read the table's columns by their place.


def cross_validate(
    given: Sequence[Layer],
    count: int,
    commands: Commands,
    hooks: HooksLike = (),
    model: ModelLike = None,
    data: Any = None,
) -> Metrics:
    """`count` folds are made, grouped and stratified, unless the settings name a folds file."""
    folds_file = next((f for layer in given[::-1] if (f := layer.run.get("folds_file"))), None)
    settings, instance = model_for(model, [*given, Layer({"folds_file": None, "fold": None})])
    reading = inputs.reading_of(instance, settings, _facts_of_first_fold(settings))
    whole = inputs.read_data(instance, settings.data_dir, data, reading=reading)
    if whole.train.is_stream:
        raise UserError(
            "A streamed tf.data.Dataset has no folds. Give one that is finite and fixed."
        )
    start = model.initial_weights() if isinstance(model, Model) else {}
    root = settings.model_dir or default_model_dir(settings, whole.name) + "-crossval"
    if not folds_file:
        folds_file = _write_folds(root, make_folds(whole, count, settings.seed_of_splits), reading)

    listed = read_folds(folds_file, reading)
    for fold in (numbers := sorted(set(listed.values()))):
        if not RunFolder(_fold_dir(root, fold)).has_progress:
            take_fold(pooled(whole), listed, fold, [])  # An empty one is refused before any trains.

    folds, evaluations, calibrations, groups, samples, notes = [], [], [], [], [], []
    features = None
    for fold in numbers:
        log.info(f"\nFold {fold}")
        model_dir = _fold_dir(root, fold)
        own = Layer({"model_dir": model_dir, "folds_file": folds_file, "fold": fold})
        job, dataset = new_job(model, [*given, own], None if data is None else whole)
        features = features or job.new_feature_store()  # The folds share most of their pictures.
        train_job(dataclasses.replace(job, features=features), dataset, _fresh(hooks), commands)
        if start:  # A Keras model has taken the trained weights, and the next fold must not.
            job.model.on_trained(start)
        # Scored as `evaluate` scores it by default: in float32, whatever training used.
        hardware = {"num_gpus": job.settings.num_gpus, "device": job.settings.device}
        job, test = stored_job(model_dir, model, hardware), dataset.splits["test"]
        job = dataclasses.replace(job, features=features)
        dataset, test = without(seen_in(job, test, dataset), dataset, test, "test")
        with restored(job) as (engine, marker):
            evaluations.append(evaluate_source(predictor_for(job, engine, {}), test))
            notes += [*dataset.notes, *engine.graph.notices]
        calibrations.append(marker.record.calibration | job.set_by_hand)
        folds.append({"fold": fold, **_figures(job, evaluations[-1], calibrations[-1])})
        groups += test.groups
        samples += [(name, fold) for name in test.names]

    evaluation, calibration = pool(evaluations, calibrations)
    figures, key = _figures(job, evaluation, calibration), job.task.key_metric
    notes += figures.pop("warnings", ())
    interval = bootstrap_interval(
        lambda rows: _resampled(job, evaluation, rows).get(key), groups, settings.seed
    )
    each = [fold[key] for fold in folds if fold.get(key) is not None]
    return {
        "model_dir": root,
        "table": _write_table(root, samples, evaluation),
        "synthetic": whole.synthetic,
        "folds": folds,
        "key_metric": key,
        **figures,
        "interval_95": {key: interval},
        "mean_of_folds": {key: float(np.mean(each)) if each else None},
        "notes": list(dict.fromkeys(notes)),
    }


def _facts_of_first_fold(settings: Settings) -> DataFacts | None:
    """Folds that have begun go on reading their data as they did."""
    name = data_name(os.path.expanduser(settings.data_dir or "synthetic"))
    root = settings.model_dir or default_model_dir(settings, name) + "-crossval"
    folder = RunFolder(_fold_dir(root, 0))
    return folder.facts() if folder.has_progress else None


def _fresh(hooks: HooksLike) -> list[AnyHook]:
    """No fold may begin with what a hook has kept from the one before."""
    return [copy.deepcopy(h) if isinstance(h, Hook) and h.state() else h for h in made_hooks(hooks)]


def _figures(job: Job, evaluation: Evaluation, calibration: Metrics) -> Metrics:
    figures = evaluation.figures(job.task, calibration, job.facts.class_names)
    # What is fitted for each fold, such as a threshold, has no one pooled value.
    return {name: v for name, v in figures.items() if not isinstance(v, np.ndarray)}


def _resampled(job: Job, evaluation: Evaluation, rows: np.ndarray) -> Metrics:
    records = {name: values[rows] for name, values in evaluation.records.items()}
    return _figures(job, dataclasses.replace(evaluation, records=records, means={}, totals={}), {})


def _write_folds(root: str, folds: dict[str, int], reading: Reading) -> str:
    text = io.StringIO()
    text.write("\N{BYTE ORDER MARK}" if reading.encoding else "")  # Or --encoding would apply.
    csv.writer(text).writerows([("group", "fold"), *folds.items()])
    path = os.path.join(root, "folds.csv")
    earlier = read_folds(path) if storage.exists(path) else {}
    runs = [RunFolder(_fold_dir(root, fold)) for fold in set(folds.values())]
    runs = [run for run in runs if run.has_progress]
    # Each run compares the data and its fold with the split that it stores, and names what differs.
    is_checked = bool(runs) and all(run.split() for run in runs)
    has_other_groups = earlier.keys() != folds.keys() and {*earlier.values()} == {*folds.values()}
    if earlier == folds or (is_checked and has_other_groups):
        return path
    if runs and (earlier or not is_checked):
        raise UserError(
            f"{root} holds folds of other data, or of another --seed, --split_seed or --folds. "
            "Give another --model_dir."
        )
    with documents.writing(root):
        storage.make_folder(root)
    documents.write_text(path, text.getvalue())
    return path


def _fold_dir(root: str, fold: int) -> str:
    return os.path.join(root, f"fold-{fold}")


def _write_table(root: str, samples: Sequence[tuple[str, int]], evaluation: Evaluation) -> str:
    """Each sample's test result, to look up which ones went wrong."""
    listed = (k for k, v in evaluation.records.items() if v.ndim == 1 and k not in _UNLISTED)
    records = {name: evaluation.records[name].tolist() for name in listed}
    with created(path := os.path.join(root, "samples.csv")) as file:
        file.write(csv_heading(["sample", "fold", *records]))
        for sample, *cells in zip(samples, *records.values(), strict=True):
            file.write(csv_line([*sample, *cells]))
    return path
