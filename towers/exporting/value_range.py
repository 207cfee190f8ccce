"""A run's value range inside its export, which so takes the values that the camera gives.

It follows `data/io/pixels.py`, and tests hold it to that.
"""

from __future__ import annotations

import tensorflow as tf

from towers.data.io.pixels import FOURTEEN_BITS, Range
from towers.exporting.network import Network, bare_network


def to_unit(values: tf.Tensor, value_range: Range) -> tf.Tensor:
    low, high = value_range
    scaled = (tf.cast(values, tf.float32) - low) / (high - low)
    return tf.where(tf.math.is_nan(scaled), tf.zeros_like(scaled), tf.clip_by_value(scaled, 0, 1))


def from_unit(scaled: tf.Tensor, value_range: Range) -> tf.Tensor:
    low, high = value_range
    return scaled * (high - low) + low


def fits_bytes(pixels: tf.Tensor) -> tf.Tensor:
    """Whether 16 bits are 8 in a wider type, or are used in full. A lone pixel does not count."""
    values = tf.cast(pixels, tf.int32)
    top, rest = values // 256, values % 256
    upper, lower = values[:-1], values[1:]
    span = tf.reduce_max(tf.minimum(upper, lower)) - tf.reduce_min(tf.maximum(upper, lower))
    return tf.reduce_all(top == rest) | tf.reduce_all(rest == 0) | (span > FOURTEEN_BITS)


def with_value_range(network: Network, value_range: Range | None) -> Network:
    if value_range is None or "image" not in network.inputs:
        return network
    with tf.Graph().as_default() as graph:
        inputs, weights = (
            {name: tf.compat.v1.placeholder(t.dtype, t.shape) for name, t in tensors.items()}
            for tensors in (network.inputs, network.weights)
        )
        scaled = inputs | {"image": to_unit(inputs["image"], value_range)}
        outputs = {name: tf.identity(t) for name, t in network.apply(scaled, weights).items()}
        for name, tensor in outputs.items():
            tensor.set_shape(network.outputs[name].shape)
    return bare_network(graph, inputs, weights, outputs, network.batch)
