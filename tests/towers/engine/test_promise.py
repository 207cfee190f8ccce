"""The same step on any number of towers."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.engine_kit import (
    Everything,
    Function,
    assert_close,
    everything_batch,
    get_variable,
    plan_for,
    run_steps,
    runs_bfloat16,
    step_with_gradients,
)
from towers import Loss, Outputs, Stage
from towers.engine.sessions import PredictEngine, TrainEngine

STAGE = Stage("train", optimizer="adam", weight_decay=0.01, average_decay=0.9, clip_norm=5)
BATCHES = [everything_batch(7, seed) for seed in range(20)]


@functools.cache
def one_tower(steps, norm=True, accumulate=1):
    return run_steps(Everything(norm=norm), BATCHES[:steps], STAGE, accumulate=accumulate)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("towers", range(1, 9))
def test_gradients_and_twenty_steps_match_one_device(towers, mirrored):
    plan = plan_for(Everything(), BATCHES[0], STAGE, towers, mirrored)
    with TrainEngine(plan, {}) as engine:
        results = [
            step_with_gradients(engine, plan.slicing.arrange(batch), 0.05, 0.4) for batch in BATCHES
        ]
        states = [engine.state(home) for home in range(len(plan.placement.homes))]
    assert_close(results[0].gradients, one_tower(1)[0].gradients, 1e-4)
    assert results[0].losses == pytest.approx(one_tower(1)[0].losses, rel=1e-5)
    assert_close(states[0], one_tower(20)[1], 1e-4)
    for copy in states[1:]:
        assert_close(copy, states[0], 0)


def test_the_difference_vanishes_in_float64():
    one, many = (
        run_steps(Everything(), BATCHES, STAGE, towers=n, precision="float64")[1] for n in (1, 3)
    )
    assert_close(many, one, 1e-11)


@pytest.mark.parametrize("towers, passes, mirrored", [(1, 2, False), (3, 3, False), (2, 7, True)])
def test_accumulation_takes_the_same_step_without_batch_norm(towers, passes, mirrored):
    result, state = run_steps(
        Everything(norm=False),
        BATCHES[:3],
        STAGE,
        towers=towers,
        accumulate=passes,
        mirrored=mirrored,
    )
    assert result.losses == pytest.approx(one_tower(3, norm=False)[0].losses, rel=1e-5)
    assert_close(state, one_tower(3, norm=False)[1], 1e-4)


def test_with_batch_norm_the_result_depends_on_the_passes_but_not_on_the_towers():
    _, state = run_steps(Everything(), BATCHES[:3], STAGE, towers=3, accumulate=2)
    assert_close(state, one_tower(3, accumulate=2)[1], 1e-4)
    with pytest.raises(AssertionError):
        assert_close(state, one_tower(3)[1], 1e-4)


@pytest.mark.parametrize("towers, mirrored", [(1, False), (2, True)])
def test_state_from_four_towers_continues_on_others(towers, mirrored):
    _, half = run_steps(Everything(), BATCHES[:10], STAGE, towers=4)
    _, state = run_steps(Everything(), BATCHES[10:], STAGE, half, towers=towers, mirrored=mirrored)
    assert_close(state, one_tower(20)[1], 1e-4)


def test_moving_statistics_take_one_update_from_the_global_batch():
    _, state = run_steps(Everything(), BATCHES[:1], towers=8, rate=0.0)
    image = BATCHES[0]["image"].astype(np.float32) / 255
    net = tf.nn.conv2d(image, state["trunk/weights"], 1, "SAME").numpy().reshape(-1, 4)
    expected = {"mean": 0.1 * net.mean(0), "variance": 0.9 + 0.1 * net.var(0, ddof=1)}
    assert_close({k: state[f"trunk/BatchNorm/moving_{k}"] for k in expected}, expected, 1e-5)


def test_a_frozen_scope_keeps_its_weights_and_statistics_and_stages_keep_their_own_slots():
    _, first = one_tower(3)
    _, second = run_steps(Everything(), BATCHES[:2], Stage("head", scopes="head"), first, towers=2)
    changed = {name for name in first if not np.array_equal(first[name], second.get(name))}
    assert changed == {f"{p}head/{v}" for p in ("", "average/") for v in ("weights", "biases")}
    assert {name for name in second if name not in first} == {
        "optimizer/head/updates",
        *(f"optimizer/head/head/{v}/{slot}" for v in ("weights", "biases") for slot in "mv"),
    }


def test_a_frozen_part_has_the_same_weights_in_training_as_in_evaluation():
    _, state = one_tower(3)

    def tower(batch, context):
        frozen = tf.reduce_sum(get_variable("embedding", [5, 3]))
        return Outputs(
            {"loss": tf.ones_like(batch["weight"]) * frozen + get_variable("b", [], None, 0)}
        )

    result, _ = run_steps(Function(tower), BATCHES[:1], Stage("later", scopes="b"), state)
    assert result.losses["loss"] == pytest.approx(state["average/embedding"].sum(), rel=1e-5)
    assert result.losses["loss"] != pytest.approx(state["embedding"].sum(), rel=1e-3)


@pytest.mark.parametrize("towers", [1, 3, 8])
def test_the_loss_is_the_global_mean_with_the_regulariser_counted_once(towers):
    def tower(batch, context):
        v = get_variable("v", [], initializer=2.0, regularizer=lambda v: 10 * v)
        return Outputs(
            {"plain": v * batch["weight"], "weighted": Loss(v * batch["x"], batch["weight"])}
        )

    batch = BATCHES[0] | {"x": np.arange(7, dtype=np.float32)}
    result, _ = run_steps(Function(tower), [batch], towers=towers)
    slope = batch["weight"].mean() + np.average(batch["x"], weights=batch["weight"]) + 10
    assert result.losses["loss"] == pytest.approx(2 * slope)
    assert result.gradients["v"] == pytest.approx(slope)


def test_a_loss_whose_weights_are_all_zero_is_zero():
    batch = BATCHES[0] | {"weight": np.zeros(7, np.float32)}
    result, _ = run_steps(Everything(), [batch], towers=2)
    assert result.applied and result.losses["size"] == 0


@pytest.mark.parametrize("mirrored", [False, True])
def test_one_metric_can_be_fetched_alone_and_training_goes_on(mirrored):
    plan = plan_for(Everything(), BATCHES[0], STAGE, 3, mirrored)
    rows = plan.slicing.arrange(BATCHES[0])
    with TrainEngine(plan, {}) as engine:
        graph = engine.graph
        feed = {graph.inputs[name]: values for name, values in rows.items()}
        alone = engine.session.run(graph.turns[0].report["size"], feed)
        assert engine.step(rows, 0.05).losses["size"] == alone


@pytest.mark.parametrize("towers", [3, 8])
def test_predictions_do_not_depend_on_the_towers(towers):
    def logits(count):
        plan = plan_for(Everything(), BATCHES[0], towers=count)
        with PredictEngine(plan) as engine:
            engine.load(one_tower(3)[1])
            return engine.predict(plan.slicing.arrange(BATCHES[0]))["predictions"]["logits"][:7]

    np.testing.assert_allclose(logits(towers), logits(1), atol=1e-5)


def test_xla_matches_the_plain_result():
    result, _ = run_steps(Everything(), BATCHES[:1], STAGE, towers=2, xla=True)
    assert_close(result.gradients, one_tower(1)[0].gradients, 1e-4)


def test_xla_compiles_on_every_tower():
    plan = plan_for(Everything(), BATCHES[0], towers=2, xla=True)
    with TrainEngine(plan, {}) as engine:
        metadata = engine.step(plan.slicing.arrange(BATCHES[0]), 0.1, reads=["trace"]).tensors[
            "trace"
        ]
    nodes = (node for graph in metadata.partition_graphs for node in graph.node)
    assert {node.device[-5:] for node in nodes if node.op == "_XlaRun"} == {"CPU:1", "CPU:2"}


@runs_bfloat16
def test_bfloat16_keeps_float32_weights_and_stays_near_float32():
    result, state = run_steps(Everything(), BATCHES[:1], STAGE, towers=2, precision="bfloat16")
    assert state["trunk/weights"].dtype == np.float32
    assert_close(result.gradients, one_tower(1)[0].gradients, 0.05)
