"""The lowest, mean and highest value of a quantity over a range of steps, and how ranges are pooled."""

import base64
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

from evenkeel.monitor.journal.events import Record

Values = NDArray[np.float32]
Numbers = Sequence[float | None]

LOW, MEAN, HIGH, WEIGHT = range(4)
_LARGEST = float(np.finfo(np.float32).max)


def _decode_values(values: object) -> Values:
    if isinstance(values, np.ndarray):
        return values
    if not isinstance(values, str) or not values:
        raise ValueError("a bucket's values must be base64")
    return np.frombuffer(base64.b64decode(values), "<f4").reshape(4, -1)


def _encode_values(values: Values) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


class Bucket(Record):
    """`values` has the rows LOW, MEAN, HIGH and WEIGHT, and a column for each rank. NaN is "no value".

    A bucket is never changed, so a reader needs no copy of it.
    """

    first: int
    last: int
    values: Annotated[Values, PlainValidator(_decode_values), PlainSerializer(_encode_values)]

    @classmethod
    def create(cls, first: int, last: int, low: Numbers, mean: Numbers, high: Numbers, weight: float) -> Self:
        values = np.full((4, max(len(low), len(mean), len(high), 1)), np.nan)
        for row, numbers in ((LOW, low), (MEAN, mean), (HIGH, high)):
            values[row, : len(numbers)] = np.array(numbers, np.float64)
        values[WEIGHT] = np.where(np.isnan(values[MEAN]), np.nan, weight)
        return cls(first=first, last=last, values=values.clip(-_LARGEST, _LARGEST).astype(np.float32))

    def slice_steps(self, first: int, last: int) -> "Bucket":
        """Return a part of the range. It keeps the extremes, since their steps are no longer known."""
        values = self.values.copy()
        values[WEIGHT] *= (last - first + 1) / (self.last - self.first + 1)
        return Bucket(first=first, last=last, values=values)


def stack_buckets(buckets: Sequence[Bucket], columns: int = 1) -> Values:
    """Return an array of [bucket, row, column]. Columns are padded, since the rank count may change."""
    columns = max([columns, *(bucket.values.shape[1] for bucket in buckets)])
    stack = np.full((len(buckets), 4, columns), np.nan, np.float32)
    for layer, bucket in zip(stack, buckets, strict=True):
        layer[:, : bucket.values.shape[1]] = bucket.values
    return stack


def pool_buckets(buckets: Sequence[Bucket]) -> Bucket:
    if len(buckets) == 1:
        return buckets[0]
    stack = stack_buckets(buckets).astype(np.float64)
    weight = np.nansum(stack[:, WEIGHT], axis=0)
    weight[weight == 0] = np.nan
    mean = np.nansum(stack[:, MEAN] * stack[:, WEIGHT], axis=0) / weight
    low, high = np.fmin.reduce(stack[:, LOW]), np.fmax.reduce(stack[:, HIGH])
    values = np.array([low, mean, high, weight], np.float32)
    return Bucket(first=buckets[0].first, last=max(bucket.last for bucket in buckets), values=values)


def downsample(buckets: Sequence[Bucket], min_steps: int) -> list[Bucket]:
    """Pool on a grid. Its width is a power of two, so that each later grid only joins whole cells."""
    shift = max(min_steps - 1, 0).bit_length()
    return [pool_buckets(list(cell)) for _, cell in groupby(buckets, lambda bucket: bucket.first >> shift)]
