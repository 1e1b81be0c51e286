"""The inner loops of embedding tables: the pooled look-up and its sparse gradient."""

import numpy as np

from evenkeel.jobs.kernels import AHEAD, kernel, prefetch_row
from evenkeel.monitor.common.arrays import Array

MEAN, SUM, NONE, WEIGHTED_MEAN, WEIGHTED_SUM = range(5)
POOLINGS = {"mean": MEAN, "sum": SUM, "none": NONE}
WEIGHTED_POOLINGS = {"mean": WEIGHTED_MEAN, "sum": WEIGHTED_SUM}
FREE = -1

_ONE = np.float32(1)


@kernel
def _pooling_factor(ids: Array, pooling: int) -> np.float32:
    present = 0
    for item in range(len(ids)):
        present += ids[item] != 0
    return _ONE / np.float32(present) if pooling == MEAN and present else _ONE


@kernel
def _weight(ids: Array, row: int, column: int) -> np.float64:
    """Return the weight whose bits are in this cell. In float64, no sum of weights overflows."""
    return np.float64(np.int32(ids[row, column]).view(np.float32))


@kernel
def _weight_divisor(ids: Array, row: int, first: int, width: int) -> np.float64:
    total = np.float64(0)
    for column in range(first, first + width):
        total += abs(_weight(ids, row, column))
    return total if total else np.float64(1)


@kernel
def look_up(table: Array, ids: Array, first: int, width: int, pooling: int, out: Array, column: int) -> None:
    """Add the embeddings of `ids[:, first : first + width]` into `out`, from `column` on. Id 0 is padding.

    A weighted pooling reads the next `width` columns as the bits of float32 weights.
    """
    dim, address = table.shape[1], np.intp(table.ctypes.data)
    for row in range(len(ids)):
        coming = min(row + 1 + AHEAD // width, len(ids) - 1)
        for item in range(width):
            prefetch_row(address, ids[coming, first + item], dim)
        own = ids[row, first : first + width]
        share = _pooling_factor(own, pooling)
        divisor = _weight_divisor(ids, row, first + width, width) if pooling == WEIGHTED_MEAN else 1.0
        for item in range(width):
            if own[item]:
                start = column + item * dim if pooling == NONE else column
                if pooling >= WEIGHTED_MEAN:
                    share = np.float32(_weight(ids, row, first + width + item) / divisor)
                source, target = table[own[item]], out[row, start : start + dim]
                for d in range(dim):
                    target[d] += share * source[d]


@kernel
def _find_slot(index: Array, rows: Array, key: int) -> int:
    """Return the slot of the hash table `index` that holds the position of `key` in `rows`, or else a free one."""
    mask = len(index) - 1
    slot = int(np.int64(key) * 0x9E3779B1 >> 15) & mask
    while index[slot] != FREE and rows[index[slot]] != key:
        slot = (slot + 1) & mask
    return slot


@kernel
def number_distinct(
    ids: Array, first: int, width: int, index: Array, rows: Array, count: int, numbered: Array
) -> int:
    """Append the new ids of `ids[:, first : first + width]` to the first `count` of `rows`. Returns the new count.

    The same cells of `numbered` get each id's position in `rows` plus one, and padding stays 0.
    """
    for row in range(len(ids)):
        for column in range(first, first + width):
            key = ids[row, column]
            if key:
                slot = _find_slot(index, rows, key)
                if index[slot] == FREE:
                    index[slot], rows[count] = count, key
                    count += 1
                numbered[row, column] = index[slot] + 1
    return count


@kernel
def accumulate(
    ids: Array,
    first: int,
    width: int,
    pooling: int,
    gradients: Array,
    column: int,
    index: Array,
    rows: Array,
    sums: Array,
    count: int,
) -> int:
    """The gradient of `look_up`, with duplicates merged into the first `count` of `rows` and `sums`.

    `index` is a hash table of positions in `rows`; its size is a power of two. Returns the new count.
    """
    dim = sums.shape[1]
    for row in range(len(ids)):
        own = ids[row, first : first + width]
        share = _pooling_factor(own, pooling)
        divisor = _weight_divisor(ids, row, first + width, width) if pooling == WEIGHTED_MEAN else 1.0
        for item in range(width):
            key = own[item]
            if not key:
                continue
            slot = _find_slot(index, rows, key)
            start = column + item * dim if pooling == NONE else column
            if pooling >= WEIGHTED_MEAN:
                share = np.float32(_weight(ids, row, first + width + item) / divisor)
            source = gradients[row, start : start + dim]
            if index[slot] == FREE:
                index[slot], rows[count] = count, key
                target = sums[count]
                count += 1
                for d in range(dim):
                    target[d] = share * source[d]
            else:
                target = sums[index[slot]]
                for d in range(dim):
                    target[d] += share * source[d]
    return count
