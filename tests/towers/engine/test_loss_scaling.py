import numpy as np
import pytest
import tensorflow as tf

from tests.engine_kit import Function, get_variable, plan_for, step_with_gradients
from towers import Outputs, Stage
from towers.engine.graph import TowerGraph
from towers.engine.loss_scaling import INITIAL_SCALE, STEPS_TO_DOUBLE
from towers.engine.sessions import TrainEngine

SCALE, STEPS = "optimizer/s/loss_scale", "optimizer/s/steps_at_loss_scale"


def tower(batch, context):
    weight = get_variable("v", [], initializer=tf.compat.v1.ones_initializer())
    return Outputs({"loss": tf.cast(batch["features"] * weight, tf.float32) * batch["factor"]})


def batch_of(*factors):
    ones = np.ones(len(factors), np.float32)
    return {"features": ones, "factor": np.float32(factors), "key": np.arange(len(factors))}


@pytest.fixture(params=[False, True], ids=["cpu", "mirrored"])
def started(request):
    def start(state):
        options = {"precision": "float16"}
        stage = Stage("s", optimizer="sgd")
        plan = plan_for(Function(tower), batch_of(1, 1), stage, 2, request.param, **options)
        engine = TrainEngine(plan, state)
        request.addfinalizer(engine.close)
        return engine, lambda *f: step_with_gradients(engine, plan.slicing.arrange(batch_of(*f)), 1)

    return start


def test_state_that_would_be_rounded_gets_a_notice():
    def averaging(batch, context):
        average = get_variable("average", [], trainable=False)
        context.update(average, average * 0.9999)
        return tower(batch, context)

    plan = plan_for(Function(averaging), batch_of(1), precision="float16")
    assert "average is updated in float16" in TowerGraph(plan, training=True).notices[0]


def test_the_scale_saves_small_gradients_and_follows_overflows_on_all_towers(started):
    engine, step = started({})
    assert np.float16(2.0**-27) == 0
    assert step(2.0**-26, 2.0**-26).gradients["v"] == 2.0**-26

    before = engine.state()["v"]
    result = step(1, 6)  # Only the second tower overflows.
    assert (result.applied, result.overflowed) == (False, True)
    for home in range(len(engine.graph.plan.placement.homes)):
        assert (engine.state(home)["v"], engine.state(home)[SCALE]) == (before, INITIAL_SCALE / 2)

    result = step(1, np.nan)
    assert (result.applied, result.overflowed) == (False, False)

    resumed, step = started(engine.state() | {STEPS: np.float32(STEPS_TO_DOUBLE - 1)})
    assert step(1, 6).gradients["v"] == 3.5
    assert (resumed.state()[SCALE], resumed.state()[STEPS]) == (INITIAL_SCALE, 0)
