"""The distribution of a column of numbers."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from evenkeel.jobs.data.profiles.record import Floats, Record
from evenkeel.monitor.common.arrays import Array

_QUANTILES, _SAMPLED_VALUES = 256, 4096
_SHARES = (np.arange(_QUANTILES) + 0.5) / _QUANTILES


class Numbers(Record):
    """The values that are present. The quantiles and the choice of the mode come from a sample; the rest is exact."""

    count: int
    zeros: int
    quantiles: Floats
    """Evenly spaced quantiles of the values that are not zero, so that a sparse column shows its scale too."""
    mean: float
    variance: float
    low: float
    low_line: int
    high: float
    high_line: int
    mode: float
    mode_count: int
    rises: int
    """How many values are above the one before them. In a time or a counter, every change is a rise."""

    @classmethod
    def of(cls, values: Array, lines: Array) -> "Numbers | None":
        """Profile values that are all finite, each with its line. Return None if there are none."""
        count = len(values)
        if not count:
            return None
        is_nonzero = values != 0
        zeros = count - int(np.count_nonzero(is_nonzero))
        nonzero = values[is_nonzero] if 2 * zeros > count else values
        sample = np.sort(nonzero[sample_positions(len(nonzero), _SAMPLED_VALUES)])
        sample = sample[sample != 0]
        quantiles = sample[(_SHARES * len(sample)).astype(int)] if len(sample) > _QUANTILES else sample
        mode, mode_count = values.dtype.type(0), zeros
        if len(quantiles) and 2 * zeros <= count:
            candidate = _most_common(quantiles)
            if (candidate_count := int(np.count_nonzero(values == candidate))) > zeros:
                mode, mode_count = candidate, candidate_count
        low, high = int(values.argmin()), int(values.argmax())
        # Measuring from the mode keeps the digits of values that are large and close together.
        centered = np.subtract(values, mode, dtype=np.float64)
        offset = float(centered.sum()) / count
        return cls(
            count=count,
            zeros=zeros,
            quantiles=quantiles,
            mean=float(mode) + offset,
            variance=max(float(np.einsum("i,i", centered, centered)) / count - offset * offset, 0),
            low=float(values[low]),
            low_line=int(lines[low]),
            high=float(values[high]),
            high_line=int(lines[high]),
            mode=float(mode),
            mode_count=mode_count,
            rises=int(np.count_nonzero(values[1:] > values[:-1])),
        )

    @classmethod
    def merged(cls, parts: Sequence["Numbers"]) -> "Numbers":
        count = sum(part.count for part in parts)
        mean = sum(part.mean * part.count for part in parts) / count
        squares = sum((part.variance + (part.mean - mean) ** 2) * part.count for part in parts)
        lowest, highest = min(parts, key=lambda part: part.low), max(parts, key=lambda part: part.high)
        modes: Counter[float] = Counter()
        for part in parts:
            modes[part.mode] += part.mode_count
        modes[0.0] = zeros = sum(part.zeros for part in parts)
        mode, mode_count = modes.most_common(1)[0]
        return cls(
            count=count,
            zeros=zeros,
            quantiles=_merge_quantiles([part for part in parts if len(part.quantiles)]),
            mean=mean,
            variance=squares / count,
            low=lowest.low,
            low_line=lowest.low_line,
            high=highest.high,
            high_line=highest.high_line,
            mode=mode,
            mode_count=mode_count,
            rises=sum(part.rises for part in parts),
        )

    def cdf(self, points: Array) -> Array:
        """Return the share of the values that are not above each point."""
        zero_share = self.zeros / self.count
        nonzero = np.searchsorted(self.quantiles, points, "right") / max(len(self.quantiles), 1)
        return np.asarray((1 - zero_share) * nonzero + zero_share * (points >= 0))

    def quantile(self, share: float) -> float:
        points = np.sort(np.append(self.quantiles, 0))
        return float(points.take(np.searchsorted(self.cdf(points), share - 1e-9), mode="clip"))

    def distance(self, other: "Numbers") -> float:
        """Return the Kolmogorov-Smirnov distance, which lies between 0 and 1."""
        points = np.concatenate([self.quantiles, other.quantiles, [0]])
        return float(np.abs(self.cdf(points) - other.cdf(points)).max())

    @cached_property
    def log_spread(self) -> float:
        """The standard deviation of the logarithms of the absolute values that are not zero."""
        return float(np.log(np.abs(self.quantiles)).std()) if len(self.quantiles) else 0.0

    @cached_property
    def magnitude(self) -> float:
        """The geometric mean of the absolute values that are not zero, or 0 if there are none."""
        return math.exp(np.log(np.abs(self.quantiles)).mean()) if len(self.quantiles) else 0.0


def sample_positions(size: int, most: int) -> Array | slice:
    """Choose up to `most` positions, spread evenly. They follow no period, so they match none in the data."""
    if size <= most:
        return slice(None)
    steps = np.arange(most)
    return np.asarray((steps + steps * math.e % 1) * (size / most), np.int64)


def _most_common(rising: Array) -> np.generic:
    repeats = np.searchsorted(rising, rising, "right") - np.arange(len(rising))
    found: np.generic = rising[repeats.argmax()]
    return found


def _merge_quantiles(parts: Sequence[Numbers]) -> Array:
    if len(parts) < 2:
        return parts[0].quantiles if parts else np.empty(0)
    values = np.concatenate([part.quantiles for part in parts])
    sizes = [len(part.quantiles) for part in parts]
    weights = np.repeat([part.count - part.zeros for part in parts], sizes) / np.repeat(sizes, sizes)
    order = np.argsort(values)
    if len(values) <= _QUANTILES and (weights == 1).all():
        return values[order]
    reached = np.cumsum(weights[order])
    return np.asarray(values[order][np.searchsorted(reached, _SHARES * reached[-1])])
