"""TFRecord files of `tf.Example` or `tf.SequenceExample`, read without TensorFlow. A row's line is its record's number.

A record is a 64-bit length, a checksum of the length, the bytes, and a checksum of those.
"""

import struct
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from evenkeel.jobs.data.readers import records
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat, normalize_name
from evenkeel.jobs.data.readers.compression import open_decompressed
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

if TYPE_CHECKING:
    from evenkeel.jobs.data.readers.tf_examples import Examples, FeatureKey

FORMAT = FileFormat(("tfrecord",), (".tfrecord", ".tfrecords"), is_text=False, is_typed=True)

MAX_RECORD_BYTES = 1 << 26
_BLOCK_BYTES, _SAMPLE_BYTES, _BLOCK_RECORDS = 1 << 24, 1 << 20, 1 << 18
_HEAD = struct.Struct("<QI")
# A feature list is also known by this prefix and its name, for files whose context has the same name.
_FEATURE_LISTS = "feature_lists."


def is_tfrecord(path: Path) -> bool:
    with open_decompressed(path, _is_record_header) as file:
        return _is_record_header(file.read(_HEAD.size))


def _is_record_header(start: bytes) -> bool:
    """Check a record header's checksum. This comes before decompression, as some lengths look like its magic bytes."""
    import google_crc32c

    crc: int = google_crc32c.value(start[:8])
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF) == start[8 : _HEAD.size]


def columns(path: Path, options: Files, wanted: Sequence[str]) -> list[str]:
    """Return the field names sorted, because a record's fields have no order."""
    names, seen = dict.fromkeys(options.columns or ()), _FeatureNames(path, options, wanted)
    for first, examples in _read_examples(path, _SAMPLE_BYTES):
        names |= dict.fromkeys(seen.add(examples.keys))
        is_complete = set(map(normalize_name, wanted)) <= set(map(normalize_name, names))
        if is_complete and first + len(examples.is_sound) > records.SAMPLED_RECORDS:
            break
    return sorted(names)


def read(path: Path, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    matcher, seen, rows = records.FieldMatcher(wanted), _FeatureNames(path, options, wanted), 0
    for first, examples in _read_ahead(_read_examples(path, _BLOCK_BYTES)):
        keys = seen.add(examples.keys)
        matcher.observe(keys)
        found = {
            name: examples.column([keys[field] for field in matcher.spellings(name) if field in keys])
            for name in wanted
        }
        lines = first + np.arange(len(examples.is_sound))
        malformed = dict.fromkeys(lines[~examples.is_sound].tolist(), "is not a tf.Example")
        rows += len(lines) - len(malformed)
        yield Chunk(lines[examples.is_sound], found, malformed)
    if rows:
        matcher.check_all_seen(path, options)


def with_floats_as_text(chunk: Chunk, names: Collection[str]) -> Chunk:
    """Spell out the floats of the columns that are read as ids or text, as the vocabularies of all releases have them."""
    from evenkeel.jobs.data.readers.tf_examples import floats_as_text

    return replace(
        chunk, columns=chunk.columns | {name: floats_as_text(chunk.columns[name]) for name in names}
    )


class _FeatureNames:
    """Gives the features of a file their column names. The context comes before a feature list of the same name."""

    def __init__(self, path: Path, options: Files, wanted: Sequence[str]) -> None:
        self._path, self._wanted = path, set(map(normalize_name, wanted))
        self._reads_lists = not options.legacy_types
        self._context: set[str] = set()
        self._unprefixed_lists: set[str] = set()

    def add(self, keys: "list[FeatureKey]") -> "dict[str, FeatureKey]":
        """Return the features of one more block, by the names of their columns."""
        named = {key.name: key for key in keys if not key.is_feature_list}
        self._context |= named.keys()
        for name in self._context & self._unprefixed_lists:
            if normalize_name(name) in self._wanted:
                raise InputError(
                    f"{self._path} has {name} as a feature list, and in later records in the context. "
                    f"Name the column {_FEATURE_LISTS}{name} to read the feature list."
                )
        for key in (key for key in keys if key.is_feature_list and self._reads_lists):
            if key.name in self._context or normalize_name(_FEATURE_LISTS + key.name) in self._wanted:
                named[_FEATURE_LISTS + key.name] = key
            if key.name not in self._context:
                named[key.name] = key
                self._unprefixed_lists.add(key.name)
        return named


def _read_ahead(blocks: "Iterator[tuple[int, Examples]]") -> "Iterator[tuple[int, Examples]]":
    """Read and index the next block while the columns of this one are decoded."""
    with ThreadPoolExecutor(1, "evenkeel-tfrecord") as pool:
        pending = pool.submit(lambda: next(blocks, None))
        while block := pending.result():
            pending = pool.submit(lambda: next(blocks, None))
            yield block


def _read_examples(path: Path, block_bytes: int) -> "Iterator[tuple[int, Examples]]":
    """Yield blocks of whole records, each with the number of its first one."""
    # Numba is slow to import, and other formats do not need it.
    from evenkeel.jobs.data.readers import tfrecord_kernels as kernels
    from evenkeel.jobs.data.readers.tf_examples import Examples

    with open_decompressed(path, _is_record_header) as file:
        number, rest = 1, np.empty(0, np.uint8)
        while True:
            data: Array = np.empty(max(block_bytes, 2 * len(rest)), np.uint8)
            data[: len(rest)] = rest
            size = file.readinto(data[len(rest) :])  # type: ignore[attr-defined]
            rest = data[: len(rest) + size]
            while True:
                bounds = np.zeros(_BLOCK_RECORDS + 1, np.int64)
                count, status = kernels.split_records(rest, MAX_RECORD_BYTES, bounds)
                number += count
                if status == kernels.BAD_HEAD:
                    raise InputError(f"{path} is damaged at record {number}, or is not a TFRecord file.")
                if status == kernels.TOO_LARGE:
                    raise InputError(f"{path}, record {number}: larger than {MAX_RECORD_BYTES >> 20} MB.")
                if status == kernels.BAD_CHECKSUM:
                    raise InputError(f"{path} is damaged: the checksum of record {number} does not match.")
                if not count:
                    break
                yield number - count, Examples(rest, bounds[: count + 1])
                rest = rest[bounds[count] :]
            if not size:
                if len(rest):
                    raise InputError(f"{path} is cut off in record {number}.")
                return
