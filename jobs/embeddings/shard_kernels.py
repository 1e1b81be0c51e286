"""The inner loops of sharded tables.

A message is a vector of 32-bit words, which the kernels get as `words` (int32) and as `values` (float32). It holds
records: a row's place in its owner's shard, and then its values, if any. The place is counted from 1, since
`accumulate` takes 0 for padding. `starts` and `counts` locate the records. They have a column for each rank, and a
row for each table, unless a kernel gets those of one table.
"""

import numpy as np

from evenkeel.jobs.embeddings.kernels import SUM, accumulate
from evenkeel.jobs.kernels import AHEAD, kernel, prefetch_row
from evenkeel.monitor.common.arrays import Array


@kernel
def locate(rows: Array, shards: int, counts: Array) -> tuple[Array, Array]:
    """Return `Placement.owner` and `Placement.to_local` of the rows, and count each owner's in `counts`."""
    owners, local_rows = np.empty(len(rows), np.int32), np.empty(len(rows), np.int32)
    ranks, modulus = np.uint32(len(counts)), np.uint32(shards)
    fewest, with_more = modulus // ranks, modulus % ranks
    for at in range(len(rows)):
        depth, shard = np.uint32(rows[at]) // modulus, np.uint32(rows[at]) % modulus
        turn, owner = np.uint32(shard) // ranks, np.uint32(shard) % ranks
        owners[at], local_rows[at] = owner, depth * (fewest + np.uint32(owner < with_more)) + turn
        counts[owner] += 1
    return owners, local_rows


@kernel
def lay_out(counts: Array, widths: Array, header: int) -> tuple[Array, Array]:
    """Return the starts and each part's length: `header` words, and then the records of one table after another."""
    starts, lengths, end = np.empty_like(counts), np.empty(counts.shape[1], np.int64), 0
    for rank in range(len(lengths)):
        first, end = end, end + header
        for table in range(len(counts)):
            starts[table, rank] = end
            end += counts[table, rank] * widths[table]
        lengths[rank] = end - first
    return starts, lengths


@kernel
def write_counts(counts: Array, starts: Array, words: Array) -> None:
    """Write the header of each part, which is the number of its records for each table."""
    for rank in range(counts.shape[1]):
        for table in range(len(counts)):
            words[starts[0, rank] - len(counts) + table] = counts[table, rank]


@kernel
def read_counts(words: Array, lengths: Array, widths: Array) -> tuple[Array, Array]:
    """Return the counts and starts of a message that has arrived. A rank that only serves has sent no part at all."""
    counts, first = np.zeros((len(widths), len(lengths)), np.int64), 0
    starts = np.zeros_like(counts)
    for rank in range(len(lengths)):
        end = first + len(widths)
        for table in range(len(widths) if lengths[rank] else 0):
            counts[table, rank], starts[table, rank] = words[first + table], end
            end += counts[table, rank] * widths[table]
        first += lengths[rank]
    return counts, starts


@kernel
def pack(
    owners: Array, local_rows: Array, contents: Array, starts: Array, words: Array, values: Array
) -> None:
    """Write a record for each row into its owner's part, in the order of the rows."""
    cursors, dim = starts.copy(), contents.shape[1]
    for at in range(len(owners)):
        start = cursors[owners[at]]
        words[start] = local_rows[at] + 1
        source, target = contents[at], values[start + 1 : start + 1 + dim]
        for d in range(dim):
            target[d] = source[d]
        cursors[owners[at]] += 1 + dim


@kernel
def answer(shard: Array, words: Array, starts: Array, counts: Array, targets: Array, out: Array) -> None:
    """Copy the rows that each rank has asked for into `out`, from its entry of `targets` on."""
    dim, address = shard.shape[1], np.intp(shard.ctypes.data)
    for rank in range(len(starts)):
        places = words[starts[rank] : starts[rank] + counts[rank]]
        for at in range(len(places)):
            prefetch_row(address, places[min(at + 2 * AHEAD, len(places) - 1)] - 1, dim)
            start = targets[rank] + at * dim
            source, target = shard[places[at] - 1], out[start : start + dim]
            for d in range(dim):
                target[d] = source[d]


@kernel
def unpack(owners: Array, starts: Array, values: Array, out: Array) -> None:
    """Copy the owners' answers into `out`, in the order in which the rows were packed."""
    cursors, dim = starts.copy(), out.shape[1]
    for at in range(len(owners)):
        start = cursors[owners[at]]
        source, target = values[start : start + dim], out[at]
        for d in range(dim):
            target[d] = source[d]
        cursors[owners[at]] += dim


@kernel
def merge(
    words: Array, values: Array, starts: Array, counts: Array, index: Array, rows: Array, sums: Array
) -> int:
    """Sum the records by local row, in rank order, as `accumulate` does. Returns the number of distinct rows."""
    count, width = 0, 1 + sums.shape[1]
    for rank in range(len(starts)):
        start, stop, shape = starts[rank], starts[rank] + counts[rank] * width, (counts[rank], width)
        places, gradients = words[start:stop].reshape(shape), values[start:stop].reshape(shape)
        count = accumulate(places, 0, 1, SUM, gradients, 1, index, rows, sums, count)
    rows[:count] -= 1
    return count


@kernel
def row_checksums(weights: Array, slots: Array, rows: Array, factors: Array) -> Array:
    """Return the `row_checksums` of `monitor/distributed/table.py`, without copying the rows. Arrays are uint32."""
    found, dim, width = np.empty(len(rows), np.uint32), weights.shape[1], slots.shape[2]
    for at in range(len(rows)):
        coming = rows[min(at + AHEAD, len(rows) - 1)]
        prefetch_row(np.intp(weights.ctypes.data), coming, dim)
        total, own = np.uint64(0), weights[rows[at]]
        for d in range(dim):
            total += np.uint64(own[d]) * factors[d]
        for slot in range(len(slots)):
            prefetch_row(np.intp(slots.ctypes.data), slot * len(weights) + coming, width)
            own, own_factors = slots[slot, rows[at]], factors[dim + slot * width :]
            for d in range(width):
                total += np.uint64(own[d]) * own_factors[d]
        found[at] = total >> np.uint64(32)
    return found
