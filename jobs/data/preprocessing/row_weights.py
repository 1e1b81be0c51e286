"""Sample weights: the source's weight times the row's own, and for training rows the job's corrections."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.parts import Part
from evenkeel.jobs.data.cache.tables import Tables, source_of, weight_column
from evenkeel.jobs.data.preprocessing.labels import NO_LABEL, LabelEncoder
from evenkeel.jobs.data.preprocessing.quantiles import quantile_boundaries, quantiles
from evenkeel.jobs.data.preprocessing.statistics import RowCounts, counted_values, round_statistics
from evenkeel.jobs.spec.data import DataSpec, Recency
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

_CLASSES = ("negative", "positive")
# Ages are measured from this quantile of the times, so that a few wrong times in the future do not age all other rows.
_NEWEST_QUANTILE = 0.99
# The Unix seconds of the years 1973 and 2100. Within them, the size of a Unix time shows its unit.
_FIRST_SECOND, _LAST_SECOND = 1e8, 4.1e9


@dataclass(frozen=True)
class RowWeighting:
    """Computes sample weights. Without arguments it applies no correction, as for validation rows."""

    by_class: list[float] = field(default_factory=list)
    reweighted_label: int = 0
    boundaries: dict[str, list[float]] = field(default_factory=dict)
    by_cell: list[float] = field(default_factory=list)
    """The factor of the reweighted class in each cell of the histogram that `boundaries` span."""
    time_column: str | None = None
    """The column by which weights halve with each `half_life` before the time `newest`, down to `min_weight`."""
    newest: float = 0.0
    half_life: float = 1.0
    min_weight: float = 0.0

    def weights(self, part: Part, rows: Array | slice, labels: Array) -> Array:
        source = source_of(part)
        # A row without a label takes the last factor, and so does any row if there is no other.
        factors = np.array([*self.by_class, 1.0])
        weights: Array = source.weight * factors[np.minimum(labels.astype(np.int64), len(self.by_class))]
        if column := weight_column(source):
            weights *= part.values(column)[rows]
        if self.by_cell:
            weights *= np.where(labels == self.reweighted_label, self._by_cell[self.cells(part, rows)], 1)
        if self.time_column:
            weights *= self.by_age(part.values(Column(self.time_column, "time"))[rows])
        return weights

    def by_age(self, times: Array) -> Array:
        """Return the factor of rows with these times. A missing time gives 1, but its row is quarantined."""
        with np.errstate(over="ignore"):
            half_lives = np.fmax(self.newest - times, 0) / self.half_life
        return np.asarray(np.maximum(np.exp2(-half_lives), self.min_weight))

    def cells(self, part: Part, rows: Array | slice) -> Array:
        """Return each row's cell in the histogram. A missing value has a bin of its own, the last."""
        cells = 0
        for name, boundaries in self.boundaries.items():
            values = part.values(Column(name, "number"))[rows]
            bins = np.searchsorted(boundaries, values, "right")
            bins[np.isnan(values)] = len(boundaries) + 1
            cells = cells * (len(boundaries) + 2) + bins  # type: ignore[assignment]
        return np.asarray(cells)

    @cached_property
    def _by_cell(self) -> Array:
        return np.array(self.by_cell)


@dataclass(frozen=True)
class WeightingResult:
    weighting: RowWeighting
    rows: list[int]
    """The number of training rows in each class."""
    unlabelled: int
    positive_share: float
    """The last class's share of the total weight, after all corrections."""
    remarks: list[str]


def check_binary_corrections(data: DataSpec, classes: list[str]) -> None:
    if len(classes) > 2 and (data.reweight or data.downsample.drops_rows):
        raise InputError(
            f"data.reweight and data.downsample are for two classes, and there are {len(classes):,}. "
            "data.balance works for any number."
        )


def fit_row_weights(
    tables: Tables, data: DataSpec, encoder: LabelEncoder, row_counts: RowCounts, *, needs_negatives: bool
) -> WeightingResult:
    classes, downsample = encoder.classes, data.downsample
    kept = [downsample.negatives, downsample.positives] if len(classes) == 2 else [1.0] * len(classes)
    weighting = RowWeighting([1 / share for share in kept])
    remarks: list[str] = []
    if data.recency:
        weighting, remarks = _fit_recency(weighting, data.recency, row_counts)
    if data.reweight:
        boundaries = {
            column.name: quantile_boundaries(partial(counted_values, column, row_counts), data.reweight.bins)
            for column in tables.reweighted
        }
        weighting = replace(weighting, reweighted_label=data.reweight.label, boundaries=boundaries)
    rows, histograms = _count_by_class(weighting, encoder, row_counts)
    rows, unlabelled, totals = rows[:-1], int(rows[-1]), histograms[:-1].sum(axis=1)
    if not rows.any():
        raise InputError("No training row has a label. Remove `labelled: false` from a source.")
    if not totals.sum():
        raise InputError("All training rows have a weight of 0.")
    if encoder.column is None:
        return WeightingResult(weighting, [], int(rows.sum()), 0.0, remarks)
    if len(classes) > 2 and not totals.all():
        remarks.append(
            f"No training row is of the class {classes[totals.argmin()]}, so it cannot be learned."
        )
    elif not totals.all():
        absent = (encoder.names or _CLASSES)[int(totals.argmin())]
        if data.balance or data.reweight or (encoder.column.positive and absent == "positive"):
            key = f"model.tasks.{encoder.task}.label" if encoder.task else "data.label"
            raise InputError(
                f"No training row is {absent}. Check {key} against {tables.train.files[0].path}."
            )
        if not encoder.task and (needs_negatives or not totals[1]):
            advice = " For a log of clicks alone, use a dssm with `loss: softmax`." if totals[1] else ""
            remarks.append(
                f"No training row is {absent}, so there is little to learn. Check data.label.{advice}"
            )
    if data.reweight:
        reweighted, target = histograms[data.reweight.label], histograms[1 - data.reweight.label]
        if not (covered := target[reweighted > 0].sum()):
            raise InputError(
                "data.reweight: the classes share no cell of the histogram. Use fewer bins or columns."
            )
        wanted = target / covered * reweighted.sum()
        by_cell = np.divide(wanted, reweighted, out=np.zeros(len(reweighted)), where=reweighted > 0)
        weighting = replace(weighting, by_cell=round_statistics(by_cell))
        if (uncovered := 1 - covered / target.sum()) > 0.001:
            other = _CLASSES[1 - data.reweight.label]
            remarks.append(
                f"data.reweight: {uncovered:.1%} of the {other} weight lies in cells that the other class lacks."
            )
    if data.balance:
        mean_total = totals[totals > 0].mean()
        factors = mean_total / np.where(totals > 0, totals, mean_total)
        weighting = replace(weighting, by_class=round_statistics(factors * weighting.by_class))
        totals = np.sign(totals)
    positive_share = round_statistics(totals / totals.sum())[-1]
    return WeightingResult(weighting, rows.tolist(), unlabelled, positive_share, remarks)


