"""Runs a model through the engine on small random batches."""

import dataclasses

import numpy as np
import tensorflow as tf

from towers.engine.graph import Plan
from towers.engine.placement import Placement
from towers.engine.sessions import PredictEngine
from towers.engine.variables import initial_values


def random_batch(samples, shape, classes=3):
    rng = np.random.default_rng(0)
    return {
        "image": rng.integers(0, 256, (samples, *shape), np.uint8),
        "label": rng.integers(0, classes, samples),
        "mask": rng.integers(0, classes, (samples, *shape[:2]), np.uint8),
        "key": np.arange(samples),
        "real": np.ones(samples, np.float32),
    }


def plan_for(model, batch, stage=0, classes=3, towers=1, **settings):
    inputs = {
        n: tf.TensorSpec(batch[n].shape[1:], batch[n].dtype) for n in ("image", "label", "mask")
    }
    return Plan(
        model=model,
        stage=dataclasses.replace(model.stages()[stage], batch_size=len(batch["key"])),
        inputs=inputs,
        num_classes=classes,
        placement=Placement(towers=towers),
        **settings,
    )


def predict(model, batch, weights=None, **settings):
    """What the engine gives for the batch, with `weights` or else with initial ones."""
    with PredictEngine(plan_for(model, batch, **settings)) as engine:
        engine.load(weights or initial_values(engine.graph.variables.specs.values(), seed=0))
        return engine.predict(batch)
