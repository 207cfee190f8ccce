"""Proves on a model, and on this hardware, that N towers take the same step as one device."""

from __future__ import annotations

import tempfile
from typing import Any

from towers.checking.report import Report
from towers.checking.stages import check_stage
from towers.cluster.failures import explained
from towers.cluster.hardware import cluster_hosts
from towers.config.model_classes import short_name
from towers.config.references import refuse_work_on_import
from towers.config.resolution import ModelLike, given_layers, new_job
from towers.config.settings import Layer, merge_settings
from towers.errors import UserError
from towers.internals.console import log
from towers.runs.inputs import announce, is_path

__all__ = ["Report", "check", "make_report"]

_NOT_FOR_A_CHECK = ("model_dir", "init_from", "batch_size")
_FULL_FLOAT32 = {"precision": "float32", "tf32": False}


def check(model: ModelLike, data: Any = None, *, num_gpus: int = 2, **settings: Any) -> Report:
    """Raise AssertionError, with the report, unless the model trains alike on 1 and N towers.

    `model` and `data` are as for `towers.train`; keywords are the flags of `towers check`.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line, and the report.
    report = make_report(model, data, num_gpus=num_gpus, **settings)
    if not report.passed:
        raise AssertionError(str(report))
    return report


def make_report(
    model: ModelLike = None, data: Any = None, *, config: Any = None, **settings: Any
) -> Report:
    """As `check`, but a failure is returned instead of raised."""
    refuse_work_on_import()
    *weaker, flags = given_layers(
        model, config, settings | ({"data_dir": data} if is_path(data) else {})
    )
    # Rounding to three digits would exceed the tolerance. Shards have none, and may round.
    is_exact = bool(merge_settings([*weaker, flags]).shards)
    refused = _NOT_FOR_A_CHECK if is_exact else (*_NOT_FOR_A_CHECK, "precision", "tf32")
    if unused := [name for name in refused if name in settings]:
        raise UserError(
            f"A check takes no {unused[0]}: it starts from new weights, on batches that it "
            "sizes from batch_size_per_gpu, and in float32 unless it has --shards. Leave it out."
        )
    if len(cluster_hosts()[0]) > 1:
        raise UserError("Run a check on one host alone: TF_CONFIG or Slurm names several.")
    data = None if is_path(data) else data
    with tempfile.TemporaryDirectory() as empty:  # So that no stored run lends its settings.
        fixed = Layer({"model_dir": empty} | ({} if is_exact else _FULL_FLOAT32))
        job, dataset = new_job(model, [Layer({"num_gpus": 2}), *weaker, fixed, flags], data)
    announce(dataset)

    stages = list(job.stages.values()) if job.settings.stage == "all" else job.running_stages()
    comparisons = []
    with job.placement.gpu_arithmetic(), explained(job.placement):
        for stage in stages:
            log.info(f"Checking stage {stage.name}.")
            comparisons += check_stage(job, stage, dataset.train)
    return Report(short_name(job.settings.model), job.placement, comparisons)
