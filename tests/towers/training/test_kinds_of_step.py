"""Stages that alternate train ops, that only collect, and whose samples see each other."""

import numpy as np
import pytest
import tensorflow as tf

import towers
from tests.engine_kit import Function, assert_close, get_variable, plan_for, run_steps
from tests.own_kit import POINTS, assert_same_bits, stop_at, train
from towers import Collect, Outputs, Stage, Turn, UserError
from towers.engine.sessions import PredictEngine

BATCH = {"x": POINTS["x"][:7], "key": np.arange(7)}
OPTIONS = [{"towers": 1}, {"towers": 3, "mirrored": True}, {"towers": 9}]


def chase(batch, context):
    a, b = (get_variable(f"{name}/v", initializer=1.0) for name in "ab")
    x = batch["x"][:, 0]
    return Outputs({"follow": (a - x * b) ** 2, "flee": b * a + 0 * x})


@pytest.mark.parametrize("options", [*OPTIONS, {"towers": 2, "accumulate": 2}], ids=str)
def test_each_turn_sees_the_one_before_and_keeps_its_own_state(options):
    follow, flee = Turn("follow", "a"), Turn("flee", "b")
    stage = Stage("s", turns=[follow, follow, flee], optimizer="momentum", momentum=0.5)
    a, b, speed_a, speed_b = 1.0, 1.0, 0, 0
    for _ in range(3):
        for _ in range(2):
            speed_a = 0.5 * speed_a + 2 * (a - BATCH["x"][:, 0].mean() * b)
            a -= 0.05 * speed_a
        speed_b = 0.5 * speed_b + a
        b -= 0.05 * speed_b
    result, state = run_steps(Function(chase), [BATCH] * 3, stage, **options)
    assert (state["a/v"], state["b/v"]) == pytest.approx((a, b), 1e-5)
    assert (state["optimizer/s/updates"], state["optimizer/s/turn_1/updates"]) == (6, 3)
    assert result.losses.keys() == {"follow", "flee", "loss"}


def contrast(batch, context):
    mine = batch["x"] @ get_variable("w", [3, 2])
    everyone = context.all_gather(mine)
    likeness = tf.matmul(mine, everyone, transpose_b=True)
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(context.position, likeness)
    signs = tf.reduce_sum(tf.cast(context.all_gather(batch["x"] > 0), tf.int32))
    seen = {"position": context.position, "own": tf.gather(everyone, context.position) - mine}
    return Outputs({"contrast": loss}, seen | {"signs": signs + 0 * context.position})


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_contrastive_loss_is_that_of_the_whole_batch(options):
    w = tf.constant(POINTS["x"][:3, :2])
    with tf.GradientTape() as tape:
        tape.watch(w)
        likeness = tf.matmul(BATCH["x"] @ w, BATCH["x"] @ w, transpose_b=True)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(range(7), likeness))
    result, _ = run_steps(Function(contrast), [BATCH], state={"w": w.numpy()}, **options)
    assert result.losses["loss"] == pytest.approx(float(loss), 1e-5)
    assert_close(result.gradients, {"w": tape.gradient(loss, w).numpy()}, 1e-5)


def test_a_short_last_batch_gathers_no_padding():
    plan = plan_for(Function(contrast), BATCH, towers=3)
    with PredictEngine(plan) as engine:
        engine.load({"w": POINTS["x"][:3, :2]})
        results = engine.predict(BATCH | {"real": np.float32(np.arange(7) < 4)})
    found = {name: rows[:4] for name, rows in results["predictions"].items()}
    assert found["position"].tolist() == [0, 1, 2, 3] and not found["own"].any()
    assert found["signs"][0] == (BATCH["x"][:4] > 0).sum()


def test_all_gather_refuses_passes():
    with pytest.raises(UserError, match="Leave out --accumulate"):
        run_steps(Function(contrast), [BATCH], accumulate=2)


def fit(collected, weights):
    return {
        "centre": collected["x"] / collected["one"],
        "bank": collected["first"] + weights["bank"],
    }


class Remembers(towers.Model):
    task = towers.Task()

    def stages(self):
        return [Stage("fit", collect=Collect(fit, ("x", "one"), "first"), batch_size=5)]

    def tower(self, batch, context):
        centre = get_variable("centre", initializer=np.zeros(3, "f"), trainable=False)
        get_variable("bank", initializer=np.ones(23, "f"), trainable=False)
        x = batch["x"]
        found = {"x": x, "one": tf.ones_like(x[:, 0]), "first": x[:, 0], "offset": x - centre}
        return Outputs({}, found)


def test_a_pass_sums_and_gathers_alike_on_any_towers_and_resumes(tmp_path):
    one = train(tmp_path / "one", Remembers)
    np.testing.assert_allclose(one["centre"], POINTS["x"].mean(0), 1e-5)
    assert (one["bank"] == POINTS["x"][:, 0] + 1).all()
    assert not train(tmp_path / "more", Remembers, num_gpus=3, hooks=stop_at(2))["centre"].any()
    assert_same_bits(train(tmp_path / "more", Remembers, num_gpus=7), one)
    offsets = towers.predict(tmp_path / "more", POINTS["x"], model=Remembers)["offset"]
    np.testing.assert_allclose(offsets.mean(0), 0, atol=1e-6)
    assert towers.check(Remembers, POINTS, num_gpus=3, device="cpu").passed
