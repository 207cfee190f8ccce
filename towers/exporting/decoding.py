"""Decodes image files in TensorFlow's own ops, to the pixels that `data/io/images.py` gives."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from towers.data.io.pixels import FOURTEEN_BITS, PixelScale
from towers.exporting.headers import jpeg_orientation, number_at, png_orientation

_BMP_STANDARD_MASKS = (0xFF0000, 0xFF00, 0xFF)


def decode_picture(file: tf.Tensor, values: PixelScale) -> tf.Tensor:
    """Returns it upright, grey or RGB, at its own size and with its own values."""
    return _upright(
        *(_decode(file, not values.top_bits) if values.takes_bytes else _decode_deep(file))
    )


def requiring(condition: tf.Tensor, message: str) -> Any:
    return tf.control_dependencies([tf.debugging.Assert(condition, [message])])


def _fits_bytes(pixels: tf.Tensor) -> tf.Tensor:
    """Whether 16 bits are 8 in a wider type, or are used in full. A lone pixel does not count."""
    values = tf.cast(pixels, tf.int32)
    top, rest = values // 256, values % 256
    upper, lower = values[:-1], values[1:]
    span = tf.reduce_max(tf.minimum(upper, lower)) - tf.reduce_min(tf.maximum(upper, lower))
    return tf.reduce_all(top == rest) | tf.reduce_all(rest == 0) | (span > FOURTEEN_BITS)


def _is_deep_png(data: tf.Tensor) -> tf.Tensor:
    start = tf.pad(data[:25], [[0, 25]])
    return tf.equal(start[1], ord("P")) & tf.equal(start[24], 16)


def _decode_deep(file: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    data = tf.io.decode_raw(file, tf.uint8)
    with requiring(_is_deep_png(data), "this model takes PNG files of 16 bits, or tensors"):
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
            return _fits_bytes(tf.io.decode_png(file, channels=3, dtype=tf.uint16))

        is_sound = tf.cond(_is_deep_png(data), fits, lambda: True) if checks_depth else True
        with requiring(is_sound, "the file has 16 bits, but the model was trained on 8"):
            return tf.io.decode_png(file, channels=3), png_orientation(data)

    def bmp() -> tuple[tf.Tensor, tf.Tensor]:
        return _decode_bmp(data), tf.constant(1, tf.int64)

    matches = tf.equal(tf.strings.substr(file, 0, 2), [b"\xff\xd8", b"\x89P", b"BM"])
    with requiring(tf.reduce_any(matches), "not a JPEG, PNG or BMP file"):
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
        requiring(is_known, "a BMP file must be uncompressed, with 1, 4, 8, 24 or 32 bits"),
        requiring(start + count * stride <= tf.size(data), "the BMP file is cut short"),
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


def _upright(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def turn() -> tf.Tensor:
        swapped = tf.transpose(pixels, tf.where(orientation > 4, [1, 0, 2], [0, 1, 2]))
        flips = tf.reduce_any(tf.equal(orientation, [[3, 4, 7, 8], [2, 3, 6, 7]]), 1)
        return tf.reverse(swapped, tf.where(flips)[:, 0])

    return tf.cond(orientation > 1, turn, lambda: pixels)
