"""Sketches what a stage's own functions do, since its settings can note only their names."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from towers.data.adapters.arrays import ArraySource
from towers.data.feeding.moment import Moment
from towers.data.feeding.own_transforms import own_transform
from towers.data.feeding.sampler import evenly_spaced
from towers.engine.graph import TowerGraph
from towers.engine.op_search import is_random
from towers.engine.placement import Placement
from towers.engine.train_op import TrainOp
from towers.engine.variables import Variables
from towers.runs.job import Job
from towers.runs.sketches import Sketches, generator, made_up_batch, sketch, steady
from towers.stage import Stage

_MOST_STEPS = 4096  # At which a schedule is asked.
_DRAWS = 16  # Of a transform, which may act only now and then.


def sketch_functions(job: Job, stage: Stage, length: int) -> Sketches:
    """`length` is that of the stage's schedule."""
    trials: dict[str, Callable[[], np.ndarray]] = {}
    if not isinstance(stage.schedule, str):
        trials["schedule"] = lambda: _shares(stage, length)
    if stage.own_transforms:
        trials["augmentation"] = lambda: _augmented(job, stage)
    if stage.sampler:
        trials["sampler"] = lambda: _sampled(stage, length)
    if stage.gradient_transforms or not isinstance(stage.optimizer, str):
        trials["optimiser or gradient transforms"] = lambda: _updated(job, stage)
    found: Sketches = {}
    for what, trial in trials.items():
        # A function may refuse what is made up. If it is at fault, training will say so.
        with contextlib.suppress(Exception):
            name = f"the {what} of stage {stage.name}"
            found |= steady({name: sketch(trial())}, {name: sketch(trial())})
    return found


def _shares(stage: Stage, length: int) -> np.ndarray:
    """Of the peak rate, as logarithms, so that late and low rates count as much as early ones."""
    steps = evenly_spaced(length, _MOST_STEPS)
    plain = dataclasses.replace(stage, learning_rate=1.0, reference_batch=0)
    return np.log(1e-6 + np.array([plain.rate_at(step, length) for step in steps]))


def _augmented(job: Job, stage: Stage) -> np.ndarray:
    """What the transforms change, so that a slight one is not drowned by the image itself."""
    specs = {name: spec.tensor for name, spec in job.facts.inputs.items()}
    batch, changes = made_up_batch(specs, 1, len(job.facts.class_names)), []
    first = {name: rows[0, ...] for name, rows in batch.items()}
    for seed in range(_DRAWS):
        sample, rng = {name: v.copy() for name, v in first.items()}, np.random.default_rng(seed)
        for given in stage.own_transforms:
            sample = own_transform(given, Moment(step=seed + 1, length=_DRAWS))(sample, rng)
        numbers = sorted(name for name in sample if sample[name].dtype.kind not in "OSU")
        changes += [sketch(sample[name].astype(float) - first.get(name, 0)) for name in numbers]
    return np.concatenate(changes)


def _sampled(stage: Stage, length: int) -> np.ndarray:
    """Its weights for made-up samples and losses, through the stage."""
    assert stage.sampler
    labels = np.arange(60) % 3 - 1
    source, losses = ArraySource({"label": labels}, labels), generator().rand(len(labels))
    steps = evenly_spaced(length, _DRAWS)
    moments = (Moment(step=step + 1, length=length, known_losses=losses) for step in steps)
    return np.concatenate([np.ravel(stage.sampler(source, now)) for now in moments])


def _updated(job: Job, stage: Stage) -> np.ndarray:
    """How three steps with made-up gradients, from large to small, move made-up weights."""
    plan = dataclasses.replace(job.plan(stage, training=True), placement=Placement(), xla=False)
    every = TowerGraph(plan, training=True).variables.specs
    specs = {name: spec for name, spec in every.items() if spec.trainable and stage.trains(name)}
    variables, rng = Variables(plan.placement), generator()
    with tf.Graph().as_default() as graph:
        for spec in specs.values():
            variables.get(spec, 0)
        given = {name: tf.compat.v1.placeholder(s.dtype, s.shape) for name, s in specs.items()}
        reads = list(variables.values(specs))
        rate = tf.constant(0.1)
        step = TrainOp(
            stage, variables, 0, scope="", gradients=given, updates={}, rate=rate, after=reads
        )
    if any(map(is_random, graph.get_operations())):
        return np.zeros(0)
    start = {name: rng.standard_normal(specs[name].shape) for name in sorted(specs)}
    slots = {
        n: np.full(s.shape, s.initializer) for n, s in variables.specs.items() if n not in start
    }
    with plan.placement.session(graph) as session:
        variables.load(session, slots | start)
        for size in (10, 1, 0.01):
            session.run(
                step.op,
                {given[n]: size * rng.standard_normal(np.shape(v)) for n, v in start.items()},
            )
        end = variables.read(session, start)
    return np.concatenate([sketch(end[name] - values) for name, values in start.items()])
