"""Reads a file's header inside a graph: its numbers, and its EXIF orientation."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

_ORIENTATION_TAG = 0x0112
_MOST_BLOCKS = 512  # Ends the search in a damaged file.


def number_at(
    data: tf.Tensor, at: tf.Tensor | int, size: int, big_endian: tf.Tensor | bool = True
) -> tf.Tensor:
    """The unsigned numbers of `size` bytes at the places `at`. No place is out of range."""
    places = tf.cast(at, tf.int64)[..., None] + tf.range(size, dtype=tf.int64)
    digits = tf.gather(data, tf.minimum(places, tf.size(data, tf.int64) - 1))
    powers = [256**place for place in range(size)]
    # Reversed in Python, since a client's Grappler logs an error at a backward slice.
    weights = tf.where(big_endian, *(tf.constant(p, tf.int64) for p in (powers[::-1], powers)))
    return tf.reduce_sum(tf.cast(digits, tf.int64) * weights, -1)


def jpeg_orientation(data: tf.Tensor) -> tf.Tensor:
    """A segment is a marker of two bytes, then a length that counts itself. 0xFF may pad it."""

    def is_exif(at: tf.Tensor) -> tf.Tensor:
        return _holds(data, at, b"\xff\xe1") & _holds(data, at + 4, b"Exif")

    def is_padding(at: tf.Tensor) -> tf.Tensor:
        return _holds(data, at, b"\xff\xff")

    at = _first_block(
        2,
        lambda at: is_exif(at) | _holds(data, at, b"\xff\xda"),
        lambda at: at + tf.where(is_padding(at), np.int64(1), 2 + number_at(data, at + 2, 2)),
    )
    return _orientation(data, at + 10, is_exif(at))


def png_orientation(data: tf.Tensor) -> tf.Tensor:
    """A chunk is a length, a name, its content and a checksum."""
    at = _first_block(
        8,
        lambda at: _holds(data, at + 4, b"eXIf") | _holds(data, at + 4, b"IDAT"),
        lambda at: at + 12 + number_at(data, at, 4),
    )
    return _orientation(data, at + 8, _holds(data, at + 4, b"eXIf"))


def _holds(data: tf.Tensor, at: tf.Tensor, text: bytes) -> tf.Tensor:
    return tf.equal(number_at(data, at, len(text)), int.from_bytes(text))


def _first_block(
    start: int,
    is_wanted: Callable[[tf.Tensor], tf.Tensor],
    after: Callable[[tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    return tf.while_loop(
        lambda at: ~is_wanted(at),
        lambda at: [after(at)],
        [tf.constant(start, tf.int64)],
        maximum_iterations=_MOST_BLOCKS,
    )[0]


def _orientation(data: tf.Tensor, tiff: tf.Tensor, found: tf.Tensor) -> tf.Tensor:
    """From the table of 12-byte entries that the TIFF header at `tiff` points to; else 1."""

    def read() -> tf.Tensor:
        big_endian = _holds(data, tiff, b"MM")
        table = tiff + number_at(data, tiff + 4, 4, big_endian)
        entries = table + 2 + 12 * tf.range(number_at(data, table, 2, big_endian))
        tags, codes = (number_at(data, entries + place, 2, big_endian) for place in (0, 8))
        valid = tf.equal(tags, _ORIENTATION_TAG) & (codes <= 8)
        return tf.maximum(tf.reduce_max(codes * tf.cast(valid, tf.int64)), 1)

    return tf.cond(found, read, lambda: tf.constant(1, tf.int64))
