"""Training's way from a file to the model's input, written again in TensorFlow's own ops.

It follows `data/io/images.py` and `data/geometry/resizing.py`, and
tests hold it to their pixels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from towers.data.geometry.frame_ops import covered_sizes, mirrored
from towers.data.io.pixels import PixelScale
from towers.exporting.headers import jpeg_orientation, number_at, png_orientation
from towers.exporting.value_range import fits_bytes, from_unit, to_unit

Shape = tuple[int, int, int]

_GREY_WEIGHTS, _GREY_BITS = (9798, 19235, 3735), 15  # OpenCV's, in fixed point.
_LONGEST_SIDE = 65_535  # As in JPEG.
_LEAST_OVERLAP = 1e-3  # When it shrinks, OpenCV leaves out slivers below this.
_BMP_STANDARD_MASKS = (0xFF0000, 0xFF00, 0xFF)


def describe(shape: Shape, scale: float | None = None) -> dict[str, Any]:
    """The same steps in words, for those who must feed the tensor themselves."""
    steps = {
        **dict(zip(("height", "width", "channels"), shape, strict=True)),
        "decode": "8 bits a channel, without alpha, turned upright as EXIF says",
        "colour": "RGB" if shape[2] == 3 else "grey, 0.299 R + 0.587 G + 0.114 B, rounded",
        "resize": "in float32, shrink by area, then enlarge bilinearly, then round; no cropping",
        "scale": "none; feed uint8 as [batch, height, width, channels]",
    }
    fit = (
        "resize both sides by the factor, or by less if they would not fit, rounding halves up; "
        "then mirror down and to the right, up to the height and width, and pass original_size"
    )
    return steps | ({"factor": scale, "fit": fit} if scale else {})


def describe_values(values: PixelScale | None) -> dict[str, Any]:
    """What a value range changes in `describe`."""
    if values is None or values.value_range is None:
        return {}
    return {
        "decode": f"{8 if values.takes_bytes else 16} bits a channel, without alpha, upright",
        "value_range": list(values.value_range),
        "scale": "none; feed the file's own values as float32, and skip all rounding above",
    }


def prepare_images(
    files: tf.Tensor, shape: Shape, scale: float | None = None, values: PixelScale | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """A batch of encoded files, of any sizes, as [batch, *shape]; and those sizes."""

    def prepare(file: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pixels = read_picture(file, shape[2], values)
        original = tf.shape(pixels)[:2]
        covered = tf.unstack(covered_sizes(original, shape[:2], scale)) if scale else shape[:2]
        pixels = _resize(pixels, covered)
        for axis in (0, 1) if scale else ():
            pixels = tf.gather(pixels, mirrored(tf.range(shape[axis]), covered[axis]), axis=axis)
        return tf.broadcast_to(pixels, shape), original

    dtype = tf.float32 if values and values.value_range else tf.uint8
    one = (tf.TensorSpec(shape, dtype), tf.TensorSpec([2], tf.int32))
    images, sizes = tf.map_fn(prepare, files, fn_output_signature=one, parallel_iterations=4)
    return images, sizes


def read_picture(file: tf.Tensor, channels: int, values: PixelScale | None = None) -> tf.Tensor:
    """Upright, at its own size. A grey picture has one channel, whatever `channels` says.

    With a value range it is float32, and clipped to that. Runs of version 1 and 2 have no `values`.
    """
    is_deep = values is not None and not values.takes_bytes
    pixels, orientation = _decode_deep(file) if is_deep else _decode(file, values is not None)
    if values and values.value_range:
        pixels = from_unit(to_unit(pixels, values.value_range), values.value_range)
    return _upright(_grey(pixels) if channels == 1 else pixels, orientation)


def _is_deep_png(data: tf.Tensor) -> tf.Tensor:
    start = tf.pad(data[:25], [[0, 25]])
    return tf.equal(start[1], ord("P")) & tf.equal(start[24], 16)


def _decode_deep(file: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    data = tf.io.decode_raw(file, tf.uint8)
    with _requiring(_is_deep_png(data), "this model takes PNG files of 16 bits, or tensors"):
        pixels = tf.io.decode_png(tf.identity(file), channels=3, dtype=tf.uint16)
    return pixels, png_orientation(data)


def _decode(file: tf.Tensor, checks_depth: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """The stored pixels, grey or RGB, and their orientation."""
    data = tf.io.decode_raw(file, tf.uint8)

    def jpeg() -> tuple[tf.Tensor, tf.Tensor]:
        # The default, faster transform is up to 4 grey levels away from OpenCV's.
        return tf.io.decode_jpeg(file, dct_method="INTEGER_ACCURATE"), jpeg_orientation(data)

    def png() -> tuple[tf.Tensor, tf.Tensor]:
        def fits() -> tf.Tensor:
            return fits_bytes(tf.io.decode_png(file, channels=3, dtype=tf.uint16))

        is_sound = tf.cond(_is_deep_png(data), fits, lambda: True) if checks_depth else True
        with _requiring(is_sound, "the file has 16 bits, but the model was trained on 8"):
            return tf.io.decode_png(file, channels=3), png_orientation(data)

    def bmp() -> tuple[tf.Tensor, tf.Tensor]:
        return _decode_bmp(data), tf.constant(1, tf.int64)

    matches = tf.equal(tf.strings.substr(file, 0, 2), [b"\xff\xd8", b"\x89P", b"BM"])
    with _requiring(tf.reduce_any(matches), "not a JPEG, PNG or BMP file"):
        index = tf.argmax(tf.cast(matches, tf.int32), output_type=tf.int32)
    pixels, orientation = tf.switch_case(index, [jpeg, png, bmp])
    return tf.ensure_shape(pixels, [None, None, None]), orientation


def _decode_bmp(data: tf.Tensor) -> tf.Tensor:
    """TensorFlow's decoder gives a palette's indices for its colours, and lacks 1 and 4 bits."""

    def field(at: int | list[int], size: int = 4) -> tf.Tensor:
        return tf.cast(number_at(data, at, size, big_endian=False), tf.int32)

    start, header_size, width, height, compression = tf.unstack(field([10, 14, 18, 22, 30]))
    bits = field(28, 2)
    standard_masks = tf.reduce_all(tf.equal(field([54, 58, 62]), _BMP_STANDARD_MASKS))
    is_plain = tf.equal(compression, 0) | (tf.equal(compression, 3) & standard_masks)
    is_known = is_plain & (header_size >= 40) & tf.reduce_any(tf.equal(bits, [1, 4, 8, 24, 32]))
    count, stride = tf.abs(height), (width * bits + 31) // 32 * 4
    with (
        _requiring(is_known, "a BMP file must be uncompressed, with 1, 4, 8, 24 or 32 bits"),
        _requiring(start + count * stride <= tf.size(data), "the BMP file is cut short"),
    ):
        rows = tf.reshape(data[start : start + count * stride], [count, stride])
    rows = tf.cond(height > 0, lambda: tf.reverse(rows, [0]), lambda: rows)

    def direct() -> tf.Tensor:
        return tf.reshape(rows[:, : width * bits // 8], [count, width, -1])

    def by_palette() -> tf.Tensor:
        shifted = tf.bitwise.right_shift(
            rows[..., None], tf.cast(tf.range(8 - bits, -1, -bits), tf.uint8)
        )
        indices = tf.cast(tf.reshape(shifted, [count, -1])[:, :width], tf.int32)
        indices = tf.bitwise.bitwise_and(indices, 2**bits - 1)
        return tf.gather(tf.reshape(data[14 + header_size : start], [-1, 4]), indices)

    return tf.reverse(tf.cond(bits > 8, direct, by_palette)[..., :3], [2])


def _requiring(condition: tf.Tensor, message: str) -> Any:
    return tf.control_dependencies([tf.debugging.Assert(condition, [message])])


def _grey(pixels: tf.Tensor) -> tf.Tensor:
    def mix() -> tf.Tensor:
        if pixels.dtype.is_floating:
            return tf.reduce_sum(pixels * (0.299, 0.587, 0.114), -1, keepdims=True)
        total = tf.reduce_sum(tf.cast(pixels, tf.int32) * _GREY_WEIGHTS, -1, keepdims=True)
        return tf.cast((total + 2 ** (_GREY_BITS - 1)) // 2**_GREY_BITS, tf.uint8)

    return tf.cond(tf.shape(pixels)[2] > 1, mix, lambda: pixels)


def _upright(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def turn() -> tf.Tensor:
        swapped = tf.transpose(pixels, tf.where(orientation > 4, [1, 0, 2], [0, 1, 2]))
        flips = tf.reduce_any(tf.equal(orientation, [[3, 4, 7, 8], [2, 3, 6, 7]]), 1)
        return tf.reverse(swapped, tf.where(flips)[:, 0])

    return tf.cond(orientation > 1, turn, lambda: pixels)


def _resize(pixels: tf.Tensor, size: Sequence[tf.Tensor | int]) -> tf.Tensor:
    """The sums of OpenCV in their order, so that even a tie mostly rounds the same way.

    `tf.image.resize` finds a pixel's edges in float32, which puts hundreds of pixels of a large
    image off by a level: enough to move a score by more than 1e-3.
    """
    sides, is_float = tf.shape(pixels)[:2], pixels.dtype.is_floating
    # A thread of an image has few pixels, but would fill the memory when it is widened.
    with _requiring(
        tf.reduce_max(sides) <= _LONGEST_SIDE, f"a side is over {_LONGEST_SIDE} pixels"
    ):
        pixels = tf.identity(pixels)
    # At whole ratios OpenCV adds first, and divides once.
    is_whole = tf.reduce_all(tf.equal(sides % size, 0))
    for side in reversed(size):
        pixels = _resize_rows(tf.transpose(pixels, [1, 0, 2]), side, divides=~is_whole)
    share = tf.where(is_whole, 1 / tf.cast(tf.reduce_prod(sides // size), tf.float32), 1.0)
    return pixels * share if is_float else tf.cast(tf.round(pixels * share), tf.uint8)


def _resize_rows(pixels: tf.Tensor, count: tf.Tensor | int, divides: tf.Tensor) -> tf.Tensor:
    """Each new row is the mean over a window: its own extent, or one old row if that is more.

    The first is shrinking by area, and the second is bilinear enlarging.
    """
    shape = tf.shape(pixels)
    rows, ratio = tf.reshape(pixels, [shape[0], -1]), tf.truediv(shape[0], count)
    window = tf.maximum(ratio, 1)
    starts = (tf.cast(tf.range(count), tf.float64) + 0.5) * ratio - window / 2
    places = tf.floor(starts) + tf.range(tf.math.ceil(window) + 1)[:, None]
    overlaps = tf.minimum(starts + window, places + 1) - tf.maximum(starts, places)
    overlaps *= tf.cast(overlaps > _LEAST_OVERLAP * tf.sign(window - 1), tf.float64)
    weights = tf.cast(tf.where(divides, overlaps / window, overlaps), tf.float32)[..., None]
    indices = tf.clip_by_value(tf.cast(places, tf.int32), 0, shape[0] - 1)

    def term(tap: tf.Tensor | int) -> tf.Tensor:
        return tf.cast(tf.gather(rows, indices[tap]), tf.float32) * weights[tap]

    _, total = tf.while_loop(
        lambda tap, _: tap < tf.shape(indices)[0],
        lambda tap, total: (tap + 1, total + term(tap)),
        (1, term(0)),
        parallel_iterations=1,
    )
    return tf.reshape(total, [count, shape[1], shape[2]])
