"""With shards, no bit may follow the devices."""

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

from tests.engine_kit import (
    Everything,
    Function,
    assert_close,
    everything_batch,
    get_variable,
    plan_for,
    run_steps,
)
from towers import Outputs, Stage, layers
from towers.engine.sessions import PredictEngine, TrainEngine
from towers.engine.slicing import Slicing
from towers.engine.train_graph import TrainGraph
from towers.engine.variables import digest
from towers.errors import UserError

STAGE = Stage("s", optimizer="adam", clip_norm=0.5, average_decay=0.9)


@pytest.mark.parametrize("size, precision", [(7, "float32"), (3, "float32"), (7, "float16")])
def test_the_state_is_the_same_on_any_devices(size, precision):
    batches = [everything_batch(size, seed) for seed in range(6)]
    layouts = [(1, False), (3, True), (4, False)]
    states = [
        run_steps(Everything(), batches, STAGE, towers=n, mirrored=m, shards=4, precision=precision)
        for n, m in layouts
    ]
    assert states[0][1]["optimizer/s/updates"] > 1
    assert len({digest(state) for _, state in states}) == 1
    assert len({result.losses["loss"] for result, _ in states}) == 1


def test_shards_take_the_step_of_one_tower_and_evaluate_alike():
    batch = everything_batch(7)
    plain, _ = run_steps(Everything(), [batch])
    sharded, state = run_steps(Everything(), [batch], towers=2, shards=3)
    assert_close(sharded.gradients, plain.gradients, 1e-5)
    logits = []
    for towers in (1, 3):
        plan = plan_for(Everything(), batch, towers=towers, shards=3)
        with PredictEngine(plan) as engine:
            engine.load(state)
            logits.append(engine.predict(plan.slicing.arrange(batch))["predictions"]["logits"])
    assert logits[0].tobytes() == logits[1].tobytes()


def test_sums_and_gathers_span_the_shards_and_have_gradients():
    def tower(batch, context):
        rows = slim.fully_connected(batch["weight"][:, None] + 1, 3, tf.tanh)
        similarity = tf.matmul(rows, context.all_gather(rows), transpose_b=True)
        count = context.all_sum(tf.reduce_sum(tf.ones_like(batch["label"], tf.int32)))
        metrics = {"count": tf.fill(tf.shape(rows)[:1], count)}
        return Outputs({"loss": tf.reduce_logsumexp(similarity, 1)}, metrics=metrics)

    batches = [everything_batch(5)]
    plain, _ = run_steps(Function(tower), batches)
    sharded, _ = run_steps(Function(tower), batches, towers=2, shards=3)
    assert_close(sharded.gradients, plain.gradients, 1e-5)
    assert sharded.losses["count"] == pytest.approx(5)


@pytest.mark.parametrize("hardware", [{"towers": 2}, {"shards": 3}])
def test_a_gradient_penalty_goes_through_batch_norm(hardware):
    def tower(batch, context):
        image = tf.identity(batch["image"])
        net = layers.batch_norm(slim.conv2d(image, 3, 3, activation_fn=tf.tanh), context)
        [slope] = tf.gradients(tf.sin(net), image)
        return Outputs({"penalty": slope**2})

    alone, _ = run_steps(Function(tower), [everything_batch(5)])
    apart, _ = run_steps(Function(tower), [everything_batch(5)], **hardware)
    assert_close(apart.gradients, alone.gradients, 1e-4)


def test_no_addition_is_left_to_choose_its_own_order():
    def tower(batch, context):
        x = batch["weight"] * get_variable("v", [])
        return Outputs({"loss": tf.add_n([tf.sin(x), tf.cos(x), tf.exp(x), x])})

    plan = plan_for(Function(tower), everything_batch(4), shards=4)
    with TrainEngine(plan, {}) as engine:
        rows = plan.slicing.arrange(everything_batch(4))
        trace = engine.step(rows, 0.1, reads=["trace"]).tensors["trace"]
    nodes = [node for part in trace.partition_graphs for node in part.node]
    assert {node.attr["N"].i for node in nodes if "AddN" in node.op} == {2}


@pytest.mark.parametrize("norm, waiting", [(False, [1, 3]), (True, [])])
def test_shards_of_one_gpu_wait_for_each_other_unless_they_must_meet(norm, waiting):
    plan = plan_for(Everything(norm=norm), everything_batch(4), None, 2, False, "gpu", shards=4)
    towers = TrainGraph(plan).towers
    waits = [bool(tower.values["head/weights"].op.control_inputs) for tower in towers]
    assert np.flatnonzero(waits).tolist() == waiting


def test_hosts_hold_the_same_shards_that_one_would():
    alone = Slicing(11, 1, shards=5)
    hosts = [Slicing(11, 2, 1, 2, host, shards=5) for host in range(2)]
    assert [each.tower_sizes for each in hosts] == [[3, 2, 2], [2, 2]]
    for method in (Slicing.positions, Slicing.seats):
        assert np.concatenate(list(map(method, hosts))).tolist() == method(alone).tolist()


def test_a_sum_inside_a_cond_is_refused():
    def tower(batch, context):
        x = batch["weight"] * get_variable("v", [])
        total = tf.cond(context.progress > 0, lambda: context.all_sum(x[0]), lambda: x[0])
        return Outputs({"loss": x * total})

    with pytest.raises(UserError, match=r"inside tf\.cond"):
        TrainGraph(plan_for(Function(tower), everything_batch(4), shards=2))


def test_gpu_switches_hold_only_within_an_engine():
    from tensorflow.python.framework import config

    def switches():
        return config.tensor_float_32_execution_enabled(), config.is_op_determinism_enabled()

    plan = plan_for(Everything(), everything_batch(4), device_type="gpu", shards=2, tf32=False)
    with plan.placement.gpu_arithmetic():
        assert switches() == (False, True)
    assert switches() == (True, False)
