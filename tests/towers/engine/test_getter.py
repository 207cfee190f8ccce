"""The habits of slim code work inside a tower."""

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

from tests.engine_kit import Function, get_variable, run_steps
from towers import Outputs, layers

BATCH = {"x": np.arange(1, 7, dtype=np.float32)[:, None], "key": np.arange(6)}
START = {"dense/weights": np.float32([[2]]), "dense/biases": np.float32([3])}


def dense(x, **options):
    return slim.fully_connected(x, 1, None, scope="dense", **options)


def slopes(tower, **options):
    gradients = run_steps(Function(tower), [BATCH], state=START, towers=2, **options)[0].gradients
    return [gradients[name].item() for name in START]


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_penalty_over_the_trainable_variables_counts_once(mirrored):
    def tower(batch, context):
        outputs = dense(batch["x"])
        kernels = [v for v in tf.compat.v1.trainable_variables() if "biases" not in v.name]
        return Outputs({"loss": outputs + 10 * tf.add_n([tf.nn.l2_loss(v) for v in kernels])})

    assert slopes(tower, mirrored=mirrored) == pytest.approx([3.5 + 20, 1])


def test_a_reused_layer_is_regularised_once():
    def tower(batch, context):
        with slim.arg_scope([slim.fully_connected], weights_regularizer=slim.l2_regularizer(10.0)):
            return Outputs({"loss": dense(batch["x"]) + dense(batch["x"], reuse=True)})

    assert slopes(tower) == pytest.approx([7 + 20, 2])


def test_a_layer_may_be_made_inside_control_flow():
    def tower(batch, context):
        x = batch["x"]
        return Outputs({"loss": tf.cond(context.progress < 1, lambda: dense(x), lambda: x)})

    assert slopes(tower) == pytest.approx([3.5, 1])


def test_a_batch_norm_applied_twice_learns_from_both():
    def tower(batch, context):
        with tf.compat.v1.variable_scope("twin", reuse=tf.compat.v1.AUTO_REUSE):
            a, b = (layers.batch_norm(batch["x"] + n, context, scope="norm") for n in (100, 0))
        return Outputs({"loss": a * b})

    _, state = run_steps(Function(tower), [BATCH], towers=2)
    assert state["twin/norm/moving_mean"] == pytest.approx(0.1 * (103.5 + 3.5) / 2)


def test_a_loss_with_as_many_columns_as_samples_by_chance_is_fine():
    def tower(batch, context):
        return Outputs({"stop": batch["x"] * get_variable("v", [3], initializer=1.0)})

    result, _ = run_steps(Function(tower), [BATCH], towers=2)
    assert result.losses["stop"] == pytest.approx(3.5) and not result.stop
