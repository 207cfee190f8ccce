"""What a researcher may get wrong is said, and points at the researcher's own line."""

import logging
import traceback

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

import towers
from tests.own_kit import POINTS, Line, line_with, stop_at, train
from towers import Outputs, UserError
from towers.cli.main import main
from towers.config.scopes import in_scopes


def line_and(extra, **stage):
    class Extended(line_with(**stage)):
        def tower(self, batch, context):
            outputs = super().tower(batch, context)
            more = extra(batch, outputs.predictions["y"])
            return Outputs({**outputs.losses, **(more if isinstance(more, dict) else {})})

    return Extended


@pytest.fixture
def warnings(caplog):
    (logger := logging.getLogger("towers")).addHandler(caplog.handler)
    yield lambda: caplog.text
    logger.removeHandler(caplog.handler)


def test_scopes_can_exclude():
    names = ("a/x", "a/b/x", "a/b/c/x", "ab/x")
    assert [in_scopes(name, "!a/b") for name in names] == [True, False, False, True]
    assert [in_scopes(n, ("a", "!a/b", "a/b/c")) for n in names] == [True, False, True, False]
    assert [in_scopes(name, ("!a", "a/b")) for name in names] == [False, True, True, True]
    assert set(towers.gradients(line_with(scopes="!body"), POINTS)) == {
        "head/weights",
        "head/biases",
    }
    with pytest.raises(UserError, match="'!bdoy', which matches no"):
        towers.gradients(line_with(scopes="!bdoy"), POINTS)


def test_a_loss_that_no_stage_trains(tmp_path):
    with pytest.raises(UserError, match="No stage trains the loss 'size'"):
        train(tmp_path, line_and(lambda batch, y: {"size": y**2}, loss="squares"))


@pytest.mark.parametrize(
    "weights, words",
    [
        (
            {"body/layer/weights": (3, 4), "body/layer/bias": (4,)},
            "No variable takes .*layer/bias\\.",
        ),
        ({"body/layer/biases": (4,)}, "No weights were loaded for body/layer/weights,"),
        (
            {"body/layer/weights": (4, 3), "body/layer/biases": (4,)},
            "loaded for body/layer/weights,",
        ),
    ],
)
def test_weights_that_miss_their_variable(weights, words, tmp_path):
    class Loaded(line_with(scopes="head")):
        def initial_weights(self):
            return {name: np.ones(shape) for name, shape in weights.items()}

    with pytest.raises(UserError, match=words):
        train(tmp_path, Loaded)


def test_a_print_runs_on_every_tower(tmp_path):
    stream = f"file://{tmp_path}/printed"

    def show(batch, y):
        tf.print(tf.size(y), output_stream=stream)
        tf.cond(
            tf.reduce_max(y) < 1e9, lambda: (tf.print(7, output_stream=stream), y)[1], lambda: y
        )

    model = line_and(show)
    towers.gradients(model, POINTS, num_gpus=2)
    assert sorted((tmp_path / "printed").read_text().split()) == ["2", "3", "7", "7"]


def test_an_assert_stops_the_step_and_shows_its_line(tmp_path):
    model = line_and(lambda batch, y: tf.debugging.assert_less(y, -100.0, message="too high"))
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        train(tmp_path, model, num_gpus=2)
    assert "too high" in str(caught.value) and "assert_less(y" in str(caught.value)
    assert "engine/" not in str(caught.value) and not list(tmp_path.glob("checkpoints/*"))


def test_a_gradient_that_is_not_finite_names_its_variable_op_and_line(tmp_path, warnings):
    train(
        tmp_path,
        line_and(lambda batch, y: {"root": tf.sqrt(0 * y)}),
        hooks=[stop_at(1)],
        num_gpus=2,
    )
    assert "the gradient of head/biases is not finite" in warnings()
    assert "(Sqrt)" in warnings() and "tf.sqrt(0 * y)" in warnings()


def test_a_loss_that_is_not_finite_fails_the_step_although_its_gradient_is(tmp_path, warnings):
    model = line_and(lambda batch, y: {"log": tf.math.log(-1 - batch["y"] ** 2)})
    with pytest.raises(towers.TrainingError, match="10 steps in a row"):
        train(tmp_path, model, train_steps=12)
    assert "the loss log is not finite" in warnings() and "(Log)" in warnings()


def test_a_nan_in_the_data_is_named(tmp_path, warnings):
    train(tmp_path, data=POINTS | {"x": POINTS["x"] * np.nan}, hooks=[stop_at(1)])
    assert "The batch's 'x' holds a NaN" in warnings()


class Misshapen(Line):
    def read_data(self, data_dir):
        return POINTS

    def tower(self, batch, context):
        return slim.fully_connected(batch["x"], 4) @ batch["x"]


def test_an_error_shows_the_users_frames_first(tmp_path, capsys, monkeypatch):
    with pytest.raises(ValueError) as caught:
        towers.check(Misshapen)
    assert [f.name for f in traceback.extract_tb(caught.tb)][1:] == ["check", "tower"]
    command = ["train", f"--model={__file__}:Misshapen", f"--model_dir={tmp_path}"]
    assert main(command) == 1
    shown = capsys.readouterr().err.partition("Traceback")[2]
    assert shown.count("File ") == 1 and '@ batch["x"]' in shown and "Dimensions must" in shown
    monkeypatch.setenv("TOWERGRAD_TRACEBACK", "1")
    with pytest.raises(ValueError):
        main(command)
