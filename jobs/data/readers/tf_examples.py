"""Decodes a block of `tf.Example` or `tf.SequenceExample` records into Arrow columns."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import to_offsets
from evenkeel.jobs.data.readers import tfrecord_kernels as kernels
from evenkeel.jobs.data.readers.tfrecord_kernels import BYTES, COUNT, END, FLOATS, INTEGERS, KIND, START
from evenkeel.monitor.common.arrays import Array

# With a short name and one small number, a feature takes about this many bytes.
_USUAL_FEATURE_BYTES = 12
_USUAL_NAME_SLOTS = 1 << 10
_LIST_FIELDS = kernels.NEXT + 1
# The control characters other than tabs and line breaks.
_IS_BINARY = np.isin(np.arange(256), [*range(9), 11, 12, *range(14, 32), 127])


class FeatureKey(NamedTuple):
    name: str
    is_feature_list: bool


class _Chain(NamedTuple):
    """The value lists of one name, each of which points to the next."""

    first: int
    length: int


class Cells(NamedTuple):
    values: pa.Array
    lengths: Array
    """The number of values of each row, or -1 if its record lacks the feature."""


def join_cells(blocks: list[Cells]) -> pa.Array:
    """Return the cells of several blocks as lists, or as plain numbers if each row has one number."""
    parts = [block.values for block in blocks if len(block.values)] or [blocks[0].values]
    kinds = {part.type for part in parts}
    if len(kinds) > 1:
        has_numbers = kinds != {pa.string(), pa.binary()}
        parts = [_as_text(part) if has_numbers else part.cast(pa.binary()) for part in parts]
    values, lengths = pa.concat_arrays(parts), np.concatenate([block.lengths for block in blocks])
    if pa.types.is_primitive(values.type) and (lengths == 1).all():
        return values
    offsets = to_offsets(np.maximum(lengths, 0))
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(lengths < 0))


def floats_as_text(cells: pa.Array) -> pa.Array:
    """Spell out floats, also in lists, and keep any other cells. NaN becomes null."""
    if pa.types.is_list(cells.type):
        return pa.ListArray.from_arrays(cells.offsets, floats_as_text(cells.values), mask=cells.is_null())
    if not pa.types.is_floating(cells.type):
        return cells
    encoded = pc.dictionary_encode(cells)
    # Beyond 2**24 a float32 has lost digits. An exponent shows that, should the value be read as an id.
    texts = [
        None if math.isnan(value) else f"{value:.9e}" if abs(value) > 1 << 24 else repr(value)
        for value in encoded.dictionary.to_pylist()
    ]
    return pa.array(texts, pa.string()).take(encoded.indices)


class Examples:
    """The records in `data`, each of which lies between two neighbours of `bounds`, with its head and tail."""

    def __init__(self, data: Array, bounds: Array) -> None:
        self._data = data
        self.is_sound = np.ones(len(bounds) - 1, bool)
        self._lists, names = self._index(bounds)
        self._chains: dict[FeatureKey, _Chain] = {}
        for section, start, end, first, _, length in names[names[:, kernels.SECTION] > 0].tolist():
            chain = _Chain(first, length)
            try:
                key = FeatureKey(data[start:end].tobytes().decode(), section == kernels.FEATURE_LISTS)
                self._chains[key] = chain
            except UnicodeError:
                self.is_sound[self._select(chain)[1] >= 0] = False
        if not self.is_sound.all():
            found = self._chains.items()
            self._chains = {key: chain for key, chain in found if self._select(chain)[1].max() >= 0}

    @property
    def keys(self) -> list[FeatureKey]:
        """The features that any sound record has."""
        return list(self._chains)

    def cells(self, keys: list[FeatureKey]) -> Cells:
        """Return a cell for each sound record, from the first of these features that the record has.

        The steps of a feature list follow one another.
        """
        found = [self._select(self._chains[key]) for key in keys if key in self._chains]
        if not found:
            return Cells(pa.array([], pa.string()), np.full(np.count_nonzero(self.is_sound), -1, np.int32))
        lists, lengths, kinds = found[0]
        for more, more_lengths, more_kinds in found[1:]:
            lists = np.concatenate([lists, more[lengths[more[:, kernels.ROW]] < 0]])
            lists = lists[np.argsort(lists[:, kernels.ROW], kind="stable")]
            lengths, kinds = np.where(lengths < 0, more_lengths, lengths), kinds | more_kinds
        values = self._decode(lists, [kind for kind in (BYTES, FLOATS, INTEGERS) if kinds >> kind & 1])
        return Cells(values, lengths[self.is_sound])

    def _index(self, bounds: Array) -> tuple[Array, Array]:
        capacity, slots = int(bounds[-1]) // _USUAL_FEATURE_BYTES, _USUAL_NAME_SLOTS
        while True:
            lists, names = (
                np.empty((capacity, _LIST_FIELDS), np.int32),
                np.zeros((slots, kernels.LISTS + 1), np.int32),
            )
            used, named = kernels.index_features(self._data, bounds, lists, names, self.is_sound)
            if min(used, named) >= 0:
                return lists[:used], names
            capacity, slots = (3 * capacity, slots) if used < 0 else (capacity, 8 * slots)

    def _select(self, chain: _Chain) -> tuple[Array, Array, int]:
        chosen, lengths = (
            np.empty((chain.length, _LIST_FIELDS), np.int32),
            np.full(len(self.is_sound), -1, np.int32),
        )
        count, kinds = kernels.select_lists(self._lists, chain.first, self.is_sound, chosen, lengths)
        return chosen[:count], lengths, kinds

    def _decode(self, lists: Array, kinds: list[int]) -> pa.Array:
        if len(kinds) < 2:
            return self._decode_kind(lists, kinds[0] if kinds else BYTES)
        # Records that disagree on a feature's kind have only text in common.
        parts = [self._decode_kind(lists[lists[:, KIND] == kind], kind) for kind in kinds]
        texts = pa.concat_arrays(list(map(_as_text, parts)))
        by_kind = np.argsort(np.repeat(lists[:, KIND], lists[:, COUNT]), kind="stable")
        return texts.take(np.argsort(by_kind))

    def _decode_kind(self, lists: Array, kind: int) -> pa.Array:
        count = int(lists[:, COUNT].sum())
        integers = np.empty(count if kind == INTEGERS else 0, np.int64)
        raw = np.empty((lists[:, END] - lists[:, START]).sum() if kind == BYTES else 4 * count, np.uint8)
        offsets = np.zeros(count + 1 if kind == BYTES else 1, np.int32)
        kernels.decode_values(self._data, lists, kind, integers, raw, offsets)
        if kind != BYTES:
            return pa.array(integers if kind == INTEGERS else raw.view(np.float32))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(raw)]
        strings = pa.Array.from_buffers(pa.binary(), count, buffers)
        # Binary ids are left as bytes, to be spelled as those of any other format.
        if not _IS_BINARY[raw[: offsets[-1]]].any():
            with suppress(pa.ArrowInvalid):
                return strings.cast(pa.string())
        return strings


def _as_text(values: pa.Array) -> pa.Array:
    if pa.types.is_binary(values.type):
        return pa.array(
            [value.decode(errors="backslashreplace") for value in values.to_pylist()], pa.string()
        )
    return floats_as_text(values).cast(pa.string())
