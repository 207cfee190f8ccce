"""The commands as functions. Keywords are the command line's flags."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import tensorflow as tf

from towers.config.fields import refuse_unknown
from towers.config.references import refuse_work_on_import
from towers.config.resolution import ModelLike, given_layers, new_job, stored_job
from towers.config.settings import AIMS, CALIBRATION, EVALUATION, PREDICTION
from towers.errors import UserError
from towers.exporting.export import export_run
from towers.exporting.loaded_export import LoadedExport
from towers.inference.calibrating import calibrate_job
from towers.inference.comparing import compare_runs
from towers.inference.loaded_run import LoadedRun
from towers.inference.predicting import predict_job
from towers.inference.scoring import evaluate_job
from towers.internals.user_frames import users_frames_first
from towers.reporting.report import report_on_job
from towers.runs.folder import RunFolder
from towers.runs.inputs import is_path
from towers.training.chosen_hooks import HooksLike
from towers.training.crossval import cross_validate
from towers.training.stages import Commands, train_job


@users_frames_first
def train(
    model: ModelLike = None,
    data: Any = None,
    *,
    val_data: Any = None,
    hooks: HooksLike = (),
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train a model, or resume its run. Returns the run's folder and a summary of each stage.

    `model` is a name as for `--model`, a Model, or a Model's class. `data` is a path,
    (inputs, labels), a dictionary of arrays, anything with a length whose items are samples, a
    tf.data.Dataset, a Source or a Dataset. Each hook is called after every step, and stops the
    run by returning True.
    """
    refuse_work_on_import()
    if is_path(data):
        settings["data_dir"], data = data, None
    job, dataset = new_job(model, given_layers(model, config, settings), data, val_data)
    return train_job(job, dataset, hooks, Commands())


@users_frames_first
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


@users_frames_first
def predict(
    model_dir: str | os.PathLike[str] | None = None,
    images: Any = (),
    *,
    output_dir: str | os.PathLike[str] | None = None,
    annotations: str | None = None,
    model: ModelLike = None,
    checkpoint: str = "best",
    **settings: Any,
) -> dict[str, Any]:
    """Score image files, or folders or zips of them, into `output_dir`.

    Returns what `--json` prints. Its "failed" lists the files that could not be scored.
    Given arrays, or other data as for `train`, it writes nothing and returns arrays by name.
    """
    refuse_work_on_import()
    refuse_unknown(settings, ("data_dir", *PREDICTION), "setting for prediction")
    if isinstance(images, Iterator | Set):
        images = list(images)
    data_dir = settings.pop("data_dir", None)
    job = stored_job(model_dir, model, settings)
    takes_text = job.facts.image_shape is None and any(
        spec.dtype == "object" for spec in job.facts.inputs.values()
    )
    if (takes_text and not is_path(images)) or not _are_paths(images):
        if output_dir or data_dir or annotations:
            raise UserError(
                "Predictions on arrays are returned. Leave out output_dir, data_dir and "
                "annotations."
            )
        return LoadedRun.predict_once(job, checkpoint, images)
    paths = [images] if is_path(images) else list(images)
    paths += [data_dir] if data_dir else []
    folder = os.fspath(output_dir) if output_dir else None
    return predict_job(job, paths, folder, checkpoint, annotations)


@users_frames_first
def load(
    path: str | os.PathLike[str],
    *,
    model: ModelLike = None,
    checkpoint: str = "best",
    runtime: str | None = None,
    **settings: Any,
) -> LoadedRun | LoadedExport:
    """Load a run or an export once, for a loop of your own that calls its `predict(frames)`.

    An export is one version's folder, or the folder of versions, of which the newest is taken.
    `model`, `checkpoint` and `settings` are as for `predict`, and apply only to a run. An ONNX
    export's `runtime` is "onnxruntime" or "openvino".
    """
    refuse_work_on_import()
    refuse_unknown(settings, PREDICTION, "setting for prediction")
    if RunFolder(os.fspath(path)).is_run:
        if runtime:
            raise UserError("A runtime is for ONNX. Export the run with --format onnx.")
        alone = {"batch_size": settings.get("num_gpus", 1), "accumulate": 1, "shards": None}
        return LoadedRun(stored_job(path, model, alone | settings), checkpoint)
    if model or checkpoint != "best" or settings:
        raise UserError(
            f"{path} is no run folder. An export is as it was written: give only its path."
        )
    return LoadedExport(os.fspath(path), runtime)


