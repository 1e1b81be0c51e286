"""Finds the files in which one statistic has left its usual range by more than a limit, and by more than noise."""

from collections.abc import Callable, Iterator

import numpy as np

from evenkeel.jobs.data.profiles.record import Floats, Record
from evenkeel.monitor.common.arrays import Array

# Maps the edge of the usual range to the value from which on a change is a finding. NaN means that there is none.
Limit = Callable[[Array], Array]

# A change must reach the limit, and half the limit with this many standard errors to spare.
_STANDARD_ERRORS = 5.0
# As a share of the limit. Files differ by this much however large they are, so none outweighs all others.
_NATURAL_SCATTER = 0.15
_BASELINE_FILES, _MIN_RHYTHM_FILES = 3, 8


class Series(Record):
    """A statistic of each file, in order, with its standard error. Both are NaN where it is undefined."""

    values: Floats
    errors: Floats

    @property
    def is_measured(self) -> Array:
        return np.asarray(np.isfinite(self.values))

    @property
    def has_rhythm(self) -> bool:
        """Whether each file resembles the next more than it does the others, as the hours of a day do."""
        values = self.values[self.errors <= 3 * np.nanmedian(self.errors)]
        return len(values) >= _MIN_RHYTHM_FILES and bool(np.mean(np.diff(values) ** 2) < values.var())

    def only(self, files: Array) -> "Series":
        return Series(
            values=np.where(files, self.values, np.nan), errors=np.where(files, self.errors, np.nan)
        )

    def edges(self, direction: int) -> Array:
        """Return for each file how far the statistic surely goes, up (1) or down (-1), in it and its neighbours."""
        signed = direction * self.values
        weights = np.nan_to_num(1 / (self.errors**2 + 1e-12))
        totals = _with_neighbours(weights, 0).sum(axis=0)
        totals[totals == 0] = np.nan
        means = _with_neighbours(weights * np.nan_to_num(signed), 0).sum(axis=0) / totals
        sure = np.fmax(means - totals**-0.5, signed - 2 * self.errors)
        return np.asarray(direction * np.fmax.reduce(_with_neighbours(sure, np.nan)))


def furthest(values: Array | list[float], direction: int) -> float:
    """Return the highest value (1) or the lowest (-1), or NaN if all values are NaN."""
    return direction * float(np.fmax.reduce(direction * np.asarray(values, float), initial=np.nan))


def find_unusual(series: Series, edges: Array | float, limit: Limit) -> Array:
    """Return a mask of the files beyond the limit: the best stretch of consecutive files, and any that is so alone.

    Files that are too small to show a change alone show it together.
    """
    changes, errors = _in_limits(series, edges, limit)
    weights = np.where(np.isfinite(changes), 1 / (errors**2 + _NATURAL_SCATTER**2), 0)
    changes, errors = np.nan_to_num(changes), np.nan_to_num(errors)
    is_unusual: Array = _is_significant(changes, errors)
    best, best_score, level = slice(0), 0.0, 1.0
    while level <= changes.max():
        stretch = _best_stretch(weights * (changes - level / 2))
        total = weights[stretch].sum()
        mean = (weights * changes)[stretch].sum() / total
        error = np.linalg.norm((weights * errors)[stretch]) / total
        if _is_significant(mean, error) and mean**2 * total > best_score:
            best, best_score = stretch, mean**2 * total
        level *= 2
    is_unusual[best] |= (changes + 2 * errors >= 0.5)[best] & (weights[best] > 0)
    return is_unusual


def find_odd_files(series: Series, limits: dict[int, Limit]) -> tuple[int, Array] | None:
    """Without a reference, find files that stand apart from the others, and return the direction and their mask.

    The two groups must have a gap between them, which a daily rhythm or a slow drift does not leave. Where either
    group could be the odd one, it is the later.
    """
    for baseline in _baselines(series):
        for direction, limit in limits.items():
            is_odd = find_unusual(series, baseline, limit)
            if is_odd.any() and _has_gap(series, is_odd, direction, limit):
                return direction, is_odd
    return None


def _baselines(series: Series) -> Iterator[float]:
    """Yield the statistic's typical value in the first files, in all, and in the last. Tiny files are ignored."""
    if series.is_measured.sum() > 1:
        values = series.values[series.errors <= 3 * np.nanmedian(series.errors)]
        few = _BASELINE_FILES if len(values) > _BASELINE_FILES else 1
        for chosen in (values[:few], values, values[-few:]):
            yield float(np.median(chosen))


def _has_gap(series: Series, is_odd: Array, direction: int, limit: Limit) -> bool:
    is_usual = series.is_measured & ~is_odd
    # The change may begin within the file before the first odd one.
    if is_usual.sum() > _BASELINE_FILES and (first := int(is_odd.argmax())):
        is_usual[first - 1] = False
    if not is_usual.any():
        return False
    usual = series.only(is_usual)
    mean = np.average(usual.values[is_usual], weights=1 / (usual.errors[is_usual] ** 2 + 1e-12))
    edge = furthest([*usual.edges(direction), mean], direction)
    changes, errors = _in_limits(series.only(is_odd), edge, limit)
    is_apart = np.quantile((changes + errors)[is_odd], 0.25) >= 0.8
    return bool(is_apart and find_unusual(series.only(is_odd), edge, limit).any())


def _in_limits(series: Series, edges: Array | float, limit: Limit) -> tuple[Array, Array]:
    """Return the values and their errors on a scale on which the edge is 0 and the limit is 1."""
    spans = limit(np.asarray(edges)) - edges
    spans = np.where(np.abs(spans) > 1e-9, spans, np.nan)
    return (series.values - edges) / spans, series.errors / np.abs(spans)


def _is_significant(changes: Array, errors: Array) -> Array:
    return np.asarray((changes >= 1) & (changes - _STANDARD_ERRORS * errors >= 0.5))


def _best_stretch(gains: Array) -> slice:
    """Return the consecutive positions with the largest sum."""
    sums = np.concatenate([[0], np.cumsum(gains)])
    stop = int((sums - np.minimum.accumulate(sums)).argmax())
    return slice(int(sums[: stop + 1].argmin()), stop)


def _with_neighbours(values: Array, padding: float) -> Array:
    padded = np.concatenate([[padding], values, [padding]])
    return np.stack([padded[:-2], padded[1:-1], padded[2:]])
