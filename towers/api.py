"""Training, evaluation and prediction from Python. Keywords are the command line's flags."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from towers.fields import refuse_unknown
from towers.reporting.report import report_on_job
from towers.runs.inputs import is_path
from towers.runs.job import ModelLike, given_layers, new_job, stored_job
from towers.runs.loading import refuse_work_on_import
from towers.runs.predicting import predict_job
from towers.runs.scoring import evaluate_job
from towers.runs.settings import EVALUATION, HARDWARE
from towers.training.hook import AnyHook
from towers.training.stages import Commands, train_job


def train(
    model: ModelLike = None,
    data: Any = None,
    *,
    val_data: Any = None,
    hooks: AnyHook | Sequence[AnyHook] = (),
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train a model, or resume its run. Returns the run's folder and a summary of each stage.

    `model` is a name as for `--model`, a Model, or a Model's class. `data` is a path,
    (inputs, labels), a dictionary of arrays, a Source or a Dataset. Each hook is called after
    every step, and stops the run by returning True.
    """
    refuse_work_on_import()
    if is_path(data):
        settings["data_dir"], data = data, None
    job, dataset = new_job(model, given_layers(model, config, settings), data, val_data)
    return train_job(job, dataset, [hooks] if callable(hooks) else hooks, Commands())


def evaluate(
    model_dir: str | os.PathLike[str] | None = None,
    data: Any = None,
    *,
    model: ModelLike = None,
    split: str | None = None,
    checkpoint: str = "best",
    report: bool | str | os.PathLike[str] = False,
    **settings: Any,
) -> dict[str, Any]:
    """Score a run on a split of its data, or on `data`. Returns what `--json` prints.

    `model` is needed only if the run's model cannot be imported, as from a notebook. `report` names
    an HTML page to write; True puts report.html into the run's folder.
    """
    refuse_work_on_import()
    refuse_unknown(settings, EVALUATION, "setting for evaluation")
    if is_path(data):
        settings["data_dir"], data = data, None
    job = stored_job(model_dir, model, settings)
    if not report:
        return evaluate_job(job, data, split, checkpoint)
    path = job.folder.path if isinstance(report, bool) else report
    return report_on_job(job, data, split, checkpoint, path)


def predict(
    model_dir: str | os.PathLike[str] | None = None,
    images: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    *,
    output_dir: str | os.PathLike[str] | None = None,
    model: ModelLike = None,
    checkpoint: str = "best",
    **settings: Any,
) -> dict[str, Any]:
    """Score image files, or folders or zips of them, into `output_dir`.

    Returns what `--json` prints. Its "failed" lists the files that could not be scored.
    """
    refuse_work_on_import()
    refuse_unknown(settings, ("data_dir", "batch_size", *HARDWARE), "setting for prediction")
    paths = [images] if isinstance(images, str | os.PathLike) else list(images)
    if data_dir := settings.pop("data_dir", None):
        paths.append(data_dir)
    job = stored_job(model_dir, model, settings)
    return predict_job(job, paths, os.fspath(output_dir) if output_dir else None, checkpoint)
