import pytest
import tensorflow as tf
import tf_slim as slim

from towers import UserError, assign_to_device
from towers.engine.devices import choose_device_type


def test_variables_go_to_the_parameter_device_whoever_makes_them():
    with tf.Graph().as_default() as graph, tf.compat.v1.device(assign_to_device("/gpu:1")):
        net = slim.fully_connected(tf.ones([1, 2]), 2) * tf.compat.v1.get_variable("own", [2])
        tf.compat.v1.train.AdamOptimizer().minimize(tf.reduce_sum(net))
        with tf.device("/cpu:0"):
            explicit = tf.identity(net)
    devices = {}
    for op in graph.get_operations():
        # The optimiser leaves some reads without a device; those run where their variable is.
        device = op.device or (op.inputs[0].device if op.type == "ReadVariableOp" else "")
        devices.setdefault(op.type, set()).add(device.upper().replace("DEVICE:", ""))
    assert devices["VarHandleOp"] == devices["ReadVariableOp"] == {"/CPU:0"}
    assert devices["ResourceApplyAdam"] == {"/CPU:0"}
    assert devices["MatMul"] == {"/GPU:1"}
    assert explicit.device == "/device:CPU:0"


@pytest.mark.parametrize(
    "gpus, wanted, towers, outcome",
    [(0, "auto", 4, "cpu"), (4, "auto", 4, "gpu"), (2, "cpu", 4, "cpu"), (2, "gpu", 1, "gpu")],
)
def test_device_type(monkeypatch, gpus, wanted, towers, outcome):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: [object()] * gpus)
    assert choose_device_type(wanted, towers) == outcome


@pytest.mark.parametrize("gpus, wanted, remedy", [(2, "auto", "--num_gpus 2"), (0, "gpu", "cuda")])
def test_too_few_gpus_are_an_error(monkeypatch, gpus, wanted, remedy):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: [object()] * gpus)
    with pytest.raises(UserError, match=remedy):
        choose_device_type(wanted, 4)
