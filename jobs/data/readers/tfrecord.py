"""TFRecord files of `tf.Example`, read without TensorFlow. A row's line is the number of its record.

A record is a 64-bit length, a checksum of the length, the bytes, and a checksum of those.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from evenkeel.jobs.data.readers import records
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat
from evenkeel.jobs.data.readers.compression import open_decompressed
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError

FORMAT = FileFormat(("tfrecord",), (".tfrecord", ".tfrecords"), is_text=False, is_typed=True)

MAX_RECORD_BYTES = 1 << 26
_HEAD = struct.Struct("<QI")


def is_tfrecord(path: Path) -> bool:
    with open_decompressed(path, _is_record_header) as file:
        return _is_record_header(file.read(_HEAD.size))


def _is_record_header(start: bytes) -> bool:
    """Check a record header's checksum. This comes before decompression, as some lengths look like its magic bytes."""
    return _checksum(start[:8]) == start[8 : _HEAD.size]


def columns(path: Path, options: Files, wanted: Sequence[str]) -> list[str]:
    """Return the field names sorted, because a record's fields have no order."""
    return sorted(records.field_names(_parse_records(path), options, wanted))


def read(path: Path, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    return records.chunks(path, _parse_records(path), options, wanted)


def _parse_records(path: Path) -> Iterator[records.Record]:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    for number, payload in _read_payloads(path):
        try:
            features = _example_class().FromString(payload).features.feature
        except DecodeError:
            yield number, "is not a tf.Example"
        else:
            yield number, {entry.key: _feature_values(entry.value) for entry in features}


def _feature_values(feature: Any) -> list[str]:
    if feature.HasField("bytes_list"):
        return [value.decode(errors="backslashreplace") for value in feature.bytes_list.value]
    if feature.HasField("float_list"):
        # Beyond 2**24 a float32 has lost digits. An exponent shows that, should the value be read as an id.
        return [f"{value:.9e}" if abs(value) > 1 << 24 else repr(value) for value in feature.float_list.value]
    return list(map(str, feature.int64_list.value))


def _read_payloads(path: Path) -> Iterator[tuple[int, bytes]]:
    with open_decompressed(path, _is_record_header) as file:
        for number in count(1):
            if not (head := file.read(_HEAD.size)):
                return
            if len(head) < _HEAD.size:
                raise InputError(f"{path} is cut off in record {number}.")
            if not _is_record_header(head):
                raise InputError(f"{path} is damaged at record {number}, or is not a TFRecord file.")
            length = _HEAD.unpack(head)[0]
            if length > MAX_RECORD_BYTES:
                raise InputError(f"{path}, record {number}: larger than {MAX_RECORD_BYTES >> 20} MB.")
            payload, tail = file.read(length), file.read(4)
            if len(tail) < 4:
                raise InputError(f"{path} is cut off in record {number}.")
            if _checksum(payload) != tail:
                raise InputError(f"{path} is damaged: the checksum of record {number} does not match.")
            yield number, payload


def _checksum(content: bytes) -> bytes:
    import google_crc32c

    crc: int = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _example_class() -> Any:
    """Declare `tf.Example` without TensorFlow. Its map is declared as a list of entries, which is quicker to walk."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory  # type: ignore[import-untyped]

    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    messages: dict[str, list[tuple[str, Any, Any]]] = {
        "Bytes": [("value", many, field.TYPE_BYTES)],
        "Floats": [("value", many, field.TYPE_FLOAT)],
        "Integers": [("value", many, field.TYPE_INT64)],
        "Feature": [
            ("bytes_list", one, "Bytes"),
            ("float_list", one, "Floats"),
            ("int64_list", one, "Integers"),
        ],
        "Entry": [("key", one, field.TYPE_STRING), ("value", one, "Feature")],
        "Features": [("feature", many, "Entry")],
        "Example": [("features", one, "Features")],
    }
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = schema.message_type.add(name=name)
        for number, (key, label, kind) in enumerate(fields, 1):
            is_message = isinstance(kind, str)
            typed = {"type": field.TYPE_MESSAGE, "type_name": f".{kind}"} if is_message else {"type": kind}
            message.field.add(name=key, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
