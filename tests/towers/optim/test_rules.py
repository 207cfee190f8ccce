"""Several steps on three towers, against a linear model written in NumPy alone."""

import numpy as np
import pytest
import tensorflow as tf

from tests.engine_kit import Function, assert_close, get_variable, run_steps
from towers import Outputs, Stage

RNG = np.random.default_rng(0)
START = {"w": RNG.normal(size=(4, 2)).astype("f"), "b": RNG.normal(size=2).astype("f")}
BATCHES = [
    {
        "x": RNG.normal(size=(7, 4)).astype("f"),
        "y": RNG.normal(size=(7, 2)).astype("f"),
        "key": np.arange(7),
    }
    for _ in range(6)
]
RATE = 0.05


def linear(batch, context):
    seen = get_variable("seen", [], initializer=0.0, trainable=False)
    context.update(seen, seen + tf.reduce_mean(batch["x"]))
    get_variable("unreached", [2, 2], initializer=1.0)
    error = batch["x"] @ get_variable("w", [4, 2]) + get_variable("b", [2]) - batch["y"]
    return Outputs({"squares": tf.reduce_sum(error**2, 1)})


def simulate(stage):
    weights = {name: value.astype(float) for name, value in START.items()}
    average, m, v = dict(weights), dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for t, batch in enumerate(BATCHES, 1):
        error = batch["x"] @ weights["w"] + weights["b"] - batch["y"]
        grads = {"w": 2 * batch["x"].T @ error / 7, "b": 2 * error.mean(0)}
        if stage.optimizer == "adamw":
            weights["w"] = weights["w"] * (1 - RATE * stage.weight_decay)
        else:
            grads["w"] += stage.weight_decay * weights["w"]
        norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
        for name, g in grads.items():
            g = g * min(1, stage.clip_norm / norm) if stage.clip_norm else g
            if stage.optimizer == "momentum":
                m[name] = stage.momentum * m[name] + g
                g = g + stage.momentum * m[name] if stage.nesterov else m[name]
            elif stage.optimizer != "sgd":
                m[name], v[name] = 0.9 * m[name] + 0.1 * g, 0.999 * v[name] + 0.001 * g**2
                g = m[name] / (1 - 0.9**t) / np.sqrt(v[name] / (1 - 0.999**t))
            weights[name] = weights[name] - RATE * g
            decay = min(stage.average_decay, (1 + t) / (10 + t))
            average[name] = decay * average[name] + (1 - decay) * weights[name]
    return weights | {f"average/{name}": value for name, value in average.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd"},
        {"optimizer": "sgd", "clip_norm": 0.5},
        {"optimizer": "momentum", "momentum": 0.8},
        {"optimizer": "momentum", "nesterov": True},
        {"optimizer": "adam"},
        {"optimizer": "adamw", "clip_norm": 0.5},
    ],
    ids=str,
)
def test_steps_match_numpy(settings):
    stage = Stage("train", weight_decay=0.3, average_decay=0.35, **settings)
    _, state = run_steps(Function(linear), BATCHES, stage, START, RATE, towers=3)
    expected = simulate(stage)
    assert_close({name: state[name] for name in expected}, expected, 1e-5)
    assert state["seen"] == pytest.approx(sum(batch["x"].mean() for batch in BATCHES), abs=1e-5)
    assert (state["unreached"] == 1).all()


@pytest.mark.parametrize("options", [{}, {"mirrored": True}, {"accumulate": 2}], ids=str)
def test_a_step_that_is_not_finite_changes_nothing(options):
    stage = Stage("train", optimizer="adamw", weight_decay=0.1, average_decay=0.5)
    poisoned = BATCHES[1] | {"x": np.where(np.arange(7)[:, None] == 2, np.inf, BATCHES[1]["x"])}
    runs = ([BATCHES[0], poisoned, BATCHES[2]], [BATCHES[0], BATCHES[2]])
    skipped, clean = (
        run_steps(Function(linear), b, stage, START, towers=2, **options) for b in runs
    )
    assert_close(skipped[1], clean[1], 0)


def test_the_caller_s_arrays_are_never_written_to():
    state = {name: value.copy() for name, value in START.items()}
    run_steps(Function(linear), BATCHES, state=state)
    assert_close(state, START, 0)
