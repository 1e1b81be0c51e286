"""Counting, sorting and finding ids.

Most ids fit in eight bytes. Those are handled as integers that sort as their text does, which is several
times quicker than hashing text.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.monitor.common.arrays import Array

_KEPT_BYTES = np.array([2**64 - 2 ** (64 - 8 * length) for length in range(9)], np.uint64)


def sum_counts(ids: pa.Array, counts: Array) -> tuple[pa.Array, Array]:
    """Return each distinct id with the sum of its counts. The ids must not be null."""
    if (keys := _pack_ids(ids)) is None:
        encoded = pc.dictionary_encode(ids)
        return encoded.dictionary, np.bincount(encoded.indices.to_numpy(), counts)
    order = np.argsort(keys)
    firsts = np.flatnonzero(np.diff(keys[order], prepend=~keys[order[:1]]))
    return ids.take(order[firsts]), np.add.reduceat(counts[order], firsts)


def sort_ids(ids: pa.Array) -> pa.Array:
    """Sort ids by their UTF-8 bytes."""
    return ids.sort() if (keys := _pack_ids(ids)) is None else ids.take(np.argsort(keys, kind="stable"))


class IdIndex:
    """Finds the first position of each id in `known`, or -1. A null is never found."""

    def __init__(self, known: pa.Array) -> None:
        self._known = known
        self._keys = None if known.null_count else _pack_ids(known)
        if self._keys is not None:
            self._positions = np.argsort(self._keys, kind="stable").astype(np.int32)
            self._keys = self._keys[self._positions]

    @property
    def cost(self) -> int:
        """The fixed cost of a call of `find`, measured in ids."""
        return len(self._known) if self._keys is None else 0

    def find(self, ids: pa.Array) -> Array:
        if self._keys is None or (keys := _pack_ids(ids.fill_null(""))) is None:
            return np.asarray(pc.index_in(ids, self._known, skip_nulls=True).fill_null(-1))
        # Searching in order keeps the search in the processor's cache.
        order, positions = np.argsort(keys), np.empty(len(keys), np.int64)
        positions[order] = np.minimum(np.searchsorted(self._keys, keys[order]), len(self._keys) - 1)
        return np.where(self._keys[positions] == keys, self._positions[positions], np.int32(-1))


def _pack_ids(ids: pa.Array) -> Array | None:
    """Pack each id into an integer. Return None if any id is longer than eight bytes or holds a zero byte."""
    if not len(ids):
        return None
    offsets = np.frombuffer(ids.buffers()[1], np.int32, len(ids) + 1, 4 * ids.offset)
    lengths = np.diff(offsets)
    characters = np.frombuffer(ids.buffers()[2] or b"", np.uint8)[: offsets[-1]]
    if lengths.max() > 8 or not characters[offsets[0] :].all():
        return None
    padded = np.concatenate([characters, np.zeros(8, np.uint8)])
    from_each_byte: Array = np.ndarray((len(characters) + 1,), ">u8", padded, strides=(1,))
    return np.asarray(from_each_byte[offsets[:-1]].astype(np.uint64) & _KEPT_BYTES[lengths])
