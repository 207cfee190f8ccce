"""A broken contract gets a message that says what to change."""

import itertools

import pytest
import tensorflow as tf
import tf_slim as slim

from tests.engine_kit import Function, everything_batch, get_variable, plan_for
from towers import Loss, Model, Outputs, Stage, UserError, layers
from towers.engine.train_graph import TrainGraph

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
        (lambda b, c: Outputs(scaled(b)), "takes dictionaries"),
        (lambda b, c: Outputs({"l": scaled(b)[:, None] - b["weight"]}), "squeeze the first"),
        (lambda b, c: Outputs({"l": scaled(b) + scaled(b)}), "exists already"),
        (lambda b, c: slim.conv2d(b["image"], 1, 1, scope="a", reuse=True), "does not exist"),
        (lambda b, c: scaled(b, "average/v"), "Rename that scope"),
        (lambda b, c: tf.compat.v1.train.get_or_create_global_step(), "context.progress"),
        (lambda b, c: get_variable("v", [], constraint=abs), "has a constraint"),
        (lambda b, c: slim.batch_norm(b["image"]), "towers.layers.batch_norm"),
        (lambda b, c: layers.batch_norm(b["image"]), "normalizer_params"),
        (lambda b, c: tf.compat.v1.assign(get_variable("v", []), 1.0), "context.update"),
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
    sizes: list[int] = []


def test_options_are_parsed_by_their_annotations():
    model = Optioned(depth="3", widths="4, 8,16", sizes="8,8")
    assert model.options == {"depth": 3, "widths": (4, 8, 16), "name": None, "sizes": [8, 8]}
    with pytest.raises(UserError, match="Did you mean 'depth'"):
        Optioned(dept=1)
