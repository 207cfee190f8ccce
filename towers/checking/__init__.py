"""Tries a model without training it: the check, one step's gradients, an eager run, a summary."""

from __future__ import annotations

from typing import Any

from towers.checking.counting import Summary, summary_of
from towers.checking.eager import debugged
from towers.checking.one_step import Gradients, gradients_of
from towers.checking.report import Report
from towers.checking.stages import StageChecks
from towers.checking.trial import Trial
from towers.cluster.failures import explained
from towers.config.fields import check_limits, convert
from towers.config.model_classes import short_name
from towers.config.resolution import ModelLike, given_layers
from towers.config.settings import Layer, merge_settings
from towers.errors import UserError
from towers.internals.console import log
from towers.internals.user_frames import users_frames_first
from towers.outputs import Outputs
from towers.runs.inputs import announce, is_path

__all__ = ["Report", "check", "debug", "gradients", "make_report", "summary"]

_NOT_FOR_A_CHECK = ("model_dir", "init_from", "batch_size")
_FULL_FLOAT32 = {"precision": "float32", "tf32": False}
_ONE_TOWER = {"num_gpus": 1, "accumulate": 1, "shards": None}


def check(model: ModelLike, data: Any = None, *, num_gpus: int = 2, **settings: Any) -> Report:
    """Raise AssertionError, with the report, unless the model trains alike on 1 and N towers.

    `model` and `data` are as for `towers.train`; keywords are the flags of `towers check`.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line, and the report.
    report = make_report(model, data, num_gpus=num_gpus, **settings)
    if not report.passed:
        raise AssertionError(str(report))
    return report


@users_frames_first
def make_report(
    model: ModelLike = None, data: Any = None, *, finite_differences: Any = True, **settings: Any
) -> Report:
    """As `check`, but a failure is returned instead of raised."""
    slopes = convert("finite_differences", finite_differences, bool)
    *weaker, flags = _layers(model, data, settings)
    # Rounding to three digits would exceed the tolerance. Shards have none, and may round.
    is_exact = bool(merge_settings([*weaker, flags]).fixed_shards)
    refused = _NOT_FOR_A_CHECK if is_exact else (*_NOT_FOR_A_CHECK, "precision", "tf32")
    if unused := [name for name in refused if name in settings]:
        raise UserError(
            f"A check takes no {unused[0]}: it starts from new weights, on batches that it "
            "sizes from batch_size_per_gpu, and in float32 unless it has --shards. Leave it out."
        )
    fixed = Layer({"init_from": None} | ({} if is_exact else _FULL_FLOAT32 | {"shards": None}))
    trial = _trial(model, data, [Layer({"num_gpus": 2}), *weaker, fixed, flags])
    announce(trial.dataset)

    job, checks, found = trial.job, StageChecks(trial, slopes), []
    stages = list(job.stages.values()) if job.settings.stage == "all" else job.running_stages()
    with job.placement.gpu_arithmetic(), explained(job.placement):
        for stage in stages:
            log.info(f"Checking stage {stage.name}.")
            found += checks.of(stage)
    parts = ([each for each in found if (each.case == "slopes") == x] for x in (False, True))
    return Report(short_name(job.settings.model), job.placement, *parts)


@users_frames_first
def gradients(model: ModelLike, data: Any = None, *, step: int = 1, **settings: Any) -> Gradients:
    """Returns the averaged gradients of a stage's first step, as arrays by variable name.

    The result also has that step's `weights`, `batch` and `losses`. The arguments are those of
    `towers.train`, and `step` takes the batch and the progress of another step. It writes nothing.
    """
    layers = [Layer({"tf32": False}), *_layers(model, data, settings)]
    return gradients_of(_trial(model, data, layers), _count("step", step) - 1)


@users_frames_first
def debug(
    model: ModelLike, data: Any = None, *, training: bool = True, step: int = 1, **settings: Any
) -> Outputs:
    """Calls the model's `tower` once, eagerly, on a step's whole batch, and returns its outputs.

    The weights are those that a new run starts with, or the last of the run in `model_dir`.
    """
    trial = _trial(model, data, _layers(model, data, settings))
    return debugged(trial, _count("step", step) - 1, training)


@users_frames_first
def summary(
    model: ModelLike = None, data: Any = None, *, depth: Any = 2, **settings: Any
) -> Summary:
    """Returns the shapes, parameters and FLOPs of the model's scopes, down to `depth` levels."""
    depth = _count("depth", depth)
    return summary_of(_trial(model, data, _layers(model, data, settings | _ONE_TOWER)), depth)


def _layers(model: ModelLike, data: Any, settings: dict[str, Any]) -> list[Layer]:
    flags = {name: value for name, value in settings.items() if name != "config"}
    flags |= {"data_dir": data} if is_path(data) else {}
    return given_layers(model, settings.get("config"), flags)


def _trial(model: ModelLike, data: Any, layers: list[Layer]) -> Trial:
    plain = Layer({"shards": None})  # Those that a model chooses would hide mixed samples.
    return Trial(model, None if is_path(data) else data, [plain, *layers])


def _count(name: str, value: Any) -> int:
    check_limits(name, count := convert(name, value, int), {"least": 1})
    return int(count)
