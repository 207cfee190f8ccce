"""Every route gives TensorFlow's own values and gradients."""

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim
from hypothesis import given
from hypothesis import strategies as st

import towers
from tests.engine_kit import Function, ops_behind, plan_for
from towers import Model, Outputs, Stage, Task
from towers.convolution import onednn
from towers.convolution.routes import routed_convolutions
from towers.engine.sessions import PredictEngine, TrainEngine
from towers.exporting.saved_model import TENSOR, LoadedModel
from towers.internals import cpu

v1 = tf.compat.v1
needs_onednn = pytest.mark.skipif(not onednn.is_onednn_on(), reason="oneDNN is off on this CPU")


@pytest.fixture
def on_avx2(monkeypatch):
    monkeypatch.setattr(cpu, "is_x86_without_avx512", lambda: True)


def compare(convolve, shape, kernel_shape, dtype=tf.float64, known=(True,) * 5, exact=None):
    """Checks values and both gradients against float64, and returns the ops that ran."""
    random = np.random.default_rng(0)
    images, kernel = random.normal(size=shape), random.normal(size=kernel_shape)

    def results(convolve, *arguments):
        outputs = convolve(*arguments)
        return [outputs, *tf.gradients(tf.reduce_sum(outputs * outputs), arguments)]

    with tf.Graph().as_default(), v1.Session() as session:
        wanted = results(exact or convolve, tf.constant(images), tf.constant(kernel))
        seen = [side if is_known else None for side, is_known in zip(shape, known, strict=False)]
        inputs = v1.placeholder(dtype, seen)
        with routed_convolutions():
            found = results(convolve, inputs, tf.constant(kernel, dtype))
        tolerance = 1e-12 if dtype == tf.float64 else 1e-5
        for ours, theirs in zip(*session.run([found, wanted], {inputs: images}), strict=True):
            assert ours.shape == theirs.shape
            assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)
    return ops_behind(*found)


PADDINGS = st.sampled_from(["SAME", "VALID", [(0, 0), (2, 1), (0, 2), (0, 0)]])


@given(st.integers(1, 3), st.integers(12, 20), st.integers(1, 4), PADDINGS, st.booleans())
def test_large_kernels_take_the_frequency_domain(batch, rows, columns, padding, known):
    def convolve(images, kernel):
        return tf.nn.conv2d(images, kernel, 1, padding)

    ran = compare(convolve, (batch, 37, 9, 2), (rows, columns, 2, 3), known=(known, 1, 1, 1))
    assert "BatchMatMulV2" in ran and "Conv2D" not in ran


@given(st.integers(1, 3), st.integers(1, 3), st.integers(2, 3), PADDINGS, st.booleans())
def test_small_maps_with_many_channels_take_one_product(batch, taps, stride, padding, known):
    def convolve(images, kernel):
        return tf.nn.conv2d(images, kernel, stride, padding)

    ran = compare(convolve, (batch, 4, 3, 128), (taps, 3, 128, 128), known=(known, 1, 1, 1))
    assert "MatMul" in ran and "Conv2D" not in ran


def test_a_gradient_can_itself_be_trained_on():
    def slope(images, kernel):
        outputs = tf.nn.conv2d(images, kernel, 1, "SAME")
        return tf.gradients(tf.tanh(outputs / 20), images)[0]

    assert "Conv2D" not in compare(slope, (2, 7, 6, 2), (13, 13, 2, 3))


def test_a_route_works_inside_a_loop():
    def each(images, kernel):
        return tf.map_fn(lambda image: tf.nn.conv2d(image[None], kernel, 1, "SAME"), images)

    compare(each, (2, 7, 6, 2), (13, 13, 2, 3))


