"""Runs a model through the engine on small random batches."""

import dataclasses

import numpy as np
import tensorflow as tf

from towers import Model, Outputs, Stage
from towers.engine.graph import Plan
from towers.engine.placement import Placement
from towers.engine.sessions import PredictEngine, completed
from towers.engine.variables import initial_values
from towers.models.backbones.joined import Backbone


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
    names = [name for name in ("image", "label", "mask", "padding") if name in batch]
    inputs = {n: tf.TensorSpec(batch[n].shape[1:], batch[n].dtype) for n in names}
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


class _Features(Model):
    def __init__(self, pretrained):
        super().__init__()
        self.nets = Backbone(pretrained)

    def stages(self):
        return [Stage("head", scopes="head")]

    def tower(self, batch, context):
        found = self.nets.features(batch, context)
        maps = {name: each.values for name, each in found.items()}
        return Outputs({"none": batch["label"]}, maps)


def features(pretrained, images, padding=None, towers=1):
    """The backbones' maps, by their net and number."""
    model, batch = _Features(pretrained), random_batch(len(images), images.shape[1:])
    batch |= {"image": images} | ({} if padding is None else {"padding": padding})
    with PredictEngine(plan_for(model, batch, towers=towers)) as engine:
        engine.load(completed(model.nets.weights(), engine.graph))
        return engine.predict(batch)["predictions"]
