"""The TFRecord container, with each record's offset so that any of them can be read again.

A record is its length, that length's checksum, the data, and the data's checksum.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from functools import cache
from typing import IO, Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from towers.data.io.files import MAX_FILE_BYTES
from towers.errors import UserError

Features = dict[str, bytes | int]

_LENGTH = struct.Struct("<Q")
_HEADER_BYTES = _LENGTH.size + 4

# The part of tf.train.Example that is used here, so that records need no TensorFlow.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Numbers" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes_list" number: 1 type_name: "Bytes" }
  field { name: "int64_list" number: 3 type_name: "Numbers" } }
message_type { name: "Features"
  field { name: "feature" number: 1 label: 3 type_name: "Features.FeatureEntry" }
  nested_type { name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" } } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


@cache
def _example_type() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def is_header(start: bytes) -> bool:
    """Whether a record begins with these bytes."""
    return start[_LENGTH.size : _HEADER_BYTES] == _checksum(start[: _LENGTH.size])


def write_record(file: IO[bytes], features: Mapping[str, bytes | str | int]) -> None:
    example = _example_type()()
    for key, value in features.items():
        feature = example.features.feature[key]
        if isinstance(value, int):
            feature.int64_list.value.append(value)
        else:
            feature.bytes_list.value.append(value.encode() if isinstance(value, str) else value)
    file.write(framed(example.SerializeToString(deterministic=True)))


def framed(data: bytes) -> bytes:
    length = _LENGTH.pack(len(data))
    return b"".join([length, _checksum(length), data, _checksum(data)])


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
    try:
        example = _example_type().FromString(data)
    except DecodeError as error:
        raise UserError("the records are not tf.train.Example messages.") from error
    found = example.features.feature.items()
    lists = {key: feature.bytes_list.value or feature.int64_list.value for key, feature in found}
    return {key: values[0] for key, values in lists.items() if values}
