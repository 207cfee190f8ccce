"""Settings that were given, but can have no effect on a run."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from towers.config.settings import Layer
from towers.runs.job import Job, draws_unlabelled
from towers.tasks.base import Task


def idle_settings(job: Job, given: Sequence[Layer], splits: Collection[str]) -> list[str]:
    """A sentence for each. Only flags and keywords count, since a file may serve several runs."""
    settings, stages, inputs = job.settings, job.running_stages(), job.facts.inputs
    trained = [stage for stage in stages if not stage.collect]
    fits_threshold = type(job.task).calibrate is not Task.calibrate
    no_threshold = None if fits_threshold else "the model's task has no threshold"
    no_validation = (
        None if "val" in splits or job.model.holds_out else "there is no validation split"
    )

    by_hand = None
    if settings.threshold is not None:
        by_hand = "the run's --threshold overrules it, until you give --threshold none"

    def unless(holds: object, reason: str) -> str | None:
        return None if holds else reason

    has_momentum = any(stage.optimizer == "momentum" for stage in trained)
    reasons = {
        "init_scopes": unless(settings.init_from, "there is no --init_from"),
        "target_recall": no_threshold or no_validation or by_hand,
        "false_alarm_rate": no_threshold or no_validation or by_hand,
        "unlabelled_dir": unless(
            any(map(draws_unlabelled, trained)),
            "only a sampler, or a stage without balance, draws them",
        ),
        "losses_every": unless(any(stage.sampler for stage in trained), "no stage has a sampler"),
        "balance": unless(not all(s.sampler for s in stages), "the sampler takes its place"),
        "shard_threads": unless(job.placement.shards, "the model has chosen no shards"),
        "patience": no_validation,
        "tf32": unless(job.placement.device_type == "gpu", "the towers are not GPUs"),
        "whole_share": unless(any(stage.window for stage in stages), "no stage has a --window"),
        "feature_cache_gb": unless(
            job.model.holds_out or any(stage.views for stage in stages), "no stage has --views"
        ),
        "mask_dilation": unless("mask" in inputs, "the samples have no masks"),
        "epochs": unless(not all(s.train_steps for s in stages), "--train_steps sets the length"),
        **dict.fromkeys(
            ("momentum", "nesterov"), unless(has_momentum, "it needs --optimizer momentum")
        ),
        **dict.fromkeys(("image_size", "window"), unless("image" in inputs, "there are no images")),
    }
    if not trained:
        updates = ("optimizer", "learning_rate", "schedule", "train_steps", "epochs", "augment")
        reasons |= dict.fromkeys(updates, "the model learns in one pass, without gradients")
    values = given[-1].run | given[-1].running_stages if given else {}
    return [
        f"--{name} has no effect here: {reason}."
        for name, reason in reasons.items()
        if reason and values.get(name) not in (None, ())
    ]
