"""One step's gradients, finite differences, the eager call and the summary."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

import towers
from tests.own_kit import POINTS, Line, stop_at, train
from tests.tiny_models import BatchNormNet, SmallSegDecNet
from towers.checking import make_report
from towers.cli.main import main


def test_the_gradients_are_those_of_the_textbook_and_of_the_first_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = towers.gradients(Line, POINTS, num_gpus=3, val_fraction=0)
    assert not list(tmp_path.iterdir())
    w, x, y = found.weights, found.batch["x"], found.batch["y"]
    np.testing.assert_array_equal(x, POINTS["x"][found.batch["index"]])
    hidden = np.tanh(x @ w["body/layer/weights"])
    slope = 2 * (hidden @ w["head/weights"] - y[:, None]) / len(y)
    np.testing.assert_allclose(found["head/weights"], hidden.T @ slope, rtol=1e-4)
    after = train("run", optimizer="sgd", train_steps=1, learning_rate=1, warmup=0)
    for name, gradient in found.items():
        np.testing.assert_allclose(after[name], w[name] - gradient, rtol=1e-4, atol=1e-6)


def with_hidden(change):
    class Changed(Line):
        def tower(self, batch, context):
            hidden = change(slim.fully_connected(batch["x"], 4, tf.tanh, scope="body"), context)
            y = slim.fully_connected(hidden, 1, None, scope="head")[:, 0]
            return towers.Outputs({"squares": (y - batch["y"]) ** 2})

    return Changed


@pytest.mark.parametrize("when", ["early", "late"])
def test_samples_that_are_mixed_only_at_one_end_of_a_stage_fail(when):
    def change(net, context):
        is_on = context.progress > 0.95 if when == "late" else context.progress < 0.05
        return net - tf.cast(is_on, net.dtype) * tf.reduce_mean(net, 0)

    with pytest.raises(AssertionError, match=f"{when} in the stage"):
        towers.check(with_hidden(change), POINTS, train_steps=100)


@tf.custom_gradient
def _a_tenth_off(x):
    return tf.sin(x), lambda upstream: 1.1 * tf.cos(x) * upstream


def _without_gradient(net, context):
    return net + tf.ensure_shape(tf.numpy_function(np.sin, [net], net.dtype), net.shape)


@pytest.mark.parametrize("change", [lambda net, _: _a_tenth_off(net), _without_gradient])
def test_a_gradient_that_is_wrong_on_every_tower_fails(change):
    report = make_report(with_hidden(change), POINTS)
    assert all(each.passed for each in report.comparisons) and not report.passed
    assert "the slope along body" in str(report) and "along head" not in str(report)
    towers.check(with_hidden(change), POINTS, finite_differences=False)


def test_a_gradient_that_is_stopped_on_purpose_passes():
    model = with_hidden(lambda net, _: tf.stop_gradient(2 * net) - net)
    [slopes] = towers.check(model, POINTS).slopes
    assert 0 < slopes.largest_error < 1e-4


@pytest.mark.parametrize("training", [True, False])
def test_the_eager_call_has_the_weights_and_the_batch_of_a_run(training, tmp_path):
    first, second = (towers.debug(BatchNormNet, training=training) for _ in range(2))
    np.testing.assert_array_equal(first.losses["class"], second.losses["class"])
    loss = towers.gradients(BatchNormNet, num_gpus=2).losses["class"]
    assert (np.mean(first.losses["class"]) == pytest.approx(loss, 1e-5)) == training


def test_it_takes_a_runs_last_weights(tmp_path):
    train(tmp_path, hooks=[stop_at(4)], average_decay=0.9)
    found = towers.debug(Line, POINTS, model_dir=tmp_path, step=5).losses["squares"]
    steps = []
    train(tmp_path, hooks=[steps.append])
    assert np.mean(found) == pytest.approx(steps[0].losses["loss"], 1e-5)


def test_segdecnet_runs_eagerly():
    found = towers.debug(SmallSegDecNet).losses["seg"]
    assert np.mean(found.values) == pytest.approx(
        towers.gradients(SmallSegDecNet).losses["seg"], 1e-4
    )


def test_the_summary_of_resnet18_has_the_published_counts():
    data = np.zeros((4, 224, 224, 3), np.uint8), np.array([0, 999, 0, 999])
    found = towers.summary("resnet18", data, depth=1, val_fraction=0)
    assert found.total["parameters"] == 11_689_512
    assert found.total["flops"] == pytest.approx(2 * 1.814e9, 1e-3)
    shapes = {row.scope: row.shape for row in found.rows}
    assert (shapes["layer2"], shapes["fc"]) == ((28, 28, 128), (1000,))


def test_the_summary_follows_an_embedding_and_an_einsum():
    class Words(Line):
        def tower(self, batch, context):
            net = tf.gather(tf.compat.v1.get_variable("words/table", [9, 7]), batch["words"])
            net = tf.einsum("...i,ij->...j", net, tf.compat.v1.get_variable("mix/kernel", [7, 3]))
            return towers.Outputs({"size": net})

    rows = towers.summary(Words, {"words": np.zeros((4, 5), int)}).rows
    assert [(row.shape, row.flops) for row in rows] == [((5, 7), 0), ((5, 3), 2 * 5 * 7 * 3)]


def test_the_summary_of_a_keras_model():
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "softmax", name="head")])
    model, data = towers.KerasModel(network), (POINTS["x"], POINTS["y"] > 0)
    [row], [loss] = towers.summary(model, data).rows, towers.debug(model, data).losses.values()
    assert np.mean(loss.values) == pytest.approx(towers.gradients(model, data).losses["loss"], 1e-5)
    assert (row.scope, row.shape, row.parameters, row.flops) == ("head", (2,), 8, 12)


def test_the_summary_as_a_command(capsys):
    assert main(["summary", "--set", "width=2", "--set", "features=4", "--depth=1", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert {row["scope"]: row["stages"][0] for row in rows} == {"segment": "seg", "decision": "dec"}
