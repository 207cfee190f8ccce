"""TensorFlow's real placer, and Grappler's passes for GPUs, on a machine that has none."""

import collections
import ctypes
import subprocess
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2, device_properties_pb2, meta_graph_pb2
from tensorflow.python.grappler import cluster, tf_optimizer

TASK = "/job:localhost/replica:0/task:0"


def load_hollow_gpus(folder):
    """From then on, a session that asks for GPUs gets these. Others are as they were."""
    library, source = folder / "hollow_gpus.so", Path(__file__).with_name("hollow_gpus.cc")
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    command = ["g++", "-w", "-DNDEBUG", "-fPIC", "-shared", "-o", library, source, *flags]
    subprocess.run(command, check=True)
    ctypes.CDLL(library)


def step_of(graph):
    """The ops that a step or a prediction runs."""
    if hasattr(graph, "turns"):
        results = [(turn.train_op, turn.report, turn.norms, turn.stops) for turn in graph.turns]
    else:
        results = [(tower.predictions, tower.sums) for tower in graph.towers]
    return [getattr(each, "op", each) for each in tf.nest.flatten(results)]


def place(graph):
    """Raises what a machine with GPUs would raise before its first step."""
    config = graph.plan.placement.session_config()
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # It takes most of the time.
    config.graph_options.optimizer_options.opt_level = config_pb2.OptimizerOptions.L0
    fed = [*graph.inputs.values(), graph.progress, graph.positions]
    wanted = config_pb2.CallableOptions(
        feed=[tensor.name for tensor in fed], target=[op.name for op in step_of(graph)]
    )
    with tf.compat.v1.Session(graph=graph.graph, config=config) as session:
        session._make_callable_from_options(wanted)


def after_grappler(graph, ops):
    """How many ops of each type are left to run, for GPUs of compute capability 9.0."""
    placement, described = graph.plan.placement, device_properties_pb2.DeviceProperties
    gpu = described(
        type="GPU", environment={"architecture": "9.0", "cuda": "12050", "cudnn": "91000"}
    )
    kinds = {placement.cpu: described(type="CPU")} | dict.fromkeys(placement.devices, gpu)
    devices = [
        device_properties_pb2.NamedDevice(name=TASK + name, properties=kind)
        for name, kind in kinds.items()
    ]
    whole = meta_graph_pb2.MetaGraphDef(graph_def=graph.graph.as_graph_def())
    whole.collection_def["train_op"].node_list.value.extend(op.name for op in ops)
    for node in whole.graph_def.node:
        node.device = TASK + node.device
    optimized = tf_optimizer.OptimizeGraph(
        placement.session_config(), whole, cluster=cluster.Cluster(devices=devices)
    )
    return collections.Counter(node.op for node in optimized.node)


def images(count, side, channels=3):
    return {
        "image": np.zeros((count, side, side, channels), np.uint8),
        "mask": np.zeros((count, side, side), np.uint8),
        "has_mask": np.ones(count, np.float32),
        "label": np.zeros(count, np.int64),
        "key": np.arange(count),
    }
