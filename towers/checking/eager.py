"""Runs one tower eagerly, so that its tensors have values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from towers.checking.trial import Trial
from towers.context import Context
from towers.data.feeding.pipeline import EvaluationBatches
from towers.data.source import Sample
from towers.engine.batch import TowerBatch
from towers.engine.getter import Getter
from towers.engine.graph import Plan
from towers.engine.sessions import evaluation_weights
from towers.engine.tower import called
from towers.engine.variables import Initializers, State, VariableSpec
from towers.errors import UserError
from towers.internals.tensorflow_names import eager_mode, scope_counts
from towers.outputs import Outputs

Seen = Callable[[VariableSpec, tf.Tensor], None]


def debugged(trial: Trial, step: int, training: bool) -> Outputs:
    """On the whole global batch of that step, counted from 0, or the first of an evaluation."""
    stage, job = trial.stage, trial.job
    training &= not stage.collect
    stage = stage.parts(trial.length(stage), range(step, step + 1))[0][0]
    plan = job.plan(stage, training, trial.marker)
    if training:
        batch, progress = trial.batch(plan, step)
    else:
        batch, progress = EvaluationBatches(job.loader(trial.source), plan.slicing)(0), 1.0
    weights = evaluation_weights(trial.given)
    if training and trial.marker and stage.name in trial.marker.stages:  # Not their averages.
        weights |= {name: trial.given[name] for name in weights if stage.trains(name)}
    return run_eagerly(plan, weights, batch, progress, training)


def run_eagerly(
    plan: Plan,
    weights: State,
    batch: Sample,
    progress: float,
    training: bool,
    seen: Seen = lambda spec, value: None,
) -> Outputs:
    """A variable that `weights` lack gets the value that a new run would start with."""
    real, dtype = batch["real"] > 0, tf.as_dtype(plan.precision)
    with eager_mode(), contextlib.closing(Initializers(plan.seed)) as initializers:

        def fetch(spec: VariableSpec) -> tf.Tensor:
            value = (initializers.draw([spec]) | weights)[spec.name]
            if np.shape(value) != spec.shape:
                raise UserError(
                    f"The given {spec.name} has shape {np.shape(value)}, but the model asks for "
                    f"{spec.shape}."
                )
            seen(spec, tensor := tf.constant(value, spec.dtype))
            return tensor

        context = Context(
            training=training,
            stage=plan.stage,
            num_classes=plan.num_classes,
            num_kinds=plan.num_kinds,
            dtype=dtype,
            progress=tf.constant(progress),
            keys=tf.constant(batch["key"][real]),
            real=None,
            all_sum=tf.identity,
            is_only_tower=True,
            has_trained=plan.has_trained,
            outer_norms=plan.outer_norms,
        )
        tensors = {name: tf.constant(batch[name][real]) for name in (*plan.inputs, "index")}
        getter = Getter(fetch, tf.float32)
        scope_counts().clear()  # Outside a graph, they last from call to call.
        return called(plan.model, TowerBatch(tensors, dtype), context, getter, plan.seed)
