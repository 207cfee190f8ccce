import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import towers
from tests.engine_kit import Function, assert_close, get_variable, run_steps
from tests.own_kit import Line, assert_same_bits, line_with, stop_at, train
from towers import Outputs, Stage, TrainingError, UserError

RNG = np.random.default_rng(0)
START = {"a/w": RNG.normal(size=(4, 2)).astype("f"), "b/bias": RNG.normal(size=2).astype("f")}
BATCHES = [{"x": RNG.normal(size=(7, 4)).astype("f"), "key": np.arange(7)} for _ in range(20)]
KERAS = {
    "Lamb": {"weight_decay": 0.1},
    "Lion": {},
    "RMSprop": {"momentum": 0.5, "centered": True, "clipnorm": 1.0},
    "Nadam": {},
    "Adagrad": {},
    "Adafactor": {},
}


def squares(x, w, bias):
    return tf.reduce_sum((x @ w + bias - 1) ** 2, 1)


def linear(batch, context):
    return Outputs(
        {"l": squares(batch["x"], get_variable("a/w", [4, 2]), get_variable("b/bias", [2]))}
    )


def after(steps, towers=1, **settings):
    options = {name: settings.pop(name) for name in {"mirrored", "accumulate"} & set(settings)}
    stage = Stage("train", **settings)
    return run_steps(
        Function(linear), BATCHES[:steps], stage, START, 0.05, towers=towers, **options
    )


def optimizer(name, **options):
    return getattr(keras.optimizers, name)(**KERAS[name], **options)


class Signum(towers.Rule):
    slots = ("trend",)

    def update(self, weight, slots):
        trend = 0.5 * slots["trend"] + weight.gradient
        return {"value": weight.value - weight.rate * tf.sign(trend), "trend": trend}


def smoothed(gradients, memory):
    result = {}
    for name, gradient in gradients.items():
        result[name] = 0.5 * memory.get(name, np.ones(gradient.shape)) + gradient
        memory.keep(name, result[name])
    return result


@pytest.mark.parametrize("name", KERAS)
def test_a_keras_optimiser_follows_keras_for_twenty_steps(name):
    theirs, variables = (
        optimizer(name, learning_rate=0.05),
        list(map(keras.Variable, START.values())),
    )
    for batch in BATCHES:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(squares(tf.constant(batch["x"]), *variables))
        theirs.apply(tape.gradient(loss, variables), variables)
    _, state = after(20, 3, optimizer=optimizer(name), mirrored=name in ("Lamb", "Nadam"))
    wanted = {key: variable.numpy() for key, variable in zip(START, variables, strict=True)}
    assert_close({key: state[key] for key in START}, wanted, 1e-5)


@pytest.mark.parametrize("name", ["Lamb", "RMSprop", "Nadam", "own"])
def test_it_resumes_bit_for_bit(name, tmp_path):
    def run(folder, **settings):
        rule = Signum() if name == "own" else optimizer(name)
        own = {"gradient_transforms": smoothed, "schedule": lambda step, length: 1 - step / length}
        return train(tmp_path / folder, optimizer=rule, num_gpus=2, **own, **settings)

    assert run("stopped", hooks=stop_at(3))["optimizer/train/updates"] == 3
    assert_same_bits(run("stopped"), run("whole"))


def test_a_run_refuses_another_optimiser_and_opens_without_its_own(tmp_path):
    train(tmp_path, optimizer=keras.optimizers.Lion(beta_1=0.8), hooks=stop_at(2))
    for other in ({}, {"optimizer": keras.optimizers.Lion(beta_1=0.7)}):
        with pytest.raises(UserError, match=r"optimizer of train: was <Lion .*beta_1=0\.8"):
            train(tmp_path, **other)
    with pytest.raises(UserError, match="Those now give adam"):
        train(tmp_path / "other", config=tmp_path / "settings.toml")
    assert towers.predict(tmp_path, np.zeros((2, 3), "f"), model=Line)["y"].shape == (2,)


@pytest.mark.parametrize("options", [{}, {"mirrored": True}, {"accumulate": 2}], ids=str)
def test_an_own_rule_and_a_transform_with_memory(options):
    value, trend, kept = dict(START), dict.fromkeys(START, 0), dict.fromkeys(START, 1)
    for batch in BATCHES[:5]:
        error = 2 * (batch["x"] @ value["a/w"] + value["b/bias"] - 1) / 7
        for name, gradient in zip(START, (batch["x"].T @ error, error.sum(0)), strict=True):
            kept[name] = 0.5 * kept[name] + gradient
            trend[name] = 0.5 * trend[name] + kept[name]
            value[name] = value[name] - 0.05 * np.sign(trend[name])
    _, state = after(5, 2, optimizer=Signum(), gradient_transforms=smoothed, **options)
    value["optimizer/train/a/w/trend"], value["optimizer/train/transform_0/a/w"] = (
        trend["a/w"],
        kept["a/w"],
    )
    assert_close({name: state[name] for name in value}, value, 1e-5)


