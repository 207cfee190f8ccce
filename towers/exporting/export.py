"""Exports a run: builds its network, writes a draft, checks that, and only then publishes it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from towers.config.fields import refuse_unknown
from towers.config.model_classes import short_name
from towers.config.resolution import ModelLike, stored_job
from towers.config.settings import DECISION
from towers.convolution.routes import plain_convolutions, routed_convolutions
from towers.data.io import storage
from towers.data.source import Sample, Source
from towers.engine.graph import Plan
from towers.engine.sessions import PredictEngine
from towers.engine.variables import checksum
from towers.exporting import preprocessing, probes, saved_model, versions
from towers.exporting.buckets import export_folder
from towers.exporting.framing import framed_network
from towers.exporting.network import Network, build_network
from towers.exporting.saved_model import Arrays, quiet
from towers.exporting.value_range import with_value_range
from towers.inference.evaluator import check_predictions
from towers.inference.framing import rows_of, run_pictures
from towers.inference.outputs import output_arrays, output_tensors
from towers.inference.scoring import restored
from towers.runs.job import Job
from towers.runs.readiness import doubts_about, refuse_unless_ready
from towers.tasks.base import Tensors
from towers.tasks.defect.detection import DefectDetection
from towers.tasks.defect.guard.limits import CAUSE, CAUSES
from towers.tasks.defect.pictures import kinds_of
from towers.tasks.defect.region_ops import MOST_REGIONS


def export_run(
    model_dir: str | None,
    export_dir: str,
    *,
    model: ModelLike = None,
    checkpoint: str = "best",
    format: str = "savedmodel",
    optimize_for: str = "cpu",
    once: bool = False,
    force: bool = False,
    **decision: Any,
) -> dict[str, Any]:
    """Write the next version in `export_dir`. Returns what `--json` prints.

    With `once`, what that folder has had before is not written again, and the result is empty.
    """
    refuse_unknown([format], versions.MODEL_FILES, "format")
    refuse_unknown([optimize_for], ("cpu", "gpu"), "device to optimize for")
    if format == "onnx":
        importlib.import_module("towers.exporting.onnx_model")  # A missing extra is told at once.
    refuse_unknown(decision, DECISION, "setting for an export")
    job = _probing_job(model_dir, model, decision)
    with export_folder(export_dir, format) as folder:
        if model_dir is None:
            versions.refuse_other_run(folder, _name_of(job))
        written = _export(job, folder, checkpoint, format, optimize_for, once, force)
    if written and storage.is_url(export_dir):
        written |= {
            "export_dir": export_dir,
            "path": os.path.join(export_dir, str(written["version"])),
        }
    return written


def _export(
    job: Job, folder: Path, checkpoint: str, format: str, optimize_for: str, once: bool, force: bool
) -> dict[str, Any]:
    values = job.facts.checked_scale
    with restored(job, checkpoint) as (engine, marker):
        if not force:
            refuse_unless_ready(job, marker)
        plan, notices = engine.graph.plan, [*doubts_about(job, marker), *engine.graph.notices]
        check_predictions(engine.graph, job.task)
        weights = engine.graph.variables.read(engine.session, engine.graph.model_variables)
        given = probes.make_probes(
            plan.inputs, job.task, job.settings.scale, bool(job.settings.tile), values
        )
        given, predictions = _predicted(job, engine, given)
    calibration = job.calibration(marker)
    notes = [*notices, *calibration.pop("warnings", ())]
    expected = output_arrays(job, calibration, predictions)
    is_plain = format == "onnx" or optimize_for == "gpu"
    routes = plain_convolutions() if is_plain else contextlib.nullcontext()
    with quiet(), routed_convolutions(portable=True), routes:
        network = _network(job, plan, functools.partial(output_tensors, job, calibration))
        network = with_value_range(network, job.facts.pixel_scale.value_range)
    shape = job.facts.image_shape if given.files is not None and "image" in network.inputs else None
    manifest = versions.Manifest(
        model=short_name(job.settings.model),
        run=_name_of(job),
        stage=marker.stage,
        step=marker.record.step,
        checksum=checksum(weights),
        outputs=list(network.outputs),
        labels=job.facts.class_names,
        palette=job.facts.palette,
        calibration=calibration,
        preprocessing=_preprocessing(job, shape) if shape else None,
        regions=_about_regions(job, predictions[0]),
        unusable_causes=list(CAUSES) if CAUSE in network.outputs else None,
    )
    if once and versions.was_published(folder, manifest):
        return {}
    notes += versions.check_successor(folder, manifest)
    with quiet(), versions.draft_in(folder) as draft:
        results = _WRITERS[format](draft, network, weights, manifest, given.unscaled())
        difference = max(probes.check_agreement(expected, found) for found in results)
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
        "notes": [*notes, *_limits(job, network, manifest)],
    }


def _name_of(job: Job) -> str:
    return os.path.basename(os.path.normpath(job.folder.path))


def _probing_job(model_dir: str | None, model: ModelLike, decision: dict[str, Any]) -> Job:
    """On the CPU, whose float32 is exact enough to compare with, and with a batch of the probes."""
    job = stored_job(
        model_dir, model, {"device": "cpu", "accumulate": 1, "shards": None, **decision}
    )
    stages = {k: dataclasses.replace(v, batch_size=probes.COUNT) for k, v in job.stages.items()}
    return dataclasses.replace(job, stages=stages)


class _Pictures(Source):
    def __init__(self, given: probes.Probes) -> None:
        super().__init__([0] * probes.COUNT)
        self._given = given

    def get(self, index: int) -> Sample:
        return rows_of(self._given.batch, index) | {"image": self._given.pictures[index]}


def _predicted(
    job: Job, engine: PredictEngine, given: probes.Probes
) -> tuple[probes.Probes, list[Arrays]]:
    """The probes as the export takes them, and the checkpoint's predictions, in batches."""
    if not job.task.maps:
        keys = {"key": np.zeros(probes.COUNT, np.int64)}
        batch = engine.graph.plan.slicing.arrange(given.batch | keys)
        return given, [engine.predict(batch)["predictions"]]
    loader = job.loader(_Pictures(given))
    batch = loader.take(np.arange(probes.COUNT))
    batch[saved_model.ORIGINAL_SIZE] = np.array([p.shape[:2] for p in given.pictures], np.int32)
    if job.settings.tile:
        batch["image"] = np.stack(given.pictures)
    results = run_pictures(engine, job.task, loader, job.framing)
    return dataclasses.replace(given, batch=batch), [each.predictions for each in results]


