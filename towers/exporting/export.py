"""Exports a run: builds its network, writes a draft, checks that, and only then publishes it."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from towers.convolution.routes import plain_convolutions, routed_convolutions
from towers.engine.variables import checksum
from towers.evaluation.evaluator import check_predictions
from towers.exporting import preprocessing, probes, saved_model, versions
from towers.exporting.network import Network, build_network
from towers.exporting.saved_model import Arrays, quiet
from towers.fields import refuse_unknown
from towers.runs.job import Job
from towers.runs.loading import short_name
from towers.runs.resolving import ModelLike, stored_job
from towers.runs.scoring import restored
from towers.tasks.base import Tensors


def export_run(
    model_dir: str | None,
    export_dir: str,
    *,
    model: ModelLike = None,
    checkpoint: str = "best",
    format: str = "savedmodel",
    optimize_for: str = "cpu",
    once: bool = False,
) -> dict[str, Any]:
    """Write the next version in `export_dir`. Returns what `--json` prints.

    With `once`, what that folder has had before is not written again, and the result is empty.
    """
    refuse_unknown([format], versions.MODEL_FILES, "format")
    refuse_unknown([optimize_for], ("cpu", "gpu"), "device to optimize for")
    if format == "onnx":
        importlib.import_module("towers.exporting.onnx_model")  # A missing extra is told at once.
    job = _probing_job(model_dir, model)
    folder = versions.check_folder(export_dir, format)
    with restored(job, checkpoint) as (engine, marker):
        plan, notices = engine.graph.plan, engine.graph.notices
        check_predictions(engine.graph, job.task)
        weights = engine.graph.variables.read(engine.session, engine.graph.model_variables)
        given = probes.make_probes(plan.inputs, job.task)
        batch = plan.slicing.arrange(given.batch | {"key": np.zeros(probes.COUNT, np.int64)})
        predictions = engine.predict(batch)["predictions"]
    calibration = {**job.task.default_calibration, **marker.record.calibration}
    notes = [*notices, *calibration.pop("warnings", ())]

    def finish(predictions: Tensors) -> Tensors:
        return job.task.exported(predictions, calibration, job.facts.class_names)

    with tf.device("CPU"):
        outputs = finish(tf.nest.map_structure(tf.constant, predictions))
        expected = {name: tensor.numpy() for name, tensor in outputs.items()}
    is_plain = format == "onnx" or optimize_for == "gpu"
    routes = plain_convolutions() if is_plain else contextlib.nullcontext()
    with quiet(), routed_convolutions(portable=True), routes:
        network = build_network(plan, finish)
    shape = job.facts.image_shape if given.files is not None and "image" in network.inputs else None
    manifest = versions.Manifest(
        model=short_name(job.settings.model),
        run=os.path.basename(os.path.normpath(job.folder.path)),
        stage=marker.stage,
        step=marker.record.step,
        checksum=checksum(weights),
        outputs=list(network.outputs),
        labels=job.facts.class_names,
        palette=job.facts.palette,
        calibration=calibration,
        preprocessing=preprocessing.describe(shape) if shape else None,
    )
    if once and versions.was_published(folder, manifest):
        return {}
    notes += versions.check_successor(folder, manifest)
    with quiet(), versions.draft_in(folder) as draft:
        results = _WRITERS[format](draft, network, weights, manifest, given)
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


def _probing_job(model_dir: str | None, model: ModelLike) -> Job:
    """On the CPU, whose float32 is exact enough to compare with, and with a batch of the probes."""
    job = stored_job(model_dir, model, {"device": "cpu", "accumulate": 1})
    stages = {k: dataclasses.replace(v, batch_size=probes.COUNT) for k, v in job.stages.items()}
    return dataclasses.replace(job, stages=stages)


def _as_saved_model(
    draft: Path,
    network: Network,
    weights: Arrays,
    manifest: versions.Manifest,
    given: probes.Probes,
) -> list[Arrays]:
    try:
        saved_model.write_saved_model(draft, network, weights, bool(manifest.preprocessing))
    except tf.errors.OpError as error:
        raise OSError(error.message.splitlines()[0]) from None
    loaded = saved_model.LoadedModel(draft, use_gpu=False)
    arrays: dict[str, Any] = given.batch | {saved_model.IMAGE_BYTES: given.files}
    return [
        loaded.run(name, {key: arrays[key] for key in signature.inputs})
        for name, signature in loaded.signatures.items()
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
