import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

from tests.engine_kit import ops_behind
from towers import layers

v1 = tf.compat.v1


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


@pytest.mark.parametrize("normalizer_fn", [None, layers.instance_norm])
def test_layer_shares_slims_variables_scopes_and_result(normalizer_fn):
    inputs = tf.constant(np.random.default_rng(0).normal(size=(2, 9, 8, 3)))
    with (
        slim.arg_scope([slim.conv2d], activation_fn=tf.tanh, normalizer_fn=normalizer_fn),
        slim.arg_scope([layers.conv2d], weights_regularizer=slim.l2_regularizer(0.1)),
    ):
        with v1.variable_scope("net"):
            ours = layers.conv2d(inputs, 4, 15, biases_initializer=v1.ones_initializer())
        assert "Conv2D" not in ops_behind(ours)
        assert len(v1.losses.get_regularization_losses()) == 1
        with v1.variable_scope("net", reuse=True):
            slims = slim.conv2d(inputs, 4, 15)
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        np.testing.assert_allclose(*session.run([ours, slims]), atol=1e-12)


@pytest.mark.parametrize(
    ("device", "options", "plain"),
    [
        ("/cpu:2", {}, False),
        ("/gpu:1", {}, True),
        (lambda op: "/cpu:0" if op.type == "VarHandleOp" else "/gpu:0", {}, True),
        ("", {"stride": 2}, True),
        ("", {"padding": "VALID"}, False),
    ],
)
def test_layer_leaves_other_devices_and_strides_to_slim(device, options, plain):
    with v1.device(device):
        outputs = layers.conv2d(tf.zeros([2, 16, 16, 2]), 2, [15, 15], **options)
    assert ("Conv2D" in ops_behind(outputs)) == plain


def test_plain_convolutions_holds_within_its_block():
    with layers.plain_convolutions():
        assert "Conv2D" in ops_behind(layers.conv2d(tf.zeros([2, 4, 4, 2]), 2, 15))
    assert "Conv2D" not in ops_behind(layers.conv2d(tf.zeros([2, 4, 4, 2]), 2, 15))