@needs_onednn
@pytest.mark.parametrize("known", [(1, 1, 1, 1), (0, 0, 0, 1)])
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "padding"),
    [
        ((3, 3, 4, 6), 1, 1, "SAME"),
        ((3, 2, 4, 6), 2, 1, [(0, 0), (2, 1), (0, 1), (0, 0)]),
        ((3, 3, 4, 6), 1, 2, "SAME"),
        ((12, 13, 4, 6), 3, 1, "VALID"),
        ((16, 2, 4, 6), 2, 1, "SAME"),
    ],
)
def test_one_image_on_avx2(on_avx2, kernel, stride, dilation, padding, known):
    def convolve(images, kernel):
        return tf.nn.conv2d(images, kernel, stride, padding, dilations=dilation)

    def exact(images, kernel):
        if dilation == 1:
            return convolve(images, kernel)
        return tf.nn.atrous_conv2d(images, kernel, dilation, padding)

    ran = compare(convolve, (1, 14, 15, 4), kernel, tf.float32, known, exact)
    assert "Conv3D" in ran and "Conv2D" not in ran


@needs_onednn
@pytest.mark.parametrize("batch", [1, 2])
def test_channels_first(on_avx2, batch):
    def exact(images, kernel):
        outputs = tf.nn.conv2d(tf.transpose(images, [0, 2, 3, 1]), kernel, (2, 1), "SAME")
        return tf.transpose(outputs, [0, 3, 1, 2])

    def convolve(images, kernel):
        return tf.nn.conv2d(images, kernel, (2, 1), "SAME", "NCHW")

    assert "Pad" in compare(convolve, (batch, 3, 9, 8), (12, 3, 3, 2), tf.float32, exact=exact)


@needs_onednn
@pytest.mark.parametrize(("batch", "taps", "depth"), [(1, 13, 2), (2, 13, 2), (2, 3, 3)])
def test_groups(on_avx2, batch, taps, depth):
    def convolve(images, kernel):
        return tf.nn.conv2d(images, kernel, 1, "SAME")

    def exact(images, kernel):
        return tf.concat(list(map(convolve, tf.split(images, 2, 3), tf.split(kernel, 2, 3))), 3)

    shapes = (batch, 5, 4, 2 * depth), (taps, 3, depth, 6)
    assert "Pad" in compare(convolve, *shapes, tf.float32, exact=exact)


@needs_onednn
@pytest.mark.parametrize(
    ("convolve", "shape", "kernel"),
    [
        (lambda x, k: tf.nn.depthwise_conv2d(x, k, [1] * 4, "SAME"), (2, 9, 8, 3), (13, 13, 3, 2)),
        (
            lambda x, k: tf.nn.conv3d(x, k, [1, 2, 1, 1, 1], "SAME"),
            (2, 5, 4, 6, 2),
            (3, 3, 3, 2, 3),
        ),
        (
            lambda x, k: tf.nn.conv2d_transpose(x, k, (2, 16, 12, 3), 4),
            (2, 4, 3, 2),
            (16, 16, 3, 2),
        ),
    ],
)
def test_other_filter_gradients_in_pieces(convolve, shape, kernel):
    assert "Pad" in compare(convolve, shape, kernel, tf.float32)


@needs_onednn
@pytest.mark.parametrize("channels", [1, 3, 4, 12])
@pytest.mark.parametrize(
    ("shape", "taps", "stride"),
    [
        ((2, 8, 8), (1, 1), 2),
        ((1, 8, 6), (1, 1), 2),
        ((3, 9, 8), (1, 1), (3, 2)),
        ((2, 16, 16), (12, 1), 2),  # Its last piece has one tap.
        ((2, 4, 6, 8), (1, 1, 1), 2),
    ],
)
def test_a_strided_kernel_of_one_tap_on_few_channels(shape, taps, stride, channels):
    def convolve(images, kernel):
        return tf.nn.convolution(images, kernel, stride, "SAME")

    compare(convolve, (*shape, channels), (*taps, channels, 8), tf.float32)


@needs_onednn
def test_batched_products_use_onednn_also_if_tensorflow_came_first(monkeypatch):
    monkeypatch.setattr(onednn, "is_onednn_on", lambda: False)
    monkeypatch.setattr(cpu, "wants_onednn", lambda: True)
    ran = compare(
        lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"), (2, 7, 6, 2), (13, 13, 2, 3), tf.float32
    )
    assert "_MklBatchMatMulV2" in ran and "BatchMatMulV2" not in ran


