"""The format of one checkpoint: `state.safetensors`, and a `manifest.json` with its checksums.

The tensors are streamed straight from and into their arrays. The safetensors library would hold a second
copy in memory while it reads, and these arrays can be most of a rank's memory.
"""

import json
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from evenkeel.monitor.common.arrays import Arrays, as_bytes, checksum
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.storage import refuse_newer, write_text_atomically

CHECKPOINT_FORMAT = 1
TENSORS, MANIFEST = "state.safetensors", "manifest.json"

Notes = dict[str, Any]
# The key under which the guard stores the notes of the `TrainState`.
TRAIN_STATE_KEY = "trainee"

_OTHER_DTYPES = {"bool": "BOOL", "bfloat16": "BF16"}


class DamagedCheckpoint(InputError):
    """A checkpoint cannot be read, or does not hold what was written."""


def write(folder: Path, arrays: Arrays, checksums: dict[str, str], notes: Notes) -> None:
    folder.mkdir(parents=True)
    with (folder / TENSORS).open("wb") as tensors:
        tensors.write(_header(arrays))
        for array in arrays.values():
            tensors.write(as_bytes(array).data)
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    manifest = {"format": CHECKPOINT_FORMAT, "shapes": shapes, "checksums": checksums, "notes": notes}
    (folder / MANIFEST).write_text(_with_checksum(manifest))


def replace_notes(folder: Path, notes: Notes) -> None:
    write_text_atomically(
        folder / MANIFEST, _with_checksum(read_manifest(folder) | {"notes": notes}), durable=True
    )


def _with_checksum(manifest: dict[str, Any]) -> str:
    return json.dumps({**manifest, "checksum": _checksum_of(manifest)}, indent=1)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        # The checksum comes before the format, so that a flipped digit does not pass for a newer format.
        if manifest.pop("checksum") != _checksum_of(manifest):
            raise ValueError("its checksum does not match")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedCheckpoint(f"{MANIFEST} cannot be read: {error}") from None
    refuse_newer(manifest["format"], CHECKPOINT_FORMAT, folder)
    return manifest


def read_into(folder: Path, arrays: Arrays) -> Notes:
    """Fill `arrays` and return the notes. After `DamagedCheckpoint` the arrays are invalid."""
    manifest = read_manifest(folder)
    _refuse_other_shapes(folder, manifest["shapes"], arrays)
    stored = {name: arrays[name] for name in manifest["shapes"]}
    header = _header(stored)
    try:
        with (folder / TENSORS).open("rb") as tensors:
            if tensors.read(len(header)) != header:
                raise DamagedCheckpoint(f"the header of {TENSORS} is damaged")
            for name, array in stored.items():
                if tensors.readinto(as_bytes(array).data) < array.nbytes:
                    raise DamagedCheckpoint(f"{TENSORS} is cut off")
                if checksum(array) != manifest["checksums"][name]:
                    raise DamagedCheckpoint(f"the checksum of {name} does not match")
    except OSError as error:
        raise DamagedCheckpoint(f"{TENSORS} cannot be read: {error.strerror}") from None
    notes: Notes = manifest["notes"]
    return notes


def read_mapped(folder: Path, prefix: str = "") -> Arrays:
    """Memory-map a job's checkpoint, which is all float32, and verify its checksums.

    Only arrays whose names have the prefix are read. The mapping outlives the file.
    """
    manifest = read_manifest(folder)
    try:
        content = np.asarray(np.memmap(folder / TENSORS, np.uint8, "r"))
        stop, arrays = 8 + struct.unpack("<Q", content[:8].tobytes())[0], {}
        for name, shape in manifest["shapes"].items():
            start, stop = stop, stop + 4 * math.prod(shape)
            if name.startswith(prefix):
                if checksum(content[start:stop]) != manifest["checksums"][name]:
                    raise DamagedCheckpoint(f"the checksum of {name} does not match")
                arrays[name] = content[start:stop].view(np.float32).reshape(shape)
    except (OSError, ValueError, struct.error) as error:
        raise DamagedCheckpoint(f"{TENSORS} cannot be read: {error}") from None
    return arrays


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
