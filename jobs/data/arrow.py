"""Small conversions of PyArrow arrays that all layers use."""

import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.monitor.common.arrays import Array


def to_mask(flags: pa.Array) -> Array:
    """Convert to a NumPy mask, in which a null is false."""
    return np.asarray(flags.fill_null(False).to_numpy(zero_copy_only=False))


def string_buffers(texts: pa.Array) -> tuple[Array, Array]:
    """Return where each string begins and the last one ends, counted from 0, and a view of the strings' bytes."""
    if not len(texts):
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    dtype = np.dtype(np.int64 if pa.types.is_large_string(texts.type) else np.int32)
    _, stored, characters = texts.buffers()
    offsets = np.frombuffer(stored, dtype, len(texts) + 1, dtype.itemsize * texts.offset)
    first, offsets = int(offsets[0]), offsets.astype(np.int64, copy=False)
    used = np.frombuffer(characters or b"", np.uint8)[first : offsets[-1]]
    return offsets - first if first else offsets, used


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def list_lengths(lists: pa.Array) -> Array:
    """Return the length of each list, which is 0 for a null."""
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy())


def to_offsets(lengths: Array) -> Array:
    """Return where each list of these lengths begins, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def to_lists(items: pa.Array, lengths: Array) -> pa.ListArray:
    return pa.ListArray.from_arrays(to_offsets(lengths), items)


def flatten_lists(lists: pa.Array) -> tuple[pa.Array, Array]:
    """Return the items of all lists, and the row that each item comes from."""
    rows = np.repeat(np.arange(len(lists)), list_lengths(lists))
    items = lists.flatten()
    return items.dictionary_decode() if pa.types.is_dictionary(items.type) else items, rows


def map_non_ascii(texts: pa.Array, convert: Callable[[str], str]) -> pa.Array:
    """Apply a Python function to the strings that are not ASCII, and keep the others."""
    is_ascii = pc.string_is_ascii(texts).fill_null(True)
    if not is_ascii.false_count:
        return texts
    chosen = pc.invert(is_ascii)
    converted = pa.array(map(convert, texts.filter(chosen).to_pylist()), pa.string())
    return pc.replace_with_mask(texts, chosen, converted)


def compose_accents(texts: pa.Array) -> pa.Array:
    """Normalise to Unicode's NFC. PyArrow's own `utf8_normalize` decomposes instead, before version 26."""
    return map_non_ascii(texts, lambda text: unicodedata.normalize("NFC", text))