def test_a_spectrum_that_is_computed_once_follows_the_weights():
    def tower(batch, context):
        frozen = slim.conv2d(batch["image"], 2, 13, scope="frozen")
        outputs = slim.conv2d(frozen, 1, 13, activation_fn=None, scope="trained")
        return Outputs({"size": outputs**2}, {"outputs": outputs})

    images = np.random.default_rng(0).normal(size=(2, 6, 5, 1)).astype(np.float32)
    batch = {"image": images, "key": np.arange(2)}
    plan = plan_for(Function(tower), batch, Stage("train", scopes="trained"), towers=2)
    rows = plan.slicing.arrange(batch)
    with TrainEngine(plan, {}) as trainer, PredictEngine(plan) as predictor:
        for _ in range(2):
            predictor.load(state := trainer.state())
            net = images
            for scope, activation in (("frozen", tf.nn.relu), ("trained", tf.identity)):
                net = tf.nn.conv2d(net, state[f"{scope}/weights"], 1, "SAME")
                net = activation(net + state[f"{scope}/biases"]).numpy()
            found = predictor.predict(rows)["predictions"]["outputs"]
            np.testing.assert_allclose(found, net, atol=1e-6)
            assert trainer.step(rows, 0.01).losses["loss"] == pytest.approx(np.mean(net**2), 1e-4)


def large(images, kernel):
    return tf.nn.conv2d(images, kernel, 1, "SAME")


NESTINGS = {
    "cond": lambda x, k: tf.cond(tf.reduce_max(x) > -9, lambda: large(x, k), lambda: x),
    "loop": lambda x, k: tf.map_fn(lambda image: large(image[None], k)[0], x),
    "function": lambda x, k: tf.function(large)(x, k),
    "compiled": lambda x, k: tf.function(large, jit_compile=True)(x, k[:3, :3]),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_nested_convolution_trains_and_is_served_on_avx2(nesting, on_avx2, tmp_path):
    class Nested(Model):
        task = Task()

        def tower(self, batch, context):
            outputs = NESTINGS[nesting](batch["x"], v1.get_variable("kernel", [13, 13, 2, 2]))
            return Outputs({"size": outputs**2}, {"outputs": outputs})

    data = {"x": np.random.default_rng(0).normal(size=(2, 6, 5, 2)).astype(np.float32)}
    settings = {"batch_size": 1, "train_steps": 1, "val_fraction": 0, "device": "cpu"}
    towers.train(Nested, data, model_dir=tmp_path / "run", **settings)
    path = towers.export(tmp_path / "run", tmp_path / "export", model=Nested)["path"]
    kernel = tf.train.load_variable(str(tmp_path / "run"), "kernel")
    wanted = large(data["x"], kernel[:3, :3] if nesting == "compiled" else kernel)[:1]
    served = LoadedModel(path).run(TENSOR, {"x": data["x"][:1]})
    np.testing.assert_allclose(served["outputs"], wanted, atol=1e-5)


@needs_onednn
@pytest.mark.parametrize(
    ("convolve", "shape", "kernel"),
    [
        (
            lambda x, k: tf.nn.depthwise_conv2d(x, k, [1, 4, 4, 1], "SAME"),
            (2, 18, 9, 8),
            (7, 14, 8, 2),
        ),
        (lambda x, k: tf.nn.conv2d(x, k, (2, 3), "VALID"), (2, 8, 13, 1), (3, 5, 1, 4)),
        (
            lambda x, k: tf.nn.conv3d(x, k, [1, 2, 2, 2, 1], "SAME"),
            (2, 5, 4, 6, 2),
            (3, 3, 3, 2, 1),
        ),
    ],
)
def test_a_strided_input_gradient_of_lone_channels(convolve, shape, kernel):
    assert "GatherV2" in compare(convolve, shape, kernel, tf.float32)
