"""The TFRecord container, with each record's offset so that any of them can be read again.

A record is its length, that length's checksum, the data, and the data's checksum.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import IO

import google_crc32c

from towers.data.reading.files import MAX_FILE_BYTES
from towers.errors import UserError

Features = dict[str, bytes | int]

_LENGTH = struct.Struct("<Q")
_HEADER_BYTES = _LENGTH.size + 4


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def is_header(start: bytes) -> bool:
    """Whether a record begins with these bytes."""
    return start[_LENGTH.size : _HEADER_BYTES] == _checksum(start[: _LENGTH.size])


def write_record(file: IO[bytes], features: Mapping[str, bytes | str | int]) -> None:
    import tensorflow as tf

    example = tf.train.Example()
    for key, value in features.items():
        feature = example.features.feature[key]
        if isinstance(value, int):
            feature.int64_list.value.append(value)
        else:
            feature.bytes_list.value.append(value.encode() if isinstance(value, str) else value)
    data = example.SerializeToString(deterministic=True)
    length = _LENGTH.pack(len(data))
    file.write(b"".join([length, _checksum(length), data, _checksum(data)]))


def read_records(file: IO[bytes], offset: int = 0) -> Iterator[tuple[int, Features]]:
    """Each record from `offset` on: where it starts, and the first value of each feature."""
    file.seek(offset)
    while header := file.read(_HEADER_BYTES):
        length = _LENGTH.unpack_from(header)[0] if is_header(header) else -1
        data = file.read(length) if 0 <= length <= MAX_FILE_BYTES else None
        if data is None or file.read(4) != _checksum(data):
            raise UserError(f"the record at byte {offset} is truncated or damaged. Copy it again.")
        yield offset, _parse(data)
        offset += _HEADER_BYTES + length + 4


def _parse(data: bytes) -> Features:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    try:
        example = tf.train.Example.FromString(data)
    except DecodeError as error:
        raise UserError("the records are not tf.train.Example messages.") from error
    found = example.features.feature.items()
    lists = {key: feature.bytes_list.value or feature.int64_list.value for key, feature in found}
    return {key: values[0] for key, values in lists.items() if values}
