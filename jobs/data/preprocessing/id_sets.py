"""Counting, sorting and finding ids.

Most ids fit in eight bytes. Those are counted and sorted as integers that sort as their text does, which is
several times quicker than handling text.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import string_buffers, to_mask
from evenkeel.jobs.data.cache.scratch import blocks
from evenkeel.jobs.data.farmhash import fingerprint64
from evenkeel.monitor.common.arrays import Array

_KEPT_BYTES = np.array([2**64 - 2 ** (64 - 8 * length) for length in range(9)], np.uint64)
_POSITION_BITS = np.uint64(2**32 - 1)
_HASH_BITS = ~_POSITION_BITS
_NULL_ENTRY = np.uint64(2**64 - 1)


def sum_counts(ids: pa.Array, counts: Array) -> tuple[pa.Array, Array]:
    """Return each distinct id with the sum of its counts. The ids must not be null."""
    if (keys := _pack_ids(ids)) is None:
        encoded = pc.dictionary_encode(ids)
        return encoded.dictionary, np.bincount(encoded.indices.to_numpy(), counts)
    order = np.argsort(keys)
    firsts = np.flatnonzero(np.diff(keys[order], prepend=~keys[order[:1]]))
    return ids.take(order[firsts]), np.add.reduceat(counts[order], firsts)


def sort_order(ids: pa.Array) -> Array:
    """Return the positions that sort distinct ids by their UTF-8 bytes."""
    keys = _pack_ids(ids)
    return np.asarray(pc.array_sort_indices(ids)) if keys is None else np.argsort(keys, kind="stable")


def index_entries(ids: pa.Array) -> Iterator[Array]:
    """Yield the entries of an `IdIndex` in blocks, unsorted: the upper half of an id's hash, then its position."""
    for block in blocks(len(ids)):
        entries = fingerprint64(ids[block]) & _HASH_BITS | np.arange(block.start, block.stop, dtype=np.uint64)
        yield np.where(to_mask(ids[block].is_valid()), entries, _NULL_ENTRY)


class IdIndex:
    """Finds the first position of each id in `known`, or -1. A null is never found.

    `entries` holds the sorted `index_entries` of `known`. If it is given, both may be memory-mapped, and only
    the pages that a search passes through are read.
    """

    def __init__(self, known: pa.Array, entries: Array | None = None) -> None:
        if entries is None:
            entries = np.sort(np.concatenate([np.empty(0, np.uint64), *index_entries(known)]))
        self._known, self.entries = known, entries[: len(known) - known.null_count]

    def find(self, ids: pa.Array) -> Array:
        found = np.full(len(ids), -1, np.int32)
        for sought in index_entries(ids) if len(self.entries) else ():
            # Searching in order keeps the search in the processor's cache.
            sought = np.sort(sought[sought != _NULL_ENTRY])
            places = np.searchsorted(self.entries, sought & _HASH_BITS)
            # Several ids may share a hash, so their entries are tried in turn.
            while len(sought):
                entries = self.entries.take(places, mode="clip")
                is_candidate = (places < len(self.entries)) & ((entries ^ sought) <= _POSITION_BITS)
                sought, places = sought[is_candidate], places[is_candidate]
                own, known = sought & _POSITION_BITS, entries[is_candidate] & _POSITION_BITS
                is_equal = to_mask(pc.equal(ids.take(own).cast(self._known.type), self._known.take(known)))
                found[own[is_equal]] = known[is_equal]
                sought, places = sought[~is_equal], places[~is_equal] + 1
        return found


def _pack_ids(ids: pa.Array) -> Array | None:
    """Pack each id into an integer. Return None if any id is longer than eight bytes or holds a zero byte."""
    if not len(ids):
        return None
    offsets, characters = string_buffers(ids)
    lengths = np.diff(offsets)
    if lengths.max() > 8 or not characters.all():
        return None
    padded = np.concatenate([characters, np.zeros(8, np.uint8)])
    from_each_byte: Array = np.ndarray((len(characters) + 1,), ">u8", padded, strides=(1,))
    return np.asarray(from_each_byte[offsets[:-1]].astype(np.uint64) & _KEPT_BYTES[lengths])
