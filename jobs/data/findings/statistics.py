"""The statistics that are compared between files, and how far each may move before that is a finding.

A share is measured as the arcsine of its root, whose standard error does not depend on the share.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from evenkeel.jobs.data.findings.placeholders import find_placeholder
from evenkeel.jobs.data.findings.series import Limit
from evenkeel.jobs.data.profiles.ids import MAX_CATEGORIES
from evenkeel.jobs.data.profiles.numbers import Numbers
from evenkeel.jobs.data.profiles.profile import ColumnProfile
from evenkeel.monitor.common.arrays import Array

Role = Literal["feature", "label", "rows", "time", "other"]
Estimate = tuple[float, float]

UP, DOWN = 1, -1
UNDEFINED: Estimate = math.nan, math.nan
_MIN_VALUES = 10


@dataclass(frozen=True)
class Baseline:
    """What a column is compared with."""

    profile: ColumnProfile
    design_effect: float
    """How many rows count as one independent observation."""

    def observations(self, values: float) -> float:
        return max(values / self.design_effect, 1)


@dataclass(frozen=True, eq=False)
class Statistic:
    name: str
    """Its key in stored profiles."""
    roles: tuple[Role, ...]
    measure: Callable[[ColumnProfile, Baseline], Estimate]
    limits: dict[int, Limit]
    grows_with_rows: bool = False
    """If so, it is compared only between files of a similar size."""


def estimate_share(share: float, observations: float) -> Estimate:
    return math.asin(math.sqrt(min(max(share, 0), 1))), 0.5 / math.sqrt(observations)


def share_limit(limit: Limit) -> Limit:
    """Turn a limit on shares into one on their transformed values."""
    return lambda edges: np.arcsin(np.sqrt(limit(np.sin(edges.clip(0, np.pi / 2)) ** 2)))


def _larger_share(shares: Array) -> Array:
    limits = np.minimum(shares + 0.1 + np.minimum(shares, 1 - shares) / 2, 1 - (1 - shares) / 10)
    return np.asarray(limits)


def _times_the_odds(factor: float) -> Limit:
    def limit(rates: Array) -> Array:
        # A class that the reference lacks must reach a thousandth of the rows.
        rates = np.maximum(rates, 5e-4) if factor > 1 else np.minimum(rates, 1 - 5e-4)
        return np.asarray(factor * rates / (1 - rates + factor * rates))

    return share_limit(limit)


def _missing(column: ColumnProfile, baseline: Baseline) -> Estimate:
    observations = baseline.observations(column.rows) if baseline.profile.missing else column.rows
    return estimate_share(column.missing / column.rows, observations)


def _variety(column: ColumnProfile, baseline: Baseline) -> Estimate:
    if not column.values or column.values.count < _MIN_VALUES:
        return UNDEFINED
    return estimate_share(column.variety, baseline.observations(min(column.values.count, column.rows)))


def measure_label_auc(column: ColumnProfile, baseline: Baseline) -> Estimate:
    if column.label_auc is None or column.label_auc_rows < _MIN_VALUES:
        return UNDEFINED
    return column.label_auc, 0.4 / math.sqrt(baseline.observations(column.label_auc_rows))


def _label_auc_of_numbers(column: ColumnProfile, baseline: Baseline) -> Estimate:
    return UNDEFINED if column.ids else measure_label_auc(column, baseline)


def _label_auc_of_ids(column: ColumnProfile, baseline: Baseline) -> Estimate:
    return measure_label_auc(column, baseline) if column.ids else UNDEFINED


def _log_magnitude(numbers: Numbers | None, rows: int, baseline: Baseline) -> Estimate:
    if not numbers or len(numbers.quantiles) < _MIN_VALUES:
        return UNDEFINED
    observations = baseline.observations(min(numbers.count - numbers.zeros, rows, 4096))
    usual = baseline.profile.numbers or baseline.profile.lengths
    spread = max(own.log_spread for own in (numbers, usual) if own)
    return math.log(numbers.magnitude), max(spread, 0.01) / math.sqrt(observations)


def _drift(column: ColumnProfile, baseline: Baseline) -> Estimate:
    """Which ids are popular changes from day to day, so ids are compared only if they are a few categories."""
    usual, distance = baseline.profile, column.distance(baseline.profile)
    if distance is None or (usual.ids and not usual.ids.are_categories):
        return UNDEFINED
    assert column.values and usual.values
    counts = [baseline.observations(min(own.values.count, own.rows)) for own in (column, usual) if own.values]
    noise = math.sqrt(1 / counts[0] + 1 / counts[1])
    # Two samples of one distribution are this many times the noise apart.
    expected = 0.4 * math.sqrt(usual.ids.sample.distinct) if usual.ids else 0.87
    return max(distance - expected * noise / 2, 0), noise * max(expected / 2, 0.4)


def _placeholder_share(column: ColumnProfile, baseline: Baseline) -> Estimate:
    numbers, usual = column.numbers, baseline.profile.numbers
    if not numbers or not usual:
        return UNDEFINED
    found = find_placeholder(numbers, usual)
    # A small baseline may lack a value by chance.
    observations = baseline.observations(min(numbers.count, column.rows, usual.count))
    return estimate_share(found[1] if found else 0, observations)


def _log_distinct(column: ColumnProfile, baseline: Baseline) -> Estimate:
    """Return the distinct ids, as a share of those that the rows could have."""
    usual = baseline.profile.ids
    if not column.ids or not usual or usual.sample.distinct <= MAX_CATEGORIES:
        return UNDEFINED
    possible = min(baseline.observations(column.ids.count), usual.sample.distinct)
    return math.log(column.ids.sample.distinct / possible), 1 / math.sqrt(possible)


def _label_rate(column: ColumnProfile, baseline: Baseline) -> Estimate:
    if not column.ids or not column.ids.frequent.keys() <= {"0", "1"}:
        return UNDEFINED
    return estimate_share(column.ids.share("1"), baseline.observations(column.ids.count))


def _repeats(column: ColumnProfile, baseline: Baseline) -> Estimate:
    """Return the share of the distinct rows that occur more than once. By chance, more rows have more repeats."""
    rows, usual = column.hashes, baseline.profile.hashes
    if not rows or not usual or len(rows.counts) < _MIN_VALUES:
        return UNDEFINED
    share = np.count_nonzero(rows.counts > 1) / len(rows.counts)
    chance = np.count_nonzero(usual.counts > 1) / len(usual.counts)
    growth = max(rows.distinct / usual.distinct, 1)
    return estimate_share(share - (1 - (1 - chance) ** growth - chance), len(rows.counts))


def _by_factor(factor: float) -> dict[int, Limit]:
    return {UP: lambda edges: edges + math.log(factor), DOWN: lambda edges: edges - math.log(factor)}


_VALUES: tuple[Role, ...] = ("feature", "other")

MISSING = Statistic(
    "missing",
    ("feature", "other", "time", "label"),
    _missing,
    {
        UP: share_limit(_larger_share),
        DOWN: share_limit(lambda shares: np.where(shares > 0.15, shares / 10, np.nan)),
    },
)
VARIETY = Statistic(
    "variety", _VALUES, _variety, {DOWN: share_limit(lambda shares: np.maximum(shares / 20, shares - 0.35))}
)
LABEL_AUC = Statistic(
    "label_auc",
    ("feature",),
    _label_auc_of_numbers,
    {
        UP: lambda aucs: np.maximum(aucs.clip(0.5) + 0.4 * (1 - aucs.clip(0.5)), aucs + 0.03),
        DOWN: lambda aucs: np.where(aucs > 0.6, 0.5 + (aucs - 0.5) / 4, np.nan),
    },
)
LABEL_AUC_OF_IDS = Statistic(
    "label_auc_of_ids",
    ("feature",),
    _label_auc_of_ids,
    {UP: lambda aucs: np.maximum((1 + aucs.clip(0.5)) / 2, aucs + 0.03)},
    grows_with_rows=True,
)
MAGNITUDE = Statistic(
    "magnitude",
    (*_VALUES, "time"),
    lambda column, baseline: _log_magnitude(column.numbers, column.rows, baseline),
    _by_factor(2.5),
)
LIST_LENGTH = Statistic(
    "list_length",
    ("feature",),
    lambda column, baseline: _log_magnitude(column.lengths, column.rows, baseline),
    _by_factor(2.5),
)
DRIFT = Statistic("drift", (*_VALUES, "label"), _drift, {UP: lambda distances: distances + 0.3})
PLACEHOLDER = Statistic(
    "placeholder", _VALUES, _placeholder_share, {UP: share_limit(lambda shares: 2 * shares + 0.01)}
)
DISTINCT = Statistic("distinct", _VALUES, _log_distinct, {DOWN: _by_factor(8)[DOWN]}, grows_with_rows=True)
LABEL_RATE = Statistic(
    "label_rate", ("label",), _label_rate, {UP: _times_the_odds(2), DOWN: _times_the_odds(0.5)}
)
REPEATS = Statistic("repeats", ("rows",), _repeats, {UP: share_limit(_larger_share)}, grows_with_rows=True)
# This one depends on the files before, so `ProfiledTable.seen_before` measures it.
REPEATS_OF_EARLIER_FILES = Statistic(
    "repeats_of_earlier_files",
    ("rows",),
    lambda column, baseline: UNDEFINED,
    REPEATS.limits,
    grows_with_rows=True,
)

# One fault often moves several statistics. The first of them here describes it best.
STATISTICS = (
    LABEL_AUC,
    LABEL_AUC_OF_IDS,
    MISSING,
    VARIETY,
    MAGNITUDE,
    LIST_LENGTH,
    LABEL_RATE,
    DRIFT,
    PLACEHOLDER,
    DISTINCT,
    REPEATS,
    REPEATS_OF_EARLIER_FILES,
)
