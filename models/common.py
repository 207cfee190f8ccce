"""Small parts that the built-in models share."""

from __future__ import annotations

import math

import tensorflow as tf

from towers import UserError

# Keeps the size of activations from one rectified layer to the next.
HE_NORMAL = tf.compat.v1.variance_scaling_initializer(2.0, distribution="untruncated_normal")

# Limits of options, for `Annotated`.
CHANNELS = {"least": 1, "most": 8192}
WIDTH = {"least": 1, "most": 512}  # Later layers have several times as many channels.


def upcast(tensor: tf.Tensor) -> tf.Tensor:
    """Logits and losses need more digits than a 16-bit float has."""
    return tf.cast(tensor, tf.float32) if tensor.dtype in (tf.bfloat16, tf.float16) else tensor


def shrunk_size(
    typical: tuple[int, int], *, pixels: int, least: int, multiple: int = 1
) -> tuple[int, int]:
    """The data's shape with at most about `pixels` pixels, and no side below `least`."""
    scale = min(1.0, math.sqrt(pixels / math.prod(typical)))
    height, width = (max(least, multiple * round(side * scale / multiple)) for side in typical)
    return height, width


def require_size(image: tf.Tensor, least: int, model: str) -> None:
    height, width = image.shape[1:3]
    if min(height, width) < least:
        raise UserError(
            f"{model} would shrink {height}x{width} images to nothing. "
            f"Use an --image_size of at least {least}x{least}."
        )


def require_share(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise UserError(f"{name} must be at least 0 and below 1, not {value}.")