@pytest.mark.parametrize("rule", ["sgd", "adam", keras.optimizers.Lion(), Signum()])
def test_the_narrowest_scope_scales_the_rate(rule):
    scales = {"a": 7, "a/w": 0.25}
    plain, scaled = (after(1, optimizer=rule, rate_scales=each)[1] for each in (None, scales))
    change = {name: plain[name] - START[name] for name in START}
    wanted = {"a/w": 0.25 * change["a/w"], "b/bias": change["b/bias"]}
    assert_close({name: scaled[name] - START[name] for name in START}, wanted, 1e-4)


def test_a_schedule_is_a_share_of_the_peak_after_the_warm_up():
    stage = Stage("s", learning_rate=2, warmup=0.2, schedule=lambda step, length: step / length)
    assert [stage.rate_at(step, 10) for step in (0, 1, 2, 9, 50)] == [1, 2, 0.4, 1.8, 1.8]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer": keras.optimizers.Lion}, "a name or a Keras optimiser"),
        ({"optimizer": keras.optimizers.SGD(use_ema=True)}, "average_decay"),
        ({"schedule": keras.optimizers.schedules.CosineDecay(1.0, 9)}, "step and length"),
        ({"schedule": 0.5}, "function of step and length"),
        ({"rate_scales": "a=fast"}, "rate_scales of a must be a number"),
        ({"rate_scales": {"a": -1}}, "at least 0"),
        ({"rate_scales": {"c": 2}}, "'c', which matches no trainable variable"),
        ({"gradient_transforms": lambda gradients, memory: {}}, "for each name"),
    ],
)
def test_mistakes_are_named(settings, words):
    with pytest.raises(UserError, match=words):
        after(1, **settings)


def test_tensorboard_gets_gradient_and_update_norms_by_scope(tmp_path):
    steps, model = [], line_with(optimizer="sgd", schedule="constant", warmup=0)
    train(tmp_path, model, hooks=steps.append, steps_per_log=4, rate_scales="head=2", num_gpus=2)
    events = EventAccumulator(str(tmp_path / "tensorboard/train")).Reload()
    norm = {tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"]}
    whole = np.hypot(norm["gradient_norm/body"], norm["gradient_norm/head"])
    assert whole == pytest.approx(steps[3].gradient_norm, 1e-5)
    for scope, rate in (("body", 0.05), ("body/layer", 0.05), ("head", 0.1)):
        wanted = rate * norm[f"gradient_norm/{scope}"]
        assert norm[f"update_norm/{scope}"] == pytest.approx(wanted, 1e-4)


def test_a_transform_that_is_not_finite_skips_the_step():
    result, state = after(1, gradient_transforms=lambda g, _: {k: v / 0 for k, v in g.items()})
    assert not result.applied and (state["a/w"] == START["a/w"]).all()


def test_a_scale_of_zero_spares_a_rule_that_divides_by_the_rate():
    _, state = after(2, optimizer=keras.optimizers.Ftrl(), rate_scales={"a": 0})
    assert (state["a/w"] == START["a/w"]).all() and (state["b/bias"] != START["b/bias"]).all()


def test_weights_that_a_rule_has_ruined_are_never_saved(tmp_path):
    class Ruins(towers.Rule):
        def update(self, weight, slots):
            return {"value": weight.value / 0}

    with pytest.raises(TrainingError, match="not finite by step 1"):
        train(tmp_path, optimizer=Ruins(), train_steps=1)
    assert not (tmp_path / "checkpoint").exists()


def test_keras_leaves_named_variables_undecayed():
    spared, decayed = (keras.optimizers.SGD(weight_decay=1.0) for _ in range(2))
    spared.exclude_from_weight_decay(var_names=["a/w"])
    states = [after(1, optimizer=each)[1] for each in (spared, decayed, "sgd")]
    assert_close({"w": states[0]["a/w"]}, {"w": states[2]["a/w"]}, 1e-6)
    assert (states[0]["b/bias"] == states[1]["b/bias"]).all()


@pytest.mark.parametrize("usual", [0.01, 0.05], ids=["the default of Keras", "the stage's"])
def test_a_keras_rate_that_would_not_be_used_is_refused(usual, tmp_path):
    with pytest.raises(UserError, match="own learning rate is not used"):
        train(tmp_path / "run", optimizer=keras.optimizers.SGD(0.5), train_steps=1)
    assert not (tmp_path / "run").exists()
    assert train(tmp_path / "run", optimizer=keras.optimizers.SGD(usual), train_steps=1)
