"""Training's conversions of pixels, which are OpenCV's, in ops that ONNX has too.

Each takes a batch of pictures, [pictures, height, width, channels]. Tests hold them to the pixels
of `resizing.py` and `io/pixels.py`.
"""

from __future__ import annotations

import tensorflow as tf

from towers.data.geometry.resizing import TIE_STEPS
from towers.data.io.pixels import Range

_GREY_WEIGHTS = (9798 / 2**15, 19235 / 2**15, 3735 / 2**15)  # OpenCV's, in fixed point.
_LEAST_OVERLAP = 1e-3  # When it shrinks, OpenCV leaves out slivers below this.


def to_unit(pictures: tf.Tensor, value_range: Range | None) -> tf.Tensor:
    """Maps the range to 0 to 1, and clips the rest. Without a range, nothing changes."""
    if value_range is None:
        return pictures
    low, high = value_range
    scaled = (tf.cast(pictures, tf.float32) - low) / (high - low)
    return tf.where(tf.math.is_nan(scaled), tf.zeros_like(scaled), tf.clip_by_value(scaled, 0, 1))


def with_channels(pictures: tf.Tensor, channels: int) -> tf.Tensor:
    """Mixes colour to grey, or repeats grey. A fourth channel is alpha, and is dropped."""
    own = tf.shape(pictures)[3]

    def grey() -> tf.Tensor:
        if pictures.dtype.is_floating:
            return tf.reduce_sum(pictures[..., :3] * (0.299, 0.587, 0.114), 3, keepdims=True)
        # Exact for bytes. OpenVINO does not round a division of whole numbers down.
        colours = tf.cast(pictures[..., :3], tf.float32) * _GREY_WEIGHTS
        return tf.cast(tf.floor(tf.reduce_sum(colours, 3, keepdims=True) + 0.5), pictures.dtype)

    def repeated() -> tf.Tensor:
        return tf.gather(pictures, tf.minimum(tf.range(channels), own - 1), axis=3)

    converted = tf.cond(
        tf.equal(own, channels), lambda: pictures, grey if channels == 1 else repeated
    )
    return tf.reshape(converted, [*tf.unstack(tf.shape(pictures)[:3]), channels])


def resized(pictures: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Takes the sums of OpenCV in their order, so that even a tie mostly rounds the same way.

    `tf.image.resize` finds a pixel's edges in float32, which puts hundreds of pixels of a large
    image off by a level: enough to move a score by more than 1e-3.
    """
    sides = tf.shape(pictures)[1:3]

    def resize() -> tf.Tensor:
        # At whole ratios OpenCV adds first, and divides once.
        is_whole = tf.reduce_all(tf.equal(sides % size, 0))
        columns = _resize_rows(tf.transpose(pictures, [2, 0, 1, 3]), size[1], ~is_whole)
        rows = _resize_rows(tf.transpose(columns, [2, 1, 0, 3]), size[0], ~is_whole)
        # Never by 0: in ONNX, the branch of a `where` that is not taken still spreads its NaN.
        share = 1 / tf.cast(tf.where(is_whole, tf.reduce_prod(sides // size), 1), tf.float32)
        pixels = tf.transpose(rows, [1, 0, 2, 3]) * share
        if not pictures.dtype.is_floating:
            tied = tf.round(pixels * TIE_STEPS) / TIE_STEPS
            pixels = tf.round(tf.where(tf.reduce_any(size > sides), tied, pixels))
        return tf.cast(pixels, pictures.dtype)

    return tf.cond(tf.reduce_all(tf.equal(sides, size)), lambda: pictures, resize)


def _resize_rows(pixels: tf.Tensor, count: tf.Tensor, divides: tf.Tensor) -> tf.Tensor:
    """Each new row is the mean over a window: its own extent, or one old row if that is more.

    The first is shrinking by area, and the second is bilinear enlarging.
    """
    shape = tf.shape(pixels)
    rows, taps = tf.reshape(pixels, [shape[0], -1]), (shape[0] + count - 1) // count + 1
    # In units that make every edge a whole number, so that a runtime without float64 agrees.
    old, row = tf.cast(shape[0], tf.float64), tf.cast(2 * count, tf.float64)
    window = tf.maximum(2 * old, row)
    starts = tf.cast(2 * tf.range(count) + 1, tf.float64) * old - window / 2
    places = tf.floor(starts / row) + tf.cast(tf.range(taps), tf.float64)[:, None]
    overlaps = tf.minimum(starts + window, (places + 1) * row) - tf.maximum(starts, places * row)
    least = _LEAST_OVERLAP * row * tf.cast(window > row, tf.float64)
    overlaps *= tf.cast(overlaps > least, tf.float64)
    weights = tf.cast(overlaps / tf.where(divides, window, row), tf.float32)[..., None]
    indices = tf.maximum(tf.minimum(tf.cast(places, tf.int32), shape[0] - 1), 0)

    def term(tap: tf.Tensor | int) -> tf.Tensor:
        picked = tf.cast(tf.gather(rows, tf.gather(indices, tap)), tf.float32)
        return picked * tf.gather(weights, tap)

    _, total = tf.while_loop(
        lambda tap, _: tap < taps,
        lambda tap, total: (tap + 1, total + term(tap)),
        (1, term(0)),
        parallel_iterations=1,
    )
    return tf.reshape(total, [count, shape[1], shape[2], shape[3]])
