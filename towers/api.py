"""Training and evaluation from Python. Keywords are the command line's flags."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from towers.fields import refuse_unknown
from towers.running.hooks import Hook
from towers.running.inputs import is_path
from towers.running.job import ModelLike, given_layers, new_job, stored_job
from towers.running.loading import refuse_work_on_import
from towers.running.scoring import evaluate_job
from towers.running.settings import EVALUATION
from towers.running.training import Commands, train_job


def train(
    model: ModelLike = None,
    data: Any = None,
    *,
    val_data: Any = None,
    hooks: Sequence[Hook] = (),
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
    return train_job(job, dataset, hooks, Commands())


def evaluate(
    model_dir: str | os.PathLike[str] | None = None,
    data: Any = None,
    *,
    model: ModelLike = None,
    split: str | None = None,
    checkpoint: str = "best",
    **settings: Any,
) -> dict[str, Any]:
    """Score a run on a split of its data, or on `data`. Returns what `--json` prints.

    `model` is needed only if the run's model cannot be imported, as from a notebook.
    """
    refuse_work_on_import()
    refuse_unknown(settings, EVALUATION, "setting for evaluation")
    if is_path(data):
        settings["data_dir"], data = data, None
    return evaluate_job(stored_job(model_dir, model, settings), data, split, checkpoint)
