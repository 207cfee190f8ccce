import json
import os

import numpy as np
import pytest
import tensorflow as tf
import tf_slim as slim

import towers
from towers import Loss, Outputs, Stage, UserError, layers
from towers.checking import make_report
from towers.cli.main import main
from towers.engine.placement import Placement
from towers.engine.train_op import TrainOp

_rng = np.random.default_rng(0)
DATA = (_rng.normal(size=(40, 6)).astype(np.float32), np.arange(40) % 3)


class Net(towers.Model):
    def tower(self, batch, context):
        net = slim.fully_connected(batch["features"], 5, activation_fn=None, scope="hidden")
        net = tf.tanh(self.middle(net, context))
        logits = slim.fully_connected(net, 3, activation_fn=None, scope="head")
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
        return Outputs({"xent": Loss(loss, self.loss_weights(loss))}, {"logits": logits})

    def middle(self, net, context):
        return net

    def loss_weights(self, loss):
        return None


def net_with(middle):
    model = Net()
    model.middle = middle
    return model


def report_on(model, **settings):
    return make_report(model, DATA, device="cpu", **settings)


def verdicts(report):
    return {comparison.case: comparison.passed for comparison in report.comparisons}


def centre(net, context):
    return net - tf.reduce_mean(net, 0)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_model_that_subtracts_its_batch_mean_fails():
    with pytest.raises(AssertionError) as failure:
        towers.check(net_with(centre), DATA, num_gpus=2, device="cpu")
    for expected in ("gradient of hidden/weights", "prediction logits", "mixes samples"):
        assert expected in str(failure.value)


@pytest.mark.slow
def test_a_bias_before_batch_norm_is_no_alarm_and_is_named():
    def middle(net, context):
        return layers.dropout(layers.batch_norm(net, context), context)

    report = towers.check(net_with(middle), DATA, num_gpus=3, device="cpu", placement="mirrored")
    assert list(verdicts(report)) == ["even", "uneven", "padded", "evaluation"]
    assert "update of BatchNorm/moving_variance" in report.comparisons[0].errors
    assert "prove nothing: hidden/biases." in str(report)


def behind_a_zero_gamma(net, context):
    gamma = tf.compat.v1.get_variable("gamma", [5], initializer=tf.zeros_initializer())
    branch = slim.fully_connected(net, 5, activation_fn=None, scope="branch")
    # Forwards it is the identity, so only the branch's own gradient can tell.
    return net + gamma * (centre(branch, context) + tf.stop_gradient(tf.reduce_mean(branch, 0)))


def tracks_a_maximum(net, context):
    peak = tf.compat.v1.get_variable("peak", initializer=np.ones(5, np.float32), trainable=False)
    context.update(peak, 0.999 * peak + 0.001 * tf.reduce_max(net, 0))
    return net


def averages_means(net, context):
    mean = context.all_sum(tf.reduce_mean(net, 0)) / context.all_sum(tf.ones([], net.dtype))
    return net - mean / 2


def mixes_in_float32(net, context):
    return centre(net, context) if net.dtype == tf.float32 else net


@pytest.mark.slow
@pytest.mark.parametrize(
    ("middle", "differing", "cause"),
    [
        (lambda net, _: tf.nn.dropout(net, 0.5), "gradient of head/weights", "slim.dropout"),
        (
            lambda net, context: layers.batch_norm(net, context, per_tower=True),
            "update of BatchNorm/moving_variance",
            "Batch norm is per tower",
        ),
        (behind_a_zero_gamma, "gradient of branch/weights", "mixes samples"),
        (tracks_a_maximum, "update of peak", "context.update"),
        (averages_means, "gradient of head/weights", "count equally"),
        (mixes_in_float32, "gradient of head/weights", "depends on the dtype"),
    ],
)
def test_each_fault_is_named_with_its_cause(middle, differing, cause):
    uneven = report_on(net_with(middle)).comparisons[1]
    assert differing in uneven.differing
    assert cause in " ".join(uneven.causes)


@pytest.mark.slow
def test_ignoring_the_padding_fails_only_a_padded_batch():
    def middle(net, context):
        count = context.all_sum(tf.constant(net.shape[0], net.dtype))
        return net - context.all_sum(tf.reduce_sum(net, 0)) / count / 2

    report = report_on(net_with(middle), num_gpus=3)
    assert verdicts(report) == {"even": True, "uneven": True, "padded": False, "evaluation": True}
    assert "context.real" in str(report)


def rounds_by_tower(net, context):
    """The identity but for rounding, which is twice as coarse for twice the samples."""
    offset = tf.stop_gradient(1e4 * net.shape[0] * tf.reduce_mean(tf.abs(net)))
    return tf.nn.relu(net + 2 * offset) - 2 * offset