@users_frames_first
def crossval(
    model: ModelLike = None,
    data: Any = None,
    *,
    folds: int | None = None,
    hooks: HooksLike = (),
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train and test on each of `folds` (3), or those of `folds_file`, and pool the scores."""
    refuse_work_on_import()
    if "fold" in settings or (folds is not None and "folds_file" in settings):
        raise UserError("crossval runs every fold: give folds or folds_file, and no fold.")
    if is_path(data):
        settings["data_dir"], data = data, None
    commands = Commands("the same towers.crossval call", 'that call with stage="{stage}"')
    layers = given_layers(model, config, settings)
    return cross_validate(layers, 3 if folds is None else folds, commands, hooks, model, data)


@users_frames_first
def compare(
    *runs: Any, split: str | None = None, csv: str | os.PathLike[str] | None = None, **data: Any
) -> dict[str, Any]:
    """Set runs side by side. Returns what `--json` prints, and writes a row a run to `csv`.

    With `data_dir`, all are scored on those of its pictures that none has seen.
    """
    refuse_work_on_import()
    paths = [os.fspath(path) for each in runs for path in ([each] if is_path(each) else each)]
    return compare_runs(paths, split, os.fspath(csv) if csv else None, **data)


@users_frames_first
def calibrate(
    model_dir: str | os.PathLike[str] | None,
    data: Any = None,
    *,
    model: ModelLike = None,
    checkpoint: str = "best",
    **settings: Any,
) -> dict[str, Any]:
    """Fit a run's threshold on newly labelled `data`, and store it. Returns what `--json` prints.

    Without `false_alarm_rate` or `target_recall`, it has the aim that training had.
    """
    refuse_work_on_import()
    refuse_unknown(settings, CALIBRATION, "setting for calibration")
    if is_path(data):
        settings["data_dir"], data = data, None
    if model_dir is None or (data is None and not settings.get("data_dir")):
        raise UserError("Name the run with --model_dir, and the new pictures with --data_dir.")
    if any(aim in settings for aim in AIMS):
        settings = dict.fromkeys(AIMS) | settings
    return calibrate_job(stored_job(model_dir, model, settings), data, checkpoint)


@users_frames_first
def export(
    model_dir: str | os.PathLike[str] | None,
    export_dir: str | os.PathLike[str],
    *,
    model: ModelLike = None,
    checkpoint: str = "best",
    format: str = "savedmodel",
    optimize_for: str = "cpu",
    precision: str = "float32",
    data: Any = None,
    threshold: float | None = None,
    min_area: int | None = None,
    pixel_size: float | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Write a run as the next version in `export_dir`. Returns what `--json` prints."""
    refuse_work_on_import()
    decision: dict[str, Any] = {
        "threshold": threshold,
        "min_area": min_area,
        "pixel_size": pixel_size,
    }
    return export_run(
        None if model_dir is None else os.fspath(model_dir),
        os.fspath(export_dir),
        model=model,
        checkpoint=checkpoint,
        format=format,
        optimize_for=optimize_for,
        precision=precision,
        data=data,
        force=force,
        **{name: value for name, value in decision.items() if value is not None},
    )


def _are_paths(images: Any) -> bool:
    is_list = isinstance(images, Iterable) and not isinstance(images, Mapping | tf.data.Dataset)
    return is_path(images) or (is_list and all(map(is_path, images)))
