"""Measures what it costs to keep the variables on the CPU."""

from __future__ import annotations

import time
from collections.abc import Sequence

import tensorflow as tf

from towers.engine.placement import Placement


def seconds_to_move(placement: Placement, sizes: Sequence[int]) -> float:
    """To send float32 arrays of these sizes to each device and back, as a step does."""
    with tf.Graph().as_default() as graph, tf.compat.v1.device(placement.cpu):
        variables = [tf.compat.v1.Variable(tf.ones([size]), use_resource=True) for size in sizes]
        values, returned = [variable.read_value() for variable in variables], []
        for device in placement.devices:
            with tf.compat.v1.device(device):
                moved = [tf.negative(value) for value in values]
            returned += [tensor[0] for tensor in moved]
    config = placement.session_config()
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # It would spare the trip.
    with tf.compat.v1.Session(placement.host.target, graph, config) as session:
        session.run([variable.initializer for variable in variables])
        seconds = []
        for _ in range(3):
            started = time.perf_counter()
            session.run(returned)
            seconds.append(time.perf_counter() - started)
    return min(seconds)