@pytest.mark.slow
def test_rounding_is_settled_in_float64():
    report = report_on(net_with(rounds_by_tower))
    assert report.passed
    assert report.comparisons[0].precision == "float64"
    assert "in float32 is rounding" in str(report)


@pytest.mark.slow
def test_a_model_without_float64_says_so():
    def middle(net, context):
        return rounds_by_tower(net, context) + tf.zeros([], tf.float32)

    report = report_on(net_with(middle))
    assert not report.passed
    assert "cannot run in float64" in str(report)


@pytest.mark.slow
def test_a_zero_gradient_proves_nothing():
    model = Net()
    model.loss_weights = tf.zeros_like
    report = report_on(model)
    assert not report.passed
    assert "The gradient is zero" in str(report)


class TwoStages(Net):
    def stages(self):
        return [Stage("first", scopes="head"), Stage("extra", optional=True)]

    def middle(self, net, context):
        return centre(net, context) if context.stage.name == "extra" else net


@pytest.mark.slow
def test_optional_stages_are_checked():
    failed = {c.stage for c in report_on(TwoStages).comparisons if not c.passed}
    assert failed == {"extra"}


def test_a_frozen_variable_that_changes_on_one_copy_fails(monkeypatch):
    build = TrainOp.__init__

    def leaky(self, stage, variables, home, **arguments):
        build(self, stage, variables, home, **arguments)
        with tf.control_dependencies([self.op]):
            frozen = variables.get(variables.specs["hidden/biases"], home)
            self.op = frozen.assign_add(tf.fill([5], 1.0 + home))

    monkeypatch.setattr(TrainOp, "__init__", leaky)
    text = str(report_on(TwoStages, stage="first", placement="mirrored"))
    assert "changed frozen variables: hidden/biases" in text
    assert "copies differ after the step: hidden/biases" in text


@pytest.mark.slow
def test_ops_pinned_to_one_tower_fail():
    def middle(net, context):
        with tf.device("/cpu:1"):
            return tf.sin(net)

    faults = report_on(net_with(middle)).comparisons[0].faults
    assert len(faults) == 1
    assert "tower 1 ran on another tower's device" in faults[0]
    assert "Sin" in faults[0]


@pytest.mark.slow
def test_variables_away_from_their_home_fail(monkeypatch):
    def on_first_tower(device, ps_device):
        first = Placement().tower_devices[0]
        return towers.assign_to_device(device, first)

    monkeypatch.setattr("towers.engine.graph.assign_to_device", on_first_tower)
    assert "not where the placement says: hidden/weights" in str(report_on(Net))


def test_it_leaves_no_trace_and_ignores_runs():
    os.makedirs("runs/Net-arrays/checkpoints")
    open("runs/Net-arrays/checkpoints/ckpt-000001.json", "w").close()
    before, tf32 = list(os.walk(".")), tf.config.experimental.tensor_float_32_execution_enabled
    seen = []
    model = net_with(lambda net, _: seen.append(tf32()) or net)
    assert report_on(model, accumulate=2).passed
    assert list(os.walk(".")) == before
    assert tf32()
    assert seen
    assert not any(seen)


def test_settings_that_a_check_would_ignore_are_refused():
    with pytest.raises(UserError, match="takes no batch_size"):
        towers.check(Net, DATA, batch_size=8)


MODEL_FILE = """
import tensorflow as tf, tf_slim as slim, towers

class Net(towers.Model):
    centre: bool = False

    def tower(self, batch, context):
        net = tf.reduce_mean(batch["image"], [1, 2])
        net -= tf.reduce_mean(net, 0) if self.centre else 0
        logits = slim.fully_connected(net, 5, activation_fn=None, scope="head")
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits)
        return towers.Outputs({"xent": loss}, {"logits": logits})
"""


def test_the_command_exits_1_on_a_difference(tmp_path, capsys):
    (tmp_path / "net.py").write_text(MODEL_FILE)
    command = ["check", "--model", "net.py:Net", "--device", "cpu"]
    assert main(command) == 0
    assert "Passed" in capsys.readouterr().out
    assert main([*command, "--set", "centre=true", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["passed"], result["num_gpus"]) == (False, 2)
    assert "gradient of head/weights" in result["comparisons"][0]["differing"]


@pytest.mark.parametrize("settings", [{"num_gpus": 4}, {"num_gpus": 2, "xla": True}])
def test_a_sound_model_passes_on_four_towers_and_with_xla(settings):
    assert report_on(Net(), **settings).passed


def test_every_batch_is_as_large_as_the_model_needs():
    def fourth_highest(net, context):
        return net + 0 * tf.math.top_k(tf.transpose(net), 4).values[:, -1]

    assert report_on(net_with(fourth_highest), num_gpus=2, batch_size_per_gpu=4).passed