def _network(job: Job, plan: Plan, finish: Callable[[Tensors], Tensors]) -> Network:
    if not job.task.maps:
        return build_network(plan, finish)
    wanted = (*job.task.predictions, *job.task.maps)
    inner = build_network(plan, lambda found: {k: v for k, v in found.items() if k in wanted})
    return framed_network(inner, plan.inputs["image"], job.framing, job.picture_size, finish)


def _preprocessing(job: Job, shape: preprocessing.Shape) -> dict[str, Any]:
    values = preprocessing.describe_values(job.facts.checked_scale)
    if not job.settings.tile:
        return preprocessing.describe(shape, job.settings.scale) | values
    any_size = {"resize": "none; any size is taken, and this one is typical"}
    return preprocessing.describe((*job.picture_size, shape[2])) | any_size | values


def _about_regions(job: Job, predictions: Arrays) -> dict[str, Any] | None:
    if not isinstance(task := job.task, DefectDetection):
        return None
    kinds = kinds_of(predictions)
    return {
        "most": MOST_REGIONS,
        "kinds": task.region_kinds(None if kinds is None else kinds.shape[-1]),
        "picture_size": list(job.picture_size),
    }


def _as_saved_model(
    draft: Path,
    network: Network,
    weights: Arrays,
    manifest: versions.Manifest,
    given: probes.Probes,
) -> list[Arrays]:
    try:
        steps = manifest.preprocessing or {}
        saved_model.write_saved_model(
            draft, network, weights, bool(steps), steps.get("factor"), given.pixel_scale
        )
    except tf.errors.OpError as error:
        raise OSError(error.message.splitlines()[0]) from None
    loaded = saved_model.LoadedModel(draft, use_gpu=False)
    sized = saved_model.ORIGINAL_SIZE
    arrays: dict[str, Any] = given.batch | {saved_model.IMAGE_BYTES: given.files}
    return [
        loaded.run(name, {key: arrays[key] for key in signature.inputs})
        for name, signature in loaded.signatures.items()
        # One that is not told the pictures' sizes is the same graph, with other sizes.
        if sized not in network.inputs or {sized, saved_model.IMAGE_BYTES} & set(signature.inputs)
    ]


def _as_onnx(
    draft: Path,
    network: Network,
    weights: Arrays,
    manifest: versions.Manifest,
    given: probes.Probes,
) -> list[Arrays]:
    from towers.exporting.onnx_model import run_onnx, write_onnx

    write_onnx(draft, network, weights, manifest)
    return [run_onnx(draft, {name: given.batch[name] for name in network.inputs}, network.batch)]


# Each writes its format, loads that again, and gives its outputs for the probes.
_WRITERS = {"savedmodel": _as_saved_model, "onnx": _as_onnx}


def _limits(job: Job, network: Network, manifest: versions.Manifest) -> Iterator[str]:
    if network.batch:
        yield "The model needs a fixed batch size, so the export computes one sample at a time."
    if "image" in network.inputs and not manifest.preprocessing:
        yield (
            "The export takes tensors and no files, since the model's images are not 8-bit grey "
            "or RGB, or its task prepares them in its own way."
        )
    if job.facts.synthetic:
        yield "The run was trained on synthetic data."
