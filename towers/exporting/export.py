"""Exports a run: builds its network, writes a draft, checks that, and only then publishes it."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from towers.config.fields import refuse_unknown
from towers.config.model_classes import short_name
from towers.config.resolution import ModelLike, stored_job
from towers.config.settings import DECISION
from towers.convolution.routes import plain_convolutions, routed_convolutions
from towers.data.io import storage
from towers.data.rows import concatenated
from towers.data.source import Source
from towers.engine.variables import checksum
from towers.errors import UserError
from towers.exporting import probes, saved_model, versions
from towers.exporting.buckets import export_folder
from towers.exporting.pipeline import ORIGINAL_SIZE, Pipeline
from towers.exporting.saved_model import Arrays, quiet
from towers.inference.predictor import predictor_for
from towers.inference.scoring import restored
from towers.runs.inputs import is_path
from towers.runs.job import Job
from towers.runs.readiness import doubts_about, refuse_unless_ready
from towers.tasks.scores import flagged_at

if TYPE_CHECKING:
    from towers.exporting.reduced_precision import PrecisionTrial


def export_run(
    model_dir: str | None,
    export_dir: str,
    *,
    model: ModelLike = None,
    checkpoint: str = "best",
    format: str = "savedmodel",
    optimize_for: str = "cpu",
    precision: str = "float32",
    data: Any = None,
    once: bool = False,
    force: bool = False,
    **decision: Any,
) -> dict[str, Any]:
    """Write the next version in `export_dir`. Returns what `--json` prints.

    With `once`, what that folder has had before is not written again, and the result is empty.
    """
    refuse_unknown([format], versions.MODEL_FILES, "format")
    refuse_unknown([optimize_for], ("cpu", "gpu"), "device to optimize for")
    refuse_unknown([precision], ("float32", "bfloat16"), "precision")
    if (is_reduced := precision != "float32") and format != "onnx":
        raise UserError("--precision is for ONNX, which OpenVINO then runs. Add --format onnx.")
    if format == "onnx":
        importlib.import_module("towers.exporting.onnx_model")  # A missing extra is told at once.
    refuse_unknown(decision, DECISION, "setting for an export")
    job = _probing_job(model_dir, model, decision | ({"data_dir": data} if is_path(data) else {}))
    tried_on = None
    if is_reduced:
        from towers.exporting import in_openvino, reduced_precision

        in_openvino.load_openvino(in_bfloat16=True)
        tried_on = reduced_precision.validation_pictures(job, None if is_path(data) else data)
    with export_folder(export_dir, format) as folder:
        if model_dir is None:
            versions.refuse_other_run(folder, _name_of(job))
        written = _export(job, folder, checkpoint, format, optimize_for, once, force, tried_on)
    if written and storage.is_url(export_dir):
        written |= {
            "export_dir": export_dir,
            "path": os.path.join(export_dir, str(written["version"])),
        }
    return written


def _export(
    job: Job,
    folder: Path,
    checkpoint: str,
    format: str,
    optimize_for: str,
    once: bool,
    force: bool,
    tried_on: Source | None,
) -> dict[str, Any]:
    given = probes.Probes(job)
    with restored(job, checkpoint) as (engine, marker):
        if not force:
            refuse_unless_ready(job, marker)
        calibration = job.calibration(marker)
        notes = [
            *doubts_about(job, marker),
            *engine.graph.notices,
            *calibration.pop("warnings", ()),
        ]
        expected = list(predictor_for(job, engine, calibration, outputs=True).run(given))
        weights = engine.graph.variables.read(engine.session, engine.graph.model_variables)
        trial = None
        if tried_on:
            from towers.exporting.reduced_precision import PrecisionTrial

            backbones = engine.graph.towers[0].context.pretrained_scopes
            trial = PrecisionTrial(
                predictor_for(job, engine, {}), tried_on, marker.record, backbones
            )
    is_plain = format == "onnx" or optimize_for == "gpu"
    routes = plain_convolutions() if is_plain else contextlib.nullcontext()
    with quiet(), routed_convolutions(portable=True), routes:
        pipeline = Pipeline(job, engine.graph.plan, calibration, given.get(0), weights, bool(trial))
    takes_files = bool(given.files and pipeline.takes_pictures)
    manifest = versions.Manifest(
        model=short_name(job.settings.model),
        run=_name_of(job),
        stage=marker.stage,
        step=marker.record.step,
        checksum=checksum(weights),
        outputs=pipeline.outputs,
        labels=job.facts.class_names,
        palette=list(map(list, job.facts.palette)),
        calibration=calibration,
        preprocessing=_preprocessing(job) if takes_files else None,
        value_range=job.facts.value_range,
        validation_scores=_validation_scores(job, marker.record.scores),
        stored_white=job.facts.conventions.stored_white,
        **job.task.about_outputs(pipeline.network.outputs, job.facts),
    )
    if once and versions.was_published(folder, manifest):
        return {}
    notes += versions.check_successor(folder, manifest)
    with quiet(), versions.draft_in(folder) as draft:
        rows = _inputs(pipeline, given, expected[0].batch)
        wanted = concatenated([each.predictions for each in expected])
        if format == "onnx":
            difference, manifest, said = _as_onnx(draft, pipeline, manifest, rows, wanted, trial)
            notes += said
        else:
            results = _as_saved_model(draft, pipeline, manifest, rows, given.files)
            difference = max(probes.check_agreement(wanted, each) for each in results)
        manifest.write(draft)
        version = versions.publish(draft)
    return {
        "model_dir": job.folder.path,
        "export_dir": str(folder),
        "path": str(version),
        "version": int(version.name),
        "format": format,
        **manifest.as_json(),
        "difference": difference,
        "notes": [*notes, *_limits(job, pipeline, takes_files)],
    }


def _validation_scores(job: Job, stored: dict[str, list[float]]) -> dict[str, list[float]]:
    """By the verdicts that they get at the export's threshold."""
    threshold = job.settings.threshold
    if not stored or threshold in (None, job.folder.settings().run.get("threshold")):
        return stored
    scores = np.sort([*stored["good"], *stored["defective"]])
    is_flagged = flagged_at(scores, threshold)
    return stored | {"good": scores[~is_flagged].tolist(), "defective": scores[is_flagged].tolist()}


