"""Where training starts: a checkpoint that the settings must agree with, or given weights."""

from __future__ import annotations

import json
from typing import Any

from towers.config.resolution import declared_stages
from towers.config.scopes import names_of
from towers.config.settings import (
    FORMAT_VERSION,
    Layer,
    Settings,
    settings_by_stage,
    stage_settings,
)
from towers.data.source import Source
from towers.engine.variables import State
from towers.errors import UserError
from towers.internals.console import log
from towers.optim.keras_rule import has_own_rate
from towers.runs.checkpoints import Metadata
from towers.runs.job import Job
from towers.runs.probe import changed_code, refuse_other_code
from towers.runs.sketches import differing
from towers.stage import Stage
from towers.training.first_weights import first_weights
from towers.training.own_functions import sketch_functions

_FIXED = (
    "seed",
    "shards",
    "shard_threads",
    "image_size",
    "scale",
    "tile",
    "value_range",
    "fold",
    "val_fraction",
    "max_masks",
    "init_scopes",
)
_LENGTH = ("train_steps", "epochs")


def starting_point(job: Job, source: Source) -> tuple[Metadata, State]:
    if job.folder.has_progress:
        marker, state = job.folder.checkpoints.load()
        stored = job.folder.settings()
        _refuse_clashes(job, marker, stored)
        _warn_of_new_defaults(job, marker)
        _warn_of_other_bits(job, Settings(**stored.run))
        if marker.record.diverged:
            # The last finite steps have usually ruined the weights, which no lower rate undoes.
            log.warning(f"Stage {marker.stage} diverged, so its unfinished steps are dropped.")
            if not marker.fallback:
                return _new_start(job, source)
            marker, state = job.folder.checkpoints.load_number(marker.fallback)
        _refuse_other_code(job, marker, state)
        reached = ", ".join(f"{name} at step {r.step}" for name, r in marker.stages.items())
        log.info(f"Resuming the run in {job.folder.path}: {reached}.")
        return marker, state
    return _new_start(job, source)


def _new_start(job: Job, source: Source) -> tuple[Metadata, State]:
    log.info(f"Starting a run in {job.folder.path}.")
    state, inherited = first_weights(job, source)
    return Metadata(defaults=_defaults(job), began_in=FORMAT_VERSION, inherited=inherited), state


def check_stages(job: Job, marker: Metadata, command: str) -> None:
    ready = {name for name, record in marker.stages.items() if not record.stale}
    ready |= set(marker.inherited)
    for stage in job.running_stages():
        for needed in names_of(stage.needs):
            if needed not in ready:
                raise UserError(
                    f"Stage {stage.name} builds on stage {needed}, which is "
                    f"{'stale' if needed in marker.stages else 'not trained'} in "
                    f"{job.folder.path}. First run: {command.format(stage=needed)}"
                )
        if stage.name not in marker.stages:  # One that has begun keeps the rate that it had.
            _refuse_unused_rate(stage)
        ready.add(stage.name)


def _refuse_unused_rate(stage: Stage) -> None:
    is_keras = hasattr(stage.optimizer, "update_step")
    if is_keras and not stage.collect and has_own_rate(stage.optimizer, stage.learning_rate):
        raise UserError(
            f"Stage {stage.name} would train at {stage.learning_rate:g}, since a Keras optimiser's "
            "own learning rate is not used. Give that as the stage's learning_rate and schedule."
        )


def _refuse_clashes(job: Job, marker: Metadata, layer: Layer) -> None:
    saved = Settings(**layer.run)
    pairs = {name: (getattr(saved, name), getattr(job.settings, name)) for name in _FIXED}
    if pairs["seed"][0] == pairs["seed"][1]:
        pairs["split_seed"] = (saved.seed_of_splits, job.settings.seed_of_splits)
    for name in ("fingerprint", "unlabelled", "class_names", "inputs"):
        pairs[f"the data's {name}"] = (getattr(job.folder.facts(), name), getattr(job.facts, name))
    pairs["the roi mask"] = (saved.roi and job.folder.roi().checksum, job.roi and job.roi.checksum)
    if job.settings.init_from and not saved.init_from:
        pairs["init_from"] = (None, job.settings.init_from)
    for name, value in job.model.options.items():
        # TOML cannot hold None, so an option that had its default of None was left out.
        old = (layer.options | job.facts.conventions.options).get(
            name, getattr(type(job.model), name, None)
        )
        pairs[f"option {name}"] = (_as_stored(old), _as_stored(value))
    for name, record in marker.stages.items():
        if name in job.stages and not (record.stale or record.diverged):
            for key, value in stage_settings(job.stages[name]).items():
                if key not in _LENGTH:
                    pairs[f"{key} of {name}"] = (layer.named_stages[name].get(key, value), value)
    if clashes := [f"  {k}: was {old}, now {new}" for k, (old, new) in pairs.items() if old != new]:
        advice = (
            "To resume it, give the same settings and data. To start anew, use another "
            "--model_dir; --init_from carries the weights over."
        )
        heading = f"{job.folder.path} holds a run with other settings:"
        raise UserError("\n".join([heading, *clashes, advice]))


def _refuse_other_code(job: Job, marker: Metadata, state: State) -> None:
    begun = {name: record for name, record in marker.stages.items() if not record.stale}
    resumed = [stage for stage in job.running_stages() if stage.name in begun]
    if marker.stage in job.stages:
        refuse_other_code(job, marker, state, resumed)
    for stage in resumed:
        then, length = begun[stage.name].functions, begun[stage.name].length
        if then and (changed := differing(then, sketch_functions(job, stage, length))):
            raise changed_code(job, changed)


def _warn_of_new_defaults(job: Job, marker: Metadata) -> None:
    """A run keeps the settings that it was started with, whatever the model's code says later."""
    for name, value in _defaults(job).items():
        if marker.defaults.get(name, value) != value:
            log.warning(
                f"The model's code now gives {name} as {value}, not {marker.defaults[name]}, but "
                "this run keeps its saved settings. Pass the flag, or use another --model_dir."
            )


def _warn_of_other_bits(job: Job, saved: Settings) -> None:
    """Not refused, since a run that diverges in 16 bits is told to go on in float32."""
    if not job.placement.shards:
        return
    on_gpus = ("tf32", "placement") if job.placement.device_type == "gpu" else ()
    for name in ("precision", *on_gpus):
        if (old := getattr(saved, name)) != (new := getattr(job.settings, name)):
            log.warning(
                f"--{name} was {old} and is now {new}, so this run will not end with the bits of "
                "one that kept either throughout."
            )


def _defaults(job: Job) -> dict[str, Any]:
    options = {f"option {k}": getattr(type(job.model), k, None) for k in job.model.options}
    return dict(_as_stored(options | settings_by_stage(declared_stages(job.model))))


def _as_stored(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))