def _fit_recency(
    weighting: RowWeighting, recency: Recency, row_counts: RowCounts
) -> tuple[RowWeighting, list[str]]:
    """Return the weighting with its decay by age, and a remark with the effective sample size."""

    def times() -> Iterator[tuple[Array, Array]]:
        return ((part.values(Column(recency.time, "time")), counts) for part, counts in row_counts())

    median, newest = map(float, quantiles(times, [0.5, _NEWEST_QUANTILE], np.float64))
    per_second = _units_per_second(median)
    is_duration = isinstance(recency.half_life, str)
    if per_second and is_duration and newest > _LAST_SECOND * per_second:
        raise InputError(
            f"data.recency: over 1% of the times in {recency.time} are after the year 2100 or in another unit, so all "
            "other rows would get the least weight. Correct those times, or filter their rows out with `where`."
        )
    weighting = replace(
        weighting,
        time_column=recency.time,
        newest=newest,
        half_life=_half_life_in_column_unit(recency, median),
        min_weight=recency.min_weight,
    )
    rows = total = squares = older = at_floor = 0.0
    for values, counts in times():
        factors = weighting.by_age(values)
        rows, total, squares = rows + counts.sum(), total + factors @ counts, squares + factors**2 @ counts
        older += counts[values < newest].sum()
        at_floor += counts[factors <= recency.min_weight].sum()
    if per_second and not is_duration and at_floor > 0.99 * older:
        raise InputError(
            f"data.recency: {recency.time} holds dates or Unix times, so `half_life: {weighting.half_life:g}` means "
            f"{weighting.half_life / per_second:g} seconds, and all but the newest rows would get the least weight. "
            "Write a duration with its unit, such as 12h or 30d."
        )
    remark = (
        f"data.recency: the {rows:,.0f} training rows count as much as {total**2 / squares:,.0f} of equal weight, "
        f"and {at_floor / rows:.0%} of them have the least weight."
    )
    if total > 0.99 * rows or at_floor > 0.95 * rows:
        remark += f" Check that half_life is in the unit of {recency.time}."
    return weighting, [remark]


def _units_per_second(time: float) -> float | None:
    """Return the units in a second of a Unix time in seconds to nanoseconds, or None if `time` is not one."""
    return next(
        (units for units in (1, 1e3, 1e6, 1e9) if _FIRST_SECOND <= time / units <= _LAST_SECOND), None
    )


def _half_life_in_column_unit(recency: Recency, median_time: float) -> float:
    if not isinstance(recency.half_life, str):
        return recency.half_life
    if per_second := _units_per_second(median_time):
        return float(recency.half_life.removesuffix("s")) * per_second
    raise InputError(
        f"data.recency: `half_life` is a duration, but {recency.time} holds values such as {median_time:.15g}, which "
        "are no dates or Unix times of 1973 to 2099. Write `half_life` as a number in the column's unit. For dates "
        "such as 20240131, set the source's `date_format: '%Y%m%d'` instead."
    )


def _count_by_class(
    weighting: RowWeighting, encoder: LabelEncoder, row_counts: RowCounts
) -> tuple[Array, Array]:
    """Return the row counts and weight histograms of each class, followed by those of the unlabelled rows."""
    size = int(np.prod([len(boundaries) + 2 for boundaries in weighting.boundaries.values()]))
    groups = max(len(encoder.classes), 1) + 1
    rows, weights = np.zeros(groups, np.int64), np.zeros(groups * size)
    for part, counts in row_counts():
        used_rows = np.flatnonzero(counts)
        labels = encoder.encode(part, used_rows).astype(np.int64)
        group = np.where(labels == NO_LABEL, groups - 1, labels)
        rows += np.bincount(group, minlength=groups)
        cells = group * size + weighting.cells(part, used_rows)
        weights += np.bincount(cells, weighting.weights(part, used_rows, labels), groups * size)
    return rows, weights.reshape(groups, size)
