"""The statistical tests that diagnosis applies to its experiments. They assume no scale of the loss or the inputs."""

import math

import numpy as np

from evenkeel.monitor.common.arrays import Array

_STANDARD_ERRORS = 3.5
# More than for a paired test, because the position is chosen to make the gap as large as it can be.
_LEVEL_ERRORS = 6.0
_MIN_SERIES = 16
_BLOCKS = 8
_ROWS_OF_A_RANGE = 1 << 17


def mean_loss(losses: Array) -> float:
    """Return the mean of the steps' losses. A few that are not finite are ignored, since bad rows explain them."""
    losses = losses[~np.isnan(losses)]
    is_finite = np.isfinite(losses)
    return float(losses[is_finite].mean()) if len(losses) and is_finite.mean() >= 0.75 else math.inf


def is_worse(losses: Array, baseline: Array, margin: float) -> bool:
    """Return whether the losses of some steps are above those of the same steps on other weights.

    They must be so by `margin` of the baseline, and beyond what the differences between steps explain. NaN stands
    for a step without rows.
    """
    if math.isinf(mean_loss(losses)) or math.isinf(mean_loss(baseline)):
        return mean_loss(losses) > mean_loss(baseline)
    is_known = np.isfinite(losses) & np.isfinite(baseline)
    gaps, scale = losses[is_known] - baseline[is_known], float(np.abs(baseline[is_known]).mean())
    if gaps.mean() <= margin * scale:
        return False
    if len(gaps) >= 4 and gaps.mean() > _STANDARD_ERRORS * gaps.std(ddof=1) / math.sqrt(len(gaps)):
        return True
    # After a blow-up one step's loss dwarfs the others', which hides even a vast gap from the test above.
    return bool((gaps > 0).mean() >= 0.9 and np.median(gaps) > (margin if len(gaps) >= 8 else 1) * scale)


def range_excess(values: Array, sample: Array) -> Array:
    """Return for each row how many times its most extreme value lies beyond the range of its column.

    The range is the largest distance from the median to expect among 130,000 rows. It is extrapolated from how the
    largest distance in a block of the sample grows with the block, so a heavy tail widens it. Medians over blocks
    keep a few bad files from doing so. A column that is nearly constant has no known range.
    """
    if not values.size or not len(sample) or sample.shape[1] != values.shape[1]:
        return np.zeros(len(values))
    rows = max(1, len(sample) // _BLOCKS**2) * _BLOCKS**2
    sample = _mix_sorted_columns(sample)[np.arange(rows) % len(sample)]
    with np.errstate(all="ignore"):
        center = np.median(np.nan_to_num(sample), axis=0).astype(np.float64)
        distances = np.nan_to_num(np.abs(sample - center))
        large, small = (
            np.median(distances.reshape(blocks, -1, len(center)).max(axis=1), axis=0)
            for blocks in (_BLOCKS, _BLOCKS**2)
        )
        levels = math.log(_ROWS_OF_A_RANGE * _BLOCKS / rows, _BLOCKS)
        ranges = np.where(small > 0, large * (large / small) ** levels, np.inf)
        return np.asarray(np.nan_to_num(np.abs(values - center) / ranges).max(axis=1))


def _mix_sorted_columns(sample: Array) -> Array:
    """Shuffle each column that the rows are sorted by. Its whole tail lies in one block, and is no bad file."""
    with np.errstate(all="ignore"):
        rises, falls = ((sample[1:] > sample[:-1]).any(axis=0), (sample[1:] < sample[:-1]).any(axis=0))
    return np.where(rises != falls, np.random.default_rng(0).permutation(sample), sample)


def find_level_change(values: Array) -> int | None:
    """Return the position at which a series steps to another level, if it does so by a tenth and beyond its noise."""
    if np.isfinite(values).sum() < _MIN_SERIES:
        return None
    values = np.where(np.isfinite(values), values, np.median(values[np.isfinite(values)]))
    position = change_point(values)
    before, after = values[:position], values[position:]
    if min(len(before), len(after)) < 4:
        return None
    gap = abs(after.mean() - before.mean())
    error = math.sqrt(before.var(ddof=1) / len(before) + after.var(ddof=1) / len(after))
    return (
        position
        if gap > max(_LEVEL_ERRORS * error, 0.1 * min(abs(before.mean()), abs(after.mean())))
        else None
    )


def change_point(values: Array) -> int:
    """Return the position from which the values' mean differs most from that of the values before it."""
    return 1 + int(np.argmax(change_strengths(values)))


def change_strengths(values: Array) -> Array:
    """Return, for each position from 1 on, the standardised gap between the means before it and from it on."""
    counts = np.arange(1.0, len(values))
    sums = np.cumsum(values - values.mean())[:-1]
    return np.asarray(np.abs(sums) / np.sqrt(counts * (1 - counts / len(values))) / (values.std() or 1.0))
