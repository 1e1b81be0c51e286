"""Arrays that may be larger than memory. They are appended to unnamed temporary files, and then memory-mapped."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from evenkeel.jobs.data.arrow import string_buffers, to_mask
from evenkeel.monitor.common.arrays import Array

BLOCK_ITEMS = 1 << 20


def blocks(length: int, size: int | None = None) -> Iterator[slice]:
    """Cut range(length) into slices of at most `size` items, by default `BLOCK_ITEMS`."""
    size = size or BLOCK_ITEMS
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


class ArrayWriter:
    """Collects blocks of numbers in a file in `folder`, or else in $TMPDIR. A full disk raises `OSError`."""

    def __init__(self, folder: Path | None, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.size = 0

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.raw.close()

    def append(self, values: Array) -> None:
        self._file.write(np.ascontiguousarray(values, self._dtype).reshape(-1).view(np.uint8).data)
        self.size += values.size

    def finish(self) -> Array:
        """Return all values as one flat, writable array. The file lasts as long as that array."""
        with self._file:
            self._file.flush()
            if not self.size:
                return np.empty(0, self._dtype)
            return np.asarray(np.memmap(self._file, self._dtype, "r+"))


class StringWriter:
    """Collects blocks of strings, which may be null, as `ArrayWriter` does numbers."""

    def __init__(self, folder: Path | None) -> None:
        self._offsets = ArrayWriter(folder, np.int64)
        self._characters = ArrayWriter(folder, np.uint8)
        self._is_valid = ArrayWriter(folder, bool)
        self._offsets.append(np.zeros(1))

    @property
    def size(self) -> int:
        return self._is_valid.size

    def append(self, texts: pa.Array) -> None:
        offsets, characters = string_buffers(texts)
        self._offsets.append(offsets[1:] + self._characters.size)
        self._characters.append(characters)
        self._is_valid.append(to_mask(texts.is_valid()))

    def finish(self) -> pa.LargeStringArray:
        is_valid = self._is_valid.finish()
        validity = None if is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
        buffers = [pa.py_buffer(writer.finish()) for writer in (self._offsets, self._characters)]
        return pa.Array.from_buffers(pa.large_string(), len(is_valid), [validity, *buffers])
