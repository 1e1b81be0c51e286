"""The format of one checkpoint: `state.safetensors`, and a `manifest.json` with its checksums.

In version 2, tables may be in shard files beside them, and then the manifest says where.

The tensors are streamed straight from and into their arrays. The safetensors library would hold a second
copy in memory while it reads, and these arrays can be most of a rank's memory.
"""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from evenkeel.monitor.checkpoints.stored_file import DamagedCheckpoint as DamagedCheckpoint
from evenkeel.monitor.checkpoints.stored_file import StoredFile
from evenkeel.monitor.common.arrays import Arrays, as_bytes, checksum
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.retries import MISSING, read_bytes, repeat
from evenkeel.monitor.common.storage import refuse_newer, write_and_sync, write_text_atomically
from evenkeel.monitor.distributed.table import slots_name, weights_name

CHECKPOINT_FORMAT = 2
# A checkpoint without shard files is as earlier releases wrote it, and they can read it.
_FORMAT_WITHOUT_SHARDS = 1
TENSORS, MANIFEST = "state.safetensors", "manifest.json"

Notes = dict[str, Any]
# The key under which the guard stores the notes of the `TrainState`.
TRAIN_STATE_KEY = "trainee"
# The key of the notes that tell which model the weights belong to.
MODEL_KEY = "model"

_OTHER_DTYPES = {"bool": "BOOL", "bfloat16": "BF16"}


@dataclass(frozen=True, kw_only=True)
class TablesEntry:
    """What a manifest says about the tables that are in shard files."""

    shapes: dict[str, list[int]]
    checksums: dict[str, str]
    step: int
    bases: list[dict[str, Any]]
    """The checkpoints that hold the rows which this one lacks, from the full one on."""
    values: int
    """How many values of the tables this checkpoint itself holds."""
    files: list[int]
    """The number of words in each shard file. A file of none is not there."""
    tables: dict[str, Any]
    """For each table, its number of logical shards and its section of each file."""


def write(folder: Path, arrays: Arrays, checksums: dict[str, str], notes: Notes) -> None:
    repeat(folder, lambda: folder.mkdir(parents=True, exist_ok=True))
    write_and_sync(folder / TENSORS, [_header(arrays), *(as_bytes(array).data for array in arrays.values())])
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    manifest = {"format": _FORMAT_WITHOUT_SHARDS, "shapes": shapes, "checksums": checksums, "notes": notes}
    write_and_sync(folder / MANIFEST, [_with_checksum(manifest).encode()])


def add_tables(folder: Path, entry: TablesEntry) -> None:
    """Complete the manifest of a partial folder, once all of its shard files are written."""
    manifest = read_manifest(folder)
    joined = {key: manifest[key] | getattr(entry, key) for key in ("shapes", "checksums")}
    text = _with_checksum(manifest | asdict(entry) | joined | {"format": CHECKPOINT_FORMAT})
    write_and_sync(folder / MANIFEST, [text.encode()])


def content_digest(manifest: dict[str, Any]) -> str:
    """Return a digest of a checkpoint's arrays. It ignores the notes, which a rewind may replace."""
    return _checksum_of({key: value for key, value in manifest.items() if key != "notes"})


def replace_notes(folder: Path, notes: Notes) -> None:
    write_text_atomically(
        folder / MANIFEST, _with_checksum(read_manifest(folder) | {"notes": notes}), durable=True
    )


def _with_checksum(manifest: dict[str, Any]) -> str:
    return json.dumps({**manifest, "checksum": _checksum_of(manifest)}, indent=1)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(read_bytes(folder / MANIFEST))
        # The checksum comes before the format, so that a flipped digit does not pass for a newer format.
        if manifest.pop("checksum") != _checksum_of(manifest):
            raise ValueError("its checksum does not match")
    except (*MISSING, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedCheckpoint(f"{MANIFEST} cannot be read: {error}") from None
    refuse_newer(manifest["format"], CHECKPOINT_FORMAT, folder)
    return manifest


def read_into(folder: Path, arrays: Arrays, others: Mapping[str, Sequence[int]] | None = None) -> Notes:
    """Fill those arrays that are in `state.safetensors`, and return the notes. After an error they are invalid.

    `others` has the shapes of the model's other arrays, which are float32 and are not read.
    """
    manifest = read_manifest(folder)
    like = {name: np.broadcast_to(np.float32(0), shape) for name, shape in (others or {}).items()} | arrays
    _refuse_other_shapes(folder, manifest["shapes"], like)
    stored = {name: like[name] for name in state_shapes(manifest)}
    header, file = _header(stored), StoredFile([folder / TENSORS], TENSORS)
    found, offset = np.zeros(min(len(header), file.size), np.uint8), len(header)
    file.read_into(found, 0)
    if found.tobytes() != header:
        raise DamagedCheckpoint(f"the header of {TENSORS} is damaged")
    for name, array in stored.items():
        if name in arrays:
            file.read_into(array, offset)
            if checksum(array) != manifest["checksums"][name]:
                raise DamagedCheckpoint(f"the checksum of {name} does not match")
        offset += array.nbytes
    notes: Notes = manifest["notes"]
    return notes


def state_shapes(manifest: dict[str, Any]) -> dict[str, list[int]]:
    """Return the shapes of the arrays in `state.safetensors`, in their order there."""
    in_shards = {own(table) for table in manifest.get("tables", ()) for own in (weights_name, slots_name)}
    return {name: shape for name, shape in manifest["shapes"].items() if name not in in_shards}


def _refuse_other_shapes(folder: Path, stored: dict[str, list[int]], arrays: Arrays) -> None:
    wanted = {name: list(array.shape) for name, array in arrays.items()}
    for name in {**stored, **wanted}:
        if stored.get(name) != wanted.get(name):
            raise InputError(
                f"{folder} holds another model: {name} is {stored.get(name, 'absent')} there and "
                f"{wanted.get(name, 'absent')} here. Undo the change, or pass another --run-dir."
            )


def _header(arrays: Arrays) -> bytes:
    entries, offset = {}, 0
    for name, array in arrays.items():
        dtype = _OTHER_DTYPES.get(array.dtype.name) or f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        entries[name] = {
            "dtype": dtype,
            "shape": array.shape,
            "data_offsets": [offset, offset + array.nbytes],
        }
        offset += array.nbytes
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _checksum_of(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())
