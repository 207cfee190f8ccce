"""A line to fit, for tests of what users plug in."""

from dataclasses import replace

import numpy as np
import tensorflow as tf
import tf_slim as slim

import towers
from tests.processes import read_tensors

RNG = np.random.default_rng(0)
POINTS = {"x": RNG.normal(size=(23, 3)).astype("f")}
POINTS["y"] = POINTS["x"] @ np.float32([1, -2, 0.5]) + 1
STAGE = towers.Stage("train", batch_size=5, train_steps=8, learning_rate=0.05)


class Line(towers.Model):
    task = towers.Task()

    def stages(self):
        return [STAGE]

    def tower(self, batch, context):
        hidden = slim.fully_connected(batch["x"], 4, tf.tanh, scope="body/layer")
        y = slim.fully_connected(hidden, 1, None, scope="head")[:, 0]
        return towers.Outputs({"squares": (y - batch["y"]) ** 2}, {"y": y})


def line_with(**fields):
    return type("Line", (Line,), {"stages": lambda self: [replace(STAGE, **fields)]})


def train(folder, model=Line, data=POINTS, **settings):
    """Returns the last checkpoint's tensors."""
    usual = {"device": "cpu", "val_fraction": 0}
    towers.train(model, data, model_dir=folder, **usual | settings)
    return read_tensors(folder)


def stop_at(number):
    return lambda step: step.step == number


def assert_same_bits(found, wanted):
    assert found.keys() == wanted.keys()
    assert [name for name in wanted if found[name].tobytes() != wanted[name].tobytes()] == []
