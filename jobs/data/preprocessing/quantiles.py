"""Exact quantiles in constant memory, by radix selection: each pass fixes the next bits of every answer."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from evenkeel.monitor.common.arrays import Array

_BITS_PER_PASS = 11


def quantiles(
    passes: Callable[[], Iterator[tuple[Array, Array]]], shares: Sequence[float], dtype: type
) -> Array:
    """Return the quantile for each share, or an empty array if there are no values.

    Each call of `passes` yields the same values, and how many rows hold each. NaN is ignored.
    """
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
    sign = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    prefixes, ranks = np.zeros(len(shares), unsigned), None
    for bits_left in range(8 * unsigned.itemsize, 0, -_BITS_PER_PASS):
        bits = min(_BITS_PER_PASS, bits_left)
        distinct_prefixes = np.unique(prefixes)
        histogram = np.zeros(len(distinct_prefixes) << bits)
        for values, counts in passes():
            is_counted = (counts > 0) & ~np.isnan(values)
            raw = (values[is_counted].astype(dtype) + 0).view(unsigned)
            # These integers sort as the floats do.
            heads = np.where(raw & sign, ~raw, raw | sign) >> (bits_left - bits)
            slots = np.minimum(np.searchsorted(distinct_prefixes, heads >> bits), len(distinct_prefixes) - 1)
            cells = (slots << bits) + (heads & ((1 << bits) - 1)).astype(np.int64)
            weights = counts[is_counted] * (distinct_prefixes[slots] == heads >> bits)
            histogram += np.bincount(cells, weights, len(histogram))
        if ranks is None:
            if not (total := histogram.sum()):
                return np.empty(0, dtype)
            ranks = np.minimum(np.floor(np.asarray(shares) * total + 1e-6), total - 1)
        by_prefix = histogram.reshape(len(distinct_prefixes), -1)
        own_histograms = by_prefix[np.searchsorted(distinct_prefixes, prefixes)]
        is_below = own_histograms.cumsum(axis=1) <= ranks[:, None]
        ranks = ranks - (own_histograms * is_below).sum(axis=1)
        prefixes = (prefixes << bits) | is_below.sum(axis=1).astype(unsigned)
    return np.asarray(np.where(prefixes & sign, prefixes ^ sign, ~prefixes).view(dtype))


def quantile_boundaries(passes: Callable[[], Iterator[tuple[Array, Array]]], buckets: int) -> list[float]:
    """Return the boundaries between buckets of equally many rows. Ties give fewer buckets."""
    found = quantiles(passes, np.arange(1, buckets) / buckets, np.float32)  # type: ignore[arg-type]
    return [float(boundary) for boundary in np.unique(found)]
