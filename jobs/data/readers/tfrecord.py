"""TFRecord files of `tf.Example` or `tf.SequenceExample`, read without TensorFlow. A row's line is its record's number.

A record is a 64-bit length, a checksum of the length, the bytes, and a checksum of those.
"""

import struct
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from evenkeel.jobs.data.readers import records
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat, normalize_name, rows_per_chunk
from evenkeel.jobs.data.readers.compression import open_decompressed
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

if TYPE_CHECKING:
    from evenkeel.jobs.data.readers.tf_examples import Cells, Examples, FeatureKey

FORMAT = FileFormat(("tfrecord",), (".tfrecord", ".tfrecords"), is_text=False, is_typed=True)

MAX_RECORD_BYTES = 1 << 26
# A block should stay in the processor's cache while each of its columns is decoded, but each also costs a few calls.
_BLOCK_BYTES_A_COLUMN, _MAX_BLOCK_BYTES, _BLOCK_RECORDS = 1 << 18, 1 << 24, 1 << 16
_SAMPLE_BYTES, _CHUNK_BYTES = 1 << 18, 1 << 25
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
    matcher, seen = records.FieldMatcher(wanted), _FeatureNames(path, options, wanted)
    blocks: list[_Block] = []
    has_rows, rows, size = False, 0, 0
    block_bytes = min(max(len(wanted), 8) * _BLOCK_BYTES_A_COLUMN, _MAX_BLOCK_BYTES)
    for first, examples in _read_examples(path, block_bytes):
        keys = seen.add(examples.keys)
        matcher.observe(keys)
        found = {
            name: examples.cells([keys[field] for field in matcher.spellings(name) if field in keys])
            for name in wanted
        }
        blocks.append(_Block(first, examples.is_sound, found))
        has_rows |= bool(examples.is_sound.any())
        rows += len(examples.is_sound)
        size += sum(cells.values.nbytes for cells in found.values())
        if rows >= rows_per_chunk(len(wanted)) or size >= _CHUNK_BYTES:
            yield _join_blocks(blocks)
            blocks, rows, size = [], 0, 0
    if blocks:
        yield _join_blocks(blocks)
    if has_rows:
        matcher.check_all_seen(path, options)


class _Block(NamedTuple):
    first_record: int
    is_sound: Array
    columns: "dict[str, Cells]"


def _join_blocks(blocks: list[_Block]) -> Chunk:
    from evenkeel.jobs.data.readers.tf_examples import join_cells

    is_sound = np.concatenate([block.is_sound for block in blocks])
    lines = blocks[0].first_record + np.arange(len(is_sound))
    found = {name: join_cells([block.columns[name] for block in blocks]) for name in blocks[0].columns}
    return Chunk(lines[is_sound], found, dict.fromkeys(lines[~is_sound].tolist(), "is not a tf.Example"))


def with_floats_as_text(chunk: Chunk, names: Collection[str]) -> Chunk:
    """Spell out the floats of the columns that are read as ids or text, as stored vocabularies have them."""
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
                bounds = np.empty(_BLOCK_RECORDS + 1, np.int64)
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
