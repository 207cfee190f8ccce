import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from tests.engine_kit import runs_bfloat16
from towers import layers
from towers.context import Context
from towers.errors import UserError
from towers.stage import Stage

v1 = tf.compat.v1
PRECISIONS = [
    (tf.float64, 1e-10),
    (tf.float32, 2e-5),
    pytest.param(tf.bfloat16, 1e-2, marks=runs_bfloat16),
]
GAMMA = np.array([0.5, -1.0, 2.0, 1.5])


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def make_context(**fields):
    defaults = {
        "training": True,
        "stage": Stage("train"),
        "num_classes": 2,
        "dtype": tf.float32,
        "progress": tf.constant(0.0),
        "keys": None,
        "real": None,
        "all_sum": tf.identity,
    }
    return Context(**(defaults | fields))


def sample(shape, dtype, mean=3.0, seed=0):
    values = np.random.default_rng(seed).normal(mean, size=shape)
    return tf.constant(values.astype(dtype.as_numpy_dtype))


def run(fetches, feed=None):
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        return session.run(fetches, feed)


def assert_close(ours, exact, tolerance):
    for a, b in zip(*run([ours, exact]), strict=True):
        assert np.linalg.norm(a - b) < tolerance * np.linalg.norm(b)


def ours_with_gradients(layer, inputs, upstream, **options):
    outputs = layer(inputs, gamma_initializer=v1.constant_initializer(GAMMA), **options)
    assert outputs.dtype == inputs.dtype
    assert outputs.shape.as_list() == inputs.shape.as_list()
    return [outputs, *tf.gradients(outputs, [inputs, *v1.trainable_variables()], upstream)]


