"""A broken contract gets a message that says what to change."""

import itertools

import pytest
import tensorflow as tf

from tests.engine_kit import Function, everything_batch, get_variable, plan_for
from towers import Loss, Model, Outputs, Stage, UserError
from towers.graph import TrainGraph

COUNTER = itertools.count()


def scaled(batch, name="body/v"):
    return batch["weight"] * get_variable(name, [])


def sound(batch, context):
    get_variable("body_aux/v", [])
    return Outputs({"loss": scaled(batch)})


@pytest.mark.parametrize(
    "tower, words",
    [
        (lambda b, c: Outputs({"l": tf.reduce_mean(scaled(b))}), "one row a sample"),
        (lambda b, c: Outputs({"l": scaled(b)}, {"p": tf.ones([5])}), "prediction 'p'"),
        (lambda b, c: Outputs({"l": Loss(scaled(b), b["words"])}), "one weight a sample"),
        (lambda b, c: Outputs({"l": scaled(b, f"v{next(COUNTER)}")}), "Tower 1 made the variable"),
        (lambda b, c: Outputs({"l": b["weight"] * tf.Variable(1.0)}), "get_variable"),
        (lambda b, c: Outputs({"l": c.all_sum(scaled(b))}), "all_sum differently"),
        (lambda b, c: Outputs({"l": b["picture"]}), "the data has only image"),
        (lambda b, c: Outputs({"l": tf.stop_gradient(scaled(b))}), "'train' has no gradient"),
        (lambda b, c: scaled(b), "must return towers.Outputs"),
    ],
)
def test_broken_towers(tower, words):
    with pytest.raises(UserError, match=words):
        TrainGraph(plan_for(Function(tower), everything_batch(7), towers=2))


@pytest.mark.parametrize(
    "stage, words",
    [
        (Stage("s", scopes="bod"), "matches no trainable variable.*body, body_aux"),
        (Stage("s", scopes="body_aux"), "'s' has no gradient"),
        (Stage("s", loss="other"), "returns the losses"),
    ],
)
def test_broken_stages(stage, words):
    with pytest.raises(UserError, match=words):
        TrainGraph(plan_for(Function(sound), everything_batch(7), stage))


class Optioned(Model):
    depth: int = 2
    widths: tuple[int, ...] = (1, 2)
    name: str | None = None


def test_options_are_parsed_by_their_annotations():
    model = Optioned(depth="3", widths="4, 8,16")
    assert model.options == {"depth": 3, "widths": (4, 8, 16), "name": None}
    with pytest.raises(UserError, match="Did you mean 'depth'"):
        Optioned(dept=1)
