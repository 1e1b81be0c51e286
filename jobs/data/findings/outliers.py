"""Finds values that lie extremely far from all others, and normalisation that a few values have spoiled."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from evenkeel.jobs.data.features import Feature
from evenkeel.jobs.data.findings.reference import TableReference
from evenkeel.jobs.data.findings.table import ProfiledTable
from evenkeel.jobs.data.findings.wording import Found, format_number
from evenkeel.jobs.data.profiles.numbers import Numbers
from evenkeel.jobs.spec.features import FeatureSpec
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.formatting import counted

_MIN_QUANTILES = 30
_GAP, _MARGIN = 100, 10
# The 90th and 99th percentiles of a normal distribution, and a value that a billion rows hardly reach.
_Z_90, _Z_99, _Z_LAST = 1.28, 2.33, 6.0
# How many standard deviations of the ordinary values the divisor may be. A range is about ten times wider.
_MAX_DIVISOR = {"standard": 10, "minmax": 100}


@dataclass(frozen=True)
class Normalization:
    """How a column is normalised."""

    kind: str
    center: float
    scale: float


def normalizations(
    table: ProfiledTable, features: dict[str, Feature], specs: dict[str, FeatureSpec]
) -> dict[str, Normalization]:
    """Return the normalisation by column, for the columns that are divided by a fitted number, without a logarithm."""
    return {
        column: Normalization(specs[name].normalize, center, scale)
        for name, columns in table.features.items()
        if specs[name].normalize in _MAX_DIVISOR and len(columns) == len(features[name].scale)
        for column, center, scale in zip(columns, features[name].center, features[name].scale, strict=True)
    }


def find_outliers(
    table: ProfiledTable, reference: TableReference | None, fitted: dict[str, Normalization]
) -> Iterator[Found]:
    """`fitted` holds the normalisations that were fitted to this table."""
    for name, role in table.roles.items():
        numbers = table.total.columns[name].numbers
        if role not in ("feature", "other") or not numbers:
            continue
        usual = reference and name in reference.columns and reference.columns[name].profile.numbers
        shape = numbers if len(numbers.quantiles) >= _MIN_QUANTILES else usual
        if not shape or len(shape.quantiles) < _MIN_QUANTILES:
            continue
        center, ordinary = _ordinary_values(shape)
        reach = _reach(center, ordinary)
        if usual:
            reach = max(reach, _MARGIN * max(usual.high - center, center - usual.low))
        ranges = table.ranges[name]
        distances = np.abs(ranges - center)
        if 100 * numbers.zeros > numbers.count:
            distances[ranges == 0] = 0
        flattening = describe_flattening(fitted.get(name), _deviation(ordinary, shape.zeros / shape.count))
        if flattening:
            reach = min(reach, np.nanmax(distances) / _MARGIN)
        if (files := distances.max(axis=0) > reach).any():
            yield _describe(table, name, files, distances, ordinary, flattening)


def describe_flattening(normalization: Normalization | None, deviation: float) -> str:
    """Return a sentence if the divisor is far above the standard deviation of the ordinary values, or else none."""
    if (
        not normalization
        or not deviation
        or normalization.scale < _MAX_DIVISOR[normalization.kind] * deviation
    ):
        return ""
    return (
        f". So its normalisation divides by {format_number(normalization.scale)}, and flattens the other values, "
        f"whose standard deviation is {format_number(deviation)}"
    )


def find_unfit_normalization(table: ProfiledTable, inherited: dict[str, Normalization]) -> Iterator[Found]:
    """Compare with the normalisation of a parent that has no profile, which is all that it knows of its data."""
    for name, own in inherited.items():
        numbers = table.total.columns[name].numbers
        if numbers and abs((median := numbers.quantile(0.5)) - own.center) > _GAP / 2 * own.scale:
            text = (
                f"median {format_number(median)}, and the parent's normalisation subtracts "
                f"{format_number(own.center)} and divides by {format_number(own.scale)}"
            )
            yield Found("scale", name, table.rows > 0, text)


def _ordinary_values(numbers: Numbers) -> tuple[float, Array]:
    """Return the median of the values other than zero, and their quantiles without any that lie beyond a wide gap."""
    center = float(np.median(numbers.quantiles))
    distances = np.abs(numbers.quantiles - center)
    outer = np.sort(distances)[len(distances) // 2 :]
    gaps = np.flatnonzero((outer[1:] > _GAP * outer[:-1]) & (outer[:-1] > 0))
    return center, numbers.quantiles[distances <= outer[gaps[0]]] if len(gaps) else numbers.quantiles


def _reach(center: float, ordinary: Array) -> float:
    """Return how far from the center a value may lie. The tail is extended as a log-normal one, with a margin."""
    distances = np.abs(ordinary - center)
    distances = distances[distances > 0] if np.count_nonzero(distances) >= 5 else np.abs([center])
    near, far = np.quantile(distances, [0.9, 0.99])
    slope = max(math.log(far / near) / (_Z_99 - _Z_90), 0.5) if near else 0.5
    return float(_MARGIN * far * math.exp(slope * (_Z_LAST - _Z_99)))


def _deviation(nonzero: Array, zero_share: float) -> float:
    mean, square = (1 - zero_share) * nonzero.mean(), (1 - zero_share) * (nonzero**2).mean()
    return math.sqrt(max(square - mean**2, 0))


def _describe(
    table: ProfiledTable, name: str, files: Array, distances: Array, ordinary: Array, flattening: str
) -> Found:
    first = int(files.argmax())
    numbers = table.profile(first).columns[name].numbers
    assert numbers
    is_low = distances[0, first] > distances[1, first]
    value, line = (numbers.low, numbers.low_line) if is_low else (numbers.high, numbers.high_line)
    low, high = map(format_number, np.quantile(ordinary, [0.005, 0.995]))
    others = f", and such values in {counted(int(files.sum()) - 1, 'more file')}" if files.sum() > 1 else ""
    place = f"{table.short_names[first]}, line {line}"
    text = f"{format_number(value)} in {place}{others}; ordinary values lie from {low} to {high}{flattening}"
    return Found("outlier", name, files, text)
