import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import towers
from towers import KerasModel, Stage, UserError
from towers.checking import make_report
from towers.internals.console import log

_rng = np.random.default_rng(0)
FEATURES, LABELS = _rng.normal(size=(6, 4)).astype(np.float32), np.arange(6) % 3
IMAGES = _rng.integers(0, 256, (6, 32, 32, 3), np.uint8)
ONE_STEP = {"train_steps": 1, "batch_size": 6, "optimizer": "sgd", "learning_rate": 1.0}


def sequential(*stack, shape=(4,)):
    return keras.Sequential([keras.Input(shape), *stack])


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture
def train(tmp_path):
    """Trains on all samples at once, on two towers, and returns each step's loss."""

    def run(model, data=(FEATURES, LABELS), **settings):
        losses = []
        settings = {"model_dir": tmp_path, "num_gpus": 2, "device": "cpu", **ONE_STEP, **settings}
        hooks = [lambda step: losses.append(step.losses["loss"])]
        towers.train(model, data, val_fraction=0, schedule="constant", hooks=hooks, **settings)
        return losses

    return run


@pytest.fixture
def messages(caplog):
    log.addHandler(caplog.handler)
    yield caplog
    log.removeHandler(caplog.handler)


def cross_entropy(logits, labels=LABELS):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def test_an_uneven_step_is_keras_own_with_regularisers_and_a_frozen_layer(train):
    network = sequential(
        layers.Dense(5, "tanh", trainable=False),
        layers.Dense(5, "tanh", kernel_regularizer="l2", activity_regularizer="l1"),
        layers.Dense(3),
    )
    with tf.GradientTape() as tape:
        loss = cross_entropy(network(FEATURES)) + sum(network.losses)
    gradients = tape.gradient(loss, network.trainable_weights)
    expected = [w.numpy() for w in network.non_trainable_weights]
    expected += [(w - g).numpy() for w, g in zip(network.trainable_weights, gradients, strict=True)]

    assert train(KerasModel(network), num_gpus=4) == pytest.approx([float(loss)], rel=1e-5)
    for found, wanted in zip(network.get_weights(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize(("units", "activation"), [(3, "softmax"), (1, "sigmoid")])
def test_probabilities_get_the_loss_of_their_logits(train, units, activation):
    network, labels = sequential(layers.Dense(units, activation)), LABELS % max(units, 2)
    kind = "sparse_categorical" if units > 1 else "binary"
    expected = np.mean(keras.losses.get(f"{kind}_crossentropy")(labels[:, None], network(FEATURES)))
    assert train(KerasModel(network), (FEATURES, labels)) == pytest.approx([expected], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["mae", keras.losses.MeanAbsoluteError()])
def test_another_loss(train, loss):
    network, targets = sequential(layers.Dense(2)), FEATURES[:, :2]
    expected = np.mean(np.abs(network(FEATURES) - targets))
    model = KerasModel(network, loss=loss, task=towers.Task())
    assert train(model, (FEATURES, targets)) == pytest.approx([expected], rel=1e-5)


@pytest.mark.slow
def test_segmentation_leaves_ignored_pixels_out(train):
    network = sequential(layers.Conv2D(3, 1, activation="softmax"), shape=(None, None, 3))
    masks = np.array([0, 1, 2, 255], np.uint8)[IMAGES[..., 0] % 4]
    known = masks != 255
    expected = cross_entropy(np.log(network(IMAGES / 255))[known], masks[known].astype(int))
    losses = train(KerasModel(network, task="segmentation"), (IMAGES, masks))
    assert losses == pytest.approx([float(expected)], rel=1e-5)


def test_preprocess_gets_0_to_255_and_normalization_works(train, messages):
    scaling = layers.Normalization(mean=[1.0, 2.0, 3.0], variance=[900.0, 400.0, 100.0])
    network = sequential(scaling, layers.GlobalAvgPool2D(), layers.Dense(3), shape=(32, 32, 3))
    preprocess = keras.applications.resnet50.preprocess_input
    expected = cross_entropy(network(preprocess(IMAGES.astype(np.float32))))
    losses = train(KerasModel(network, preprocess=preprocess), (IMAGES, LABELS))
    assert losses == pytest.approx([float(expected)], rel=1e-4)
    assert "0 to 1" not in messages.text


def test_moving_statistics_are_updated_once_and_the_run_warns(train, messages):
    norm = layers.BatchNormalization(momentum=0.5)
    train(KerasModel(sequential(norm, layers.Dense(3))), num_gpus=3)
    np.testing.assert_allclose(norm.moving_mean.numpy(), FEATURES.mean(0) / 2, atol=1e-6)
    assert "BatchNormalization" in messages.text


def test_dropout_is_new_on_each_step_and_tower(train, messages):
    class Watched(KerasModel):
        def outputs(self, result, batch, context):
            if not context.training:
                return super().outputs(result, batch, context)
            code = tf.reduce_sum(tf.sign(tf.abs(result)) * 2.0 ** np.arange(16), 1)
            seen = tf.numpy_function(lambda code: masks.append(code[0]) or code, [code], tf.float32)
            return super().outputs(result + 0 * tf.reshape(seen, [-1, 1]), batch, context)

    masks = []
    network = sequential(layers.Dense(16), layers.Dropout(0.5))
    train(Watched(network), train_steps=3, learning_rate=1e-3)
    assert len(set(masks[:6])) == 6 and len(masks) == 7  # The last is the checkpoint's probe.
    assert "Dropout" in messages.text


@pytest.mark.slow
def test_batch_norm_outside_the_stage_keeps_the_promise():
    class HeadOnly(KerasModel):
        def stages(self):
            return [Stage("head", scopes="head"), Stage("whole")]

    network = sequential(layers.BatchNormalization(), layers.Dense(3, name="head"))
    report = make_report(HeadOnly(network), (FEATURES, LABELS), device="cpu")
    assert {c.stage for c in report.comparisons if not c.passed} == {"whole"}
    assert "Likely cause: Keras's BatchNormalization" in str(report)
    assert "cannot run in float64" in str(report)


def test_names_do_not_depend_on_earlier_models():
    def names():
        inner = keras.Sequential([layers.Dense(4), layers.Dense(4, name="fc_7", use_bias=False)])
        return list(
            KerasModel(sequential(inner, layers.Dense(4), layers.Dense(3))).initial_weights()
        )

    kernels = [
        "sequential/dense/kernel",
        "sequential/fc_7/kernel",
        "dense/kernel",
        "dense_1/kernel",
    ]
    first = names()
    assert first == names()
    assert [name for name in first if name.endswith("kernel")] == kernels


def test_evaluating_an_instance_needs_the_model_again(train, tmp_path):
    network = sequential(layers.Dense(3))
    train(KerasModel(network))
    with pytest.raises(UserError, match=r"model=towers\.KerasModel"):
        towers.evaluate(tmp_path, (FEATURES, LABELS))
    fresh = KerasModel(sequential(layers.Dense(3)))
    figures = towers.evaluate(tmp_path, (FEATURES, LABELS), model=fresh, device="cpu")
    assert figures["loss"] == pytest.approx(float(cross_entropy(network(FEATURES))), rel=1e-5)


def test_mistakes_get_a_remedy(train):
    with pytest.raises(UserError, match=r"Start it with keras\.Input"):
        KerasModel(keras.Sequential([layers.Dense(3)]))
    with pytest.raises(UserError, match="2 outputs, but the data has 3 classes"):
        train(KerasModel(sequential(layers.Dense(2))))


@pytest.mark.slow
def test_a_frozen_application_under_a_new_head(train):
    make = keras.applications.MobileNetV3Small
    base = make(input_shape=(32, 32, 3), include_top=False, weights=None, pooling="avg")
    base.trainable = False
    head = layers.Dense(3, "softmax")
    network = sequential(layers.RandomFlip(), base, head, shape=(32, 32, 3))
    before = base.get_weights()
    train(KerasModel(network, preprocess=lambda pixels: pixels), (IMAGES, LABELS % 2))
    assert all(map(np.array_equal, before, base.get_weights()))
    assert head.bias.numpy()[2] < 0  # No sample has that class.


def test_a_constraint_that_would_not_be_applied_is_refused(train):
    with pytest.raises(UserError, match="has weight constraints"):
        train(KerasModel(sequential(layers.Dense(3, kernel_constraint="non_neg"))))


def test_arrays_with_their_channels_first_are_refused(train):
    with pytest.raises(UserError, match=r"np\.moveaxis"):
        train("convnet", (np.moveaxis(IMAGES, 3, 1), LABELS))
