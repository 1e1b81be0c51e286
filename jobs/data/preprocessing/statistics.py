"""Fits normalisation statistics and buckets, from the training rows alone."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from evenkeel.jobs.data.arrow import to_mask
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.parts import Part
from evenkeel.jobs.data.features import FIRST_ID_ROW, Feature, signed_log
from evenkeel.jobs.data.preprocessing.quantiles import quantile_boundaries
from evenkeel.jobs.spec.features import FeatureSpec
from evenkeel.monitor.common.arrays import Array

# Yields each part of a table with a count for each row: 1 or 0, or for a side table how many training rows join it.
RowCounts = Callable[[], Iterator[tuple[Part, Array]]]


def longest_list(column: Column, row_counts: RowCounts) -> int:
    return max(
        int(np.diff(part.offsets(column)).max(where=counts > 0, initial=1)) for part, counts in row_counts()
    )


def count_missing_cells(column: Column, width: int, row_counts: RowCounts) -> tuple[int, str]:
    """Return how many cells of the training rows are missing, and the file and line of the first."""
    total, first = 0, ""
    for part, counts in row_counts():
        if column.kind == "id":
            if not part.dictionary(column).null_count:
                continue
            missing = to_mask(part.dictionary(column).is_null())[part.values(column)]
        elif column.kind == "ids":
            missing = np.diff(part.offsets(column)) == 0
        else:
            missing = np.isnan(read_numbers(part, column, width, slice(None))).sum(axis=1)
        rows = np.flatnonzero(missing)
        rows = rows[counts[rows] > 0]
        total += int((missing[rows] * counts[rows].astype(np.int64)).sum())
        if len(rows) and not first:
            first = part.place(int(rows[0]))
    return total, first


def fit_buckets(name: str, spec: FeatureSpec, column: Column, row_counts: RowCounts) -> Feature:
    if isinstance(spec.buckets, int):
        boundaries = quantile_boundaries(partial(counted_values, column, row_counts), spec.buckets)
    else:
        boundaries = list(spec.buckets or ())
    size = FIRST_ID_ROW + len(boundaries) + 1
    return Feature(
        name=name, kind="id", table=name, vocabulary_size=size, boundaries=boundaries, dim=spec.dim
    )


def counted_values(column: Column, row_counts: RowCounts) -> Iterator[tuple[Array, Array]]:
    return ((part.values(column), counts) for part, counts in row_counts())


class _Moments:
    def __init__(self, width: int) -> None:
        self.count, self.mean, self.squares = np.zeros((3, width))
        self.low, self.high = np.full(width, np.inf), np.full(width, -np.inf)

    def add(self, values: Array, counts: Array) -> None:
        weights = np.where(np.isnan(values), 0.0, counts[:, None])
        values = np.where(weights > 0, values, 0.0)
        count = weights.sum(axis=0)
        mean = (values * weights).sum(axis=0) / np.maximum(count, 1)
        total = np.maximum(self.count + count, 1)
        between = (mean - self.mean) ** 2 * self.count * count / total
        self.squares += (weights * (values - mean) ** 2).sum(axis=0) + between
        self.mean += (mean - self.mean) * count / total
        self.count += count
        self.low = np.minimum(self.low, values.min(axis=0, where=weights > 0, initial=np.inf))
        self.high = np.maximum(self.high, values.max(axis=0, where=weights > 0, initial=-np.inf))


def _measure_moments(spec: FeatureSpec, column: Column, width: int, row_counts: RowCounts) -> _Moments:
    moments = _Moments(width)
    for part, counts in row_counts():
        raw = read_numbers(part, column, width, slice(None))
        moments.add(signed_log(raw) if spec.normalize == "log" else raw.astype(np.float64), counts)
    return moments


def fit_numbers(name: str, spec: FeatureSpec, column: Column, width: int, row_counts: RowCounts) -> Feature:
    moments = _measure_moments(spec, column, width, row_counts)
    varies = moments.high > moments.low
    center, scale = np.zeros(width), np.ones(width)
    if spec.normalize == "minmax":
        center = np.where(moments.count > 0, moments.low, 0)
        scale = np.where(varies, moments.high - moments.low, 1)
    elif spec.normalize != "none":
        center = moments.mean
        scale = np.where(varies, np.sqrt(moments.squares / np.maximum(moments.count, 1)), 1)
    return Feature(
        name=name,
        kind=spec.kind,
        width=width,
        signed_log=spec.normalize == "log",
        mean=round_statistics(moments.mean),
        center=round_statistics(center),
        scale=round_statistics(scale),
        constants=_list_constants(np.where(moments.count > 0, moments.low, 0), ~varies),
    )


def refit_constants(inherited: Feature, spec: FeatureSpec, column: Column, row_counts: RowCounts) -> Feature:
    """Fit a scale for each number that was constant in the parent and has other values now.

    The old value still reads as it did, and the new ones lie at a distance of about 1 from it.
    """
    if not inherited.constants:
        return inherited
    moments = _measure_moments(spec, column, inherited.width, row_counts)
    constants = np.array(inherited.constants, float)
    has_changed = (moments.low < constants) | (moments.high > constants)
    distance = np.sqrt(moments.squares / np.maximum(moments.count, 1) + (moments.mean - constants) ** 2)
    scale = np.where(has_changed & (spec.normalize != "none"), distance, inherited.scale)
    still_constant = _list_constants(constants, ~np.isnan(constants) & ~has_changed)
    return replace(inherited, scale=round_statistics(scale), constants=still_constant)


def _list_constants(values: Array, is_constant: Array) -> list[float | None]:
    if not is_constant.any():
        return []
    return [value if own else None for value, own in zip(values.tolist(), is_constant, strict=True)]


def read_numbers(part: Part, column: Column, width: int, rows: Array | slice) -> Array:
    """Return the numbers in the shape [rows, width]. A list of any other length reads as missing."""
    values = part.values(column)
    if column.kind == "number":
        return np.asarray(values[rows, None])
    offsets = part.offsets(column)
    starts = offsets[:-1][rows]
    is_whole = offsets[1:][rows] - starts == width
    if len(values) == part.rows * width and is_whole.all() and isinstance(rows, slice):
        return np.asarray(values.reshape(-1, width)[rows])
    numbers = take_windows(values, starts, width)
    numbers[~is_whole] = np.nan
    return numbers


def take_windows(values: Array, starts: Array, width: int) -> Array:
    """Return `width` values from each start on, each window in one copy. Values past the end are arbitrary."""
    last = len(values) - width
    if last < 0:
        return take_windows(np.concatenate([values, np.zeros(width, values.dtype)]), starts, width)
    windows = np.ndarray(last + 1, f"V{width * values.itemsize}", values, strides=values.strides)
    found: Array = windows[np.minimum(starts, last)].view(values.dtype).reshape(-1, width)
    if len(late := np.flatnonzero(starts > last)):
        found[late] = values.take(starts[late, None] + np.arange(width), mode="clip")
    return found


def round_statistics(values: Array) -> list[float]:
    """Round to nine digits, because the last digits of a sum depend on how the files are sharded."""
    return [float(f"{value:.9g}") for value in values.tolist()]