def textbook_with_gradients(inputs, upstream, shape, axes, epsilon):
    inputs, gamma, beta = tf.cast(inputs, tf.float64), tf.constant(GAMMA), tf.constant(0 * GAMMA)
    values = tf.reshape(inputs, shape)
    mean, variance = tf.nn.moments(values, axes, keepdims=True)
    normal = tf.reshape((values - mean) / tf.sqrt(variance + epsilon), inputs.shape)
    outputs = normal * gamma + beta
    return [outputs, *tf.gradients(outputs, [inputs, gamma, beta], tf.cast(upstream, tf.float64))]


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("batch", [3, None])
@pytest.mark.parametrize("groups", [2, 4])
def test_instance_and_group_norm_match_the_textbook(dtype, tolerance, batch, groups):
    values, upstream = sample((3, 6, 5, 4), dtype), sample((3, 6, 5, 4), dtype, 0.5, seed=1)
    inputs = v1.placeholder_with_default(values, [batch, 6, 5, 4])
    if groups == 4:
        ours = ours_with_gradients(layers.instance_norm, inputs, upstream)
    else:
        ours = ours_with_gradients(layers.group_norm, inputs, upstream, groups=2, epsilon=1e-3)
    exact = textbook_with_gradients(values, upstream, [3, 30, groups, -1], [1, 3], 1e-3)
    assert_close(ours, exact, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("shape", [(5, 4), (5, 3, 2, 4)])
def test_batch_norm_matches_the_textbook(dtype, tolerance, shape):
    inputs, upstream = sample(shape, dtype), sample(shape, dtype, 0.5, seed=1)
    context = make_context()
    ours = ours_with_gradients(layers.batch_norm, inputs, upstream, context=context)
    rows = run(inputs).astype(np.float64).reshape(-1, 4)
    moving = [tf.constant(0.1 * rows.mean(0)), tf.constant(0.9 + 0.1 * rows.var(0, ddof=1))]
    exact = textbook_with_gradients(inputs, upstream, [-1, 4], [0], 1e-5)
    assert_close([*ours, *(value for _, value in context.updates)], exact + moving, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS[:2])
def test_batch_norm_spans_towers_and_leaves_out_padding(dtype, tolerance):
    inputs, upstream = sample((6, 3, 2, 4), dtype), sample((6, 3, 2, 4), dtype, 0.5, seed=1)
    parts, reals = tf.split(inputs, 3), [None, tf.constant([1.0, 0.0]), tf.zeros(2)]

    def towers(all_sum):
        contexts = [make_context(real=real, all_sum=all_sum) for real in reals]
        options = {"gamma_initializer": v1.constant_initializer(GAMMA), "scope": "norm"}
        with v1.variable_scope("net", reuse=v1.AUTO_REUSE):
            pairs = zip(parts, contexts, strict=True)
            return tf.concat([layers.batch_norm(*pair, **options) for pair in pairs], 0)

    # A first build collects what each tower would send; a second gets the sum.
    sent = []
    towers(lambda tensor: sent.append(tensor) or tensor)
    assert len(sent) == 3
    outputs = towers(lambda _: tf.add_n(sent))
    by_inputs, *by_variables = tf.gradients(outputs, [inputs, *v1.trainable_variables()], upstream)
    exact = textbook_with_gradients(inputs[:3], upstream[:3], [-1, 4], [0], 1e-5)
    assert_close([outputs[:3], by_inputs[:3], *by_variables], exact, tolerance)
    assert not run(by_inputs)[3:].any()


@pytest.mark.parametrize("layer", [layers.instance_norm, layers.batch_norm])
def test_a_large_mean_does_not_swamp_the_variance(layer):
    options = {"context": make_context()} if layer is layers.batch_norm else {}
    outputs = run(layer(sample((1, 32, 32, 4), tf.float32, mean=1e4), **options))
    np.testing.assert_allclose(outputs.std((0, 1, 2)), 1, atol=2e-3)


def test_batch_norm_of_a_single_value_is_finite():
    inputs, context = sample((1, 4), tf.float32), make_context()
    outputs = layers.batch_norm(inputs, context)
    assert np.isfinite(run([outputs[0], *(value for _, value in context.updates)])).all()
    assert np.isfinite(run(tf.gradients(outputs, inputs))).all()


@pytest.mark.parametrize("fields", [{"training": False}, {"stage": Stage("s", scopes="head")}])
def test_a_batch_norm_that_is_not_trained_uses_its_moving_statistics(fields):
    values, context = sample((3, 2, 2, 4), tf.float32), make_context(all_sum=None, **fields)
    outputs = layers.batch_norm(v1.placeholder_with_default(values, [None, 2, 2, 4]), context)
    variables = {variable.op.name: variable for variable in v1.global_variables()}
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        session.run(variables["BatchNorm/moving_mean"].assign([1.0] * 4))
        session.run(variables["BatchNorm/moving_variance"].assign([4.0] * 4))
        np.testing.assert_allclose(*session.run([outputs, (values - 1) / 2]), atol=1e-5)
    assert not context.updates


def test_per_tower_batch_norm_exchanges_nothing_and_says_so():
    context = make_context(all_sum=None)
    outputs = layers.batch_norm(sample((8, 4), tf.float32), context, per_tower=True)
    np.testing.assert_allclose(run(outputs).std(0), 1, atol=1e-4)
    assert "number of towers" in context.notices[0]


def test_dropout_follows_the_sample_and_keeps_the_mean():
    def dropped(keys, **fields):
        context = make_context(keys=tf.constant(keys, tf.int64), **fields)
        return run(layers.dropout(tf.ones([len(keys), 4000]), context, 0.25))

    both = dropped([7, 8])
    np.testing.assert_array_equal(both[1:], dropped([8]))
    assert (both[0] != both[1]).any()
    assert (both == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert both.mean() == pytest.approx(1, abs=0.03)
    assert (dropped([7], training=False) == 1).all()


@pytest.mark.parametrize("real", [None, [1.0, 0.0]])
def test_every_op_has_a_gpu_kernel(graph, real):
    context = make_context(real=real and tf.constant(real))
    inputs = net = v1.placeholder(tf.float32, [2, 4, 4, 4])
    with v1.device("/gpu:0"):
        net = layers.conv2d(net, 4, 15, normalizer_fn=layers.instance_norm)
        tf.gradients(layers.batch_norm(layers.group_norm(net, 2), context), inputs)
    for op_type in {op.type for op in graph.get_operations() if "GPU" in op.device}:
        devices = {k.device_type for k in kernels.get_registered_kernels_for_op(op_type).kernel}
        assert devices & {"GPU", "DEFAULT"}, op_type


def test_bad_arguments_name_the_remedy():
    with pytest.raises(UserError, match="divisor"):
        layers.group_norm(tf.zeros([1, 2, 2, 6]), groups=4)
    with pytest.raises(UserError, match="rank 2 or 4"):
        layers.batch_norm(tf.zeros([1, 2, 6]), make_context())
    with pytest.raises(UserError, match="below 1"):
        layers.dropout(tf.zeros([1, 2]), make_context(), 1.0)
