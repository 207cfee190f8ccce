"""Where things sit, on graphs built for four GPUs, and what crosses between devices."""

import collections
import functools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from tests.engine_kit import Everything, Function, everything_batch, get_variable, plan_for
from towers import Outputs, Stage
from towers.engine.sessions import TrainEngine
from towers.engine.train_graph import TrainGraph
from towers.models.segdecnet import SegDecNet

CPU = "/device:CPU:0"
DEFECTS = {
    "image": np.zeros((4, 96, 32, 1), np.uint8),
    "mask": np.zeros((4, 96, 32), np.uint8),
    "has_mask": np.ones(4, np.float32),
    "label": np.zeros(4, np.int64),
    "key": np.arange(4),
}
CASES = {
    **{stage.name: (SegDecNet(), DEFECTS, stage) for stage in SegDecNet().stages()},
    "everything": (Everything(), everything_batch(7), Stage("s", average_decay=0.9, clip_norm=1)),
}
registered_kernels = functools.cache(kernels.get_registered_kernels_for_op)


def runs_on_gpu(op):
    """Reads the kernel registry on its own, so that it checks the engine's reading."""
    for kernel in registered_kernels(op.type).kernel:
        attrs = op.node_def.attr
        typed = [c for c in kernel.constraint if attrs[c.name].type]
        fits = all(attrs[c.name].type in c.allowed_values.list.type for c in typed)
        if kernel.device_type in ("GPU", "DEFAULT") and fits:
            return True
    return False


@pytest.mark.parametrize(
    "case, mirrored, precision",
    [(case, False, "float32") for case in CASES]
    + [("everything", True, "bfloat16"), ("seg", True, "bfloat16")],
)
def test_the_graph_for_four_gpus(case, mirrored, precision):
    graph = TrainGraph(plan_for(*CASES[case], 4, mirrored, "gpu", precision=precision))
    ops = graph.graph.get_operations()
    gpus = [f"/device:GPU:{index}" for index in range(4)]

    homes = collections.Counter(op.device for op in ops if op.type == "VarHandleOp")
    assert homes == dict.fromkeys(gpus if mirrored else [CPU], len(graph.variables.specs))
    for index, gpu in enumerate(gpus):
        own = [op for op in ops if op.name.startswith(f"tower_{index}/")]
        assert any("/gradients" in op.name and op.type.startswith("Conv2D") for op in own)
        assert {op.device for op in own} == {gpu}
    assert all(op.device for op in ops)
    assert [op.type for op in ops if "GPU" in op.device and not runs_on_gpu(op)] == []
    assert not graph.moved_to_cpu
    if case == "seg":  # The 15x15 layer is a plain convolution there.
        assert any(op.type == "Conv2D" and op.inputs[1].shape[:2] == (15, 15) for op in ops)


def test_an_op_without_a_gpu_kernel_goes_to_the_cpu_and_is_listed():
    def tower(batch, context):
        digits = tf.strings.length(tf.strings.as_string(batch["label"]))
        return Outputs({"loss": tf.cast(digits, tf.float32) * get_variable("v", [])})

    graph = TrainGraph(plan_for(Function(tower), everything_batch(4), None, 2, False, "gpu"))
    assert graph.moved_to_cpu == {"AsString", "StringLength"}
    assert {op.device for op in graph.graph.get_operations() if op.type == "AsString"} == {CPU}


def crossings(mirrored):
    """What each device sends to each other in a step, in copies of the variables."""

    def tower(batch, context):
        weights = get_variable("used_twice", [512, 512])
        return Outputs({"loss": (batch["x"] @ weights @ weights) ** 2})

    batch = {"x": np.ones((3, 512), np.float32), "key": np.arange(3)}
    plan = plan_for(Function(tower), batch, towers=3, mirrored=mirrored)
    with TrainEngine(plan, {}) as engine:
        metadata = engine.step(plan.slicing.arrange(batch), 0.1, reads=["trace"]).tensors["trace"]
    sizes = {
        (node.node_name, output.slot): np.prod(
            [d.size for d in output.tensor_description.shape.dim]
        )
        for device in metadata.step_stats.dev_stats
        for node in device.node_stats
        for output in node.output
    }
    sent = collections.Counter()
    for node in (node for part in metadata.partition_graphs for node in part.node):
        if node.op in ("_Send", "CollectiveReduceV2"):
            name, _, slot = node.input[0].partition(":")
            target = node.attr["recv_device"].s.decode()[-1:] or "all"
            sent[node.device[-1], target] += sizes.get((name, int(slot or 0)), 0)
    copies = {route: round(count / 512**2, 1) for route, count in sent.items()}
    return {route: count for route, count in copies.items() if count}


def test_each_variable_travels_to_a_tower_once_and_each_gradient_back_once():
    routes = [("0", tower) for tower in "123"] + [(tower, "0") for tower in "123"]
    assert crossings(mirrored=False) == dict.fromkeys(routes, 1)


def test_mirrored_towers_send_each_gradient_into_one_all_reduce_and_nothing_else():
    assert crossings(mirrored=True) == {(tower, "all"): 1 for tower in "123"}