def _name_of(job: Job) -> str:
    return os.path.basename(os.path.normpath(job.folder.path))


def _probing_job(model_dir: str | None, model: ModelLike, decision: dict[str, Any]) -> Job:
    """On the CPU, whose float32 is exact enough to compare with, and with a batch of the probes."""
    job = stored_job(
        model_dir, model, {"device": "cpu", "accumulate": 1, "shards": None, **decision}
    )
    stages = {k: dataclasses.replace(v, batch_size=probes.COUNT) for k, v in job.stages.items()}
    return dataclasses.replace(job, stages=stages)


def _inputs(pipeline: Pipeline, given: probes.Probes, prepared: Arrays) -> list[Arrays]:
    """Returns a batch of one for each probe, with its picture as a camera gives it."""
    specs = {name: spec for name, spec in pipeline.specs().items() if name != ORIGINAL_SIZE}
    rows: list[Arrays] = []
    for index in range(probes.COUNT):
        own = {"image": given.pictures[index]} if pipeline.takes_pictures else {}
        if not own and "image" in specs and (span := pipeline.pixel_scale.value_range):
            own = {"image": span[0] + (span[1] - span[0]) * prepared["image"][index]}
        values = {name: own[name] if name in own else prepared[name][index] for name in specs}
        rows.append(
            {n: np.asarray([values[n]], spec.dtype.as_numpy_dtype) for n, spec in specs.items()}
        )
    return rows


def _preprocessing(job: Job) -> dict[str, Any]:
    """Describes the input, for those who resize a picture themselves."""
    (height, width, channels), values = job.facts.inputs["image"].shape, job.facts.pixel_scale
    steps: dict[str, Any] = {
        "height": height,
        "width": width,
        "channels": channels,
        "decode": f"{8 if values.takes_bytes else 16} bits a channel, without alpha, upright",
        "colour": "RGB" if channels == 3 else "grey, 0.299 R + 0.587 G + 0.114 B, rounded",
        "resize": "in float32, shrink by area, then enlarge bilinearly, then round; no cropping",
        "scale": "none; feed uint8 as [batch, height, width, channels]",
    }
    if job.settings.tile:
        steps["height"], steps["width"] = job.facts.typical_size
        steps["resize"] = "none; any size is taken, and this one is typical"
    if job.settings.scale:
        steps["factor"] = job.settings.scale
        steps["fit"] = (
            "resize both sides by the factor, or by less if they would not fit, rounding halves "
            "up; then mirror down and to the right, up to the height and width, and pass "
            "original_size"
        )
    if values.value_range:
        steps["value_range"] = list(values.value_range)
        steps["scale"] = "none; feed the file's own values as float32, and skip all rounding above"
    return steps


def _as_saved_model(
    draft: Path,
    pipeline: Pipeline,
    manifest: versions.Manifest,
    rows: list[Arrays],
    files: list[bytes],
) -> Iterator[Arrays]:
    try:
        saved_model.write_saved_model(draft, pipeline, bool(manifest.preprocessing))
    except tf.errors.OpError as error:
        raise OSError(error.message.splitlines()[0]) from None
    loaded = saved_model.LoadedModel(draft, use_gpu=False)
    signature = saved_model.PICTURE if pipeline.takes_pictures else saved_model.TENSOR
    yield concatenated([loaded.run(signature, row) for row in rows])
    if manifest.preprocessing:
        others = concatenated(
            [{name: row[name] for name in row if name != "image"} for row in rows]
        )
        yield loaded.run(
            saved_model.DEFAULT, {**others, saved_model.IMAGE_BYTES: np.array(files, object)}
        )


def _as_onnx(
    draft: Path,
    pipeline: Pipeline,
    manifest: versions.Manifest,
    rows: list[Arrays],
    wanted: Arrays,
    trial: PrecisionTrial | None,
) -> tuple[float, versions.Manifest, list[str]]:
    """Returns its difference in float32, the manifest that it has come to, and notes."""
    from towers.exporting.onnx_model import converted, write_onnx
    from towers.exporting.onnx_runtimes import runner
    from towers.exporting.reduced_precision import closed

    model, notes = converted(pipeline), []
    run = runner(closed(model, manifest.calibration["threshold"]) if trial else model)
    difference = probes.check_agreement(wanted, concatenated(list(map(run, rows))))
    if trial:
        model, manifest, note = trial.settle(model, manifest)
        notes.append(note)
    write_onnx(draft, model, manifest)
    return difference, manifest, notes


def _limits(job: Job, pipeline: Pipeline, takes_files: bool) -> Iterator[str]:
    if pipeline.network.batch:
        yield "The model needs a fixed batch size, so the export computes one sample at a time."
    if "image" in pipeline.network.inputs and not takes_files:
        yield (
            "The export takes tensors and no files, since the model's images are not 8-bit grey "
            "or RGB, or its task prepares them in its own way."
        )
    if job.facts.synthetic:
        yield "The run was trained on synthetic data."
