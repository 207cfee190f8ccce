"""slim's `conv2d`, computed in the way that suits the device."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
import tf_slim as slim

from towers.convolution.routes import routed_convolutions


@slim.add_arg_scope
def conv2d(inputs: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
    """`slim.conv2d`, which on a CPU takes its fastest route also outside a tower."""
    with routed_convolutions():
        return slim.conv2d(inputs, *args, **kwargs)
