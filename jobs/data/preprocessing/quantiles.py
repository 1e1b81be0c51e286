"""Exact quantiles in constant memory: each pass over the values settles the next bits of every answer."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from evenkeel.monitor.common.arrays import Array

_BITS_A_PASS = 11


def quantiles(
    passes: Callable[[], Iterator[tuple[Array, Array]]], shares: Sequence[float], dtype: type
) -> Array:
    """For each share, the value at that place in the sorted rows. Empty if there are no values.

    Each call of `passes` yields the same values, and how many rows hold each. NaN is passed over.
    """
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
    sign = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    prefixes, places = np.zeros(len(shares), unsigned), None
    for unsettled in range(8 * unsigned.itemsize, 0, -_BITS_A_PASS):
        bits = min(_BITS_A_PASS, unsettled)
        sought = np.unique(prefixes)
        histogram = np.zeros(len(sought) << bits)
        for values, counts in passes():
            is_counted = (counts > 0) & ~np.isnan(values)
            raw = (values[is_counted].astype(dtype) + 0).view(unsigned)
            # These integers sort as the floats do.
            heads = np.where(raw & sign, ~raw, raw | sign) >> (unsettled - bits)
            slots = np.minimum(np.searchsorted(sought, heads >> bits), len(sought) - 1)
            cells = (slots << bits) + (heads & ((1 << bits) - 1)).astype(np.int64)
            weights = counts[is_counted] * (sought[slots] == heads >> bits)
            histogram += np.bincount(cells, weights, len(histogram))
        if places is None:
            if not (total := histogram.sum()):
                return np.empty(0, dtype)
            places = np.minimum(np.floor(np.asarray(shares) * total + 1e-6), total - 1)
        own = histogram.reshape(len(sought), -1)[np.searchsorted(sought, prefixes)]
        is_below = own.cumsum(axis=1) <= places[:, None]
        places = places - (own * is_below).sum(axis=1)
        prefixes = (prefixes << bits) | is_below.sum(axis=1).astype(unsigned)
    return np.asarray(np.where(prefixes & sign, prefixes ^ sign, ~prefixes).view(dtype))


def quantile_boundaries(passes: Callable[[], Iterator[tuple[Array, Array]]], buckets: int) -> list[float]:
    """Between buckets of equally many rows. Ties leave fewer."""
    found = quantiles(passes, np.arange(1, buckets) / buckets, np.float32)  # type: ignore[arg-type]
    return [float(boundary) for boundary in np.unique(found)]
