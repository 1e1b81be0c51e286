"""Finds faults in a numeric column of the training data that raise no alarm in training.

A file in another unit, or a few vast values, go into the column's normalisation and squeeze all other values into
one. A column that is lost in some files costs too little in any one step to show in the loss.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from evenkeel.jobs.data.cache.cells import Column
from evenkeel.jobs.data.cache.parts import Part
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.health.statistics import range_excess
from evenkeel.monitor.journal.events import Cause, Row

_SAMPLED_VALUES, _MIN_VALUES, _MIN_DISTINCT_VALUES = 4096, 50, 10
# A file stands out if its typical value is this far from that of the others, which must agree with each other.
_OTHER_UNIT, _SAME_UNIT = 30.0, 4.0
_MIN_EXCESS, _MIN_SQUEEZE, _MAX_ROWS = 10.0, 3.0, 20


@dataclass(frozen=True)
class ColumnProblem:
    rows: list[Row]
    """The vast values, or the first line of each file at fault."""
    heading: str
    evidence: list[str]
    advice: str
    cause: Cause = "data"


def find_column_problems(data: Dataset) -> Iterator[ColumnProblem]:
    table = data.tables.train
    by_file: dict[str, list[Part]] = {}
    for part in table.parts:
        by_file.setdefault(str(part.file.path), []).append(part)
    for name, column in table.columns.items():
        feature = data.layout.features[name]
        if column.kind != "number":
            continue
        problem = None
        if len(by_file) > 2:
            problem = _files_in_another_unit(by_file, column) or _constant_files(
                by_file, column, data.order.shuffled
            )
        if (
            not problem
            and not feature.has_ids
            and not feature.signed_log
            and (feature.scale[0], feature.center[0]) != (1, 0)
        ):
            problem = _vast_values(table.parts, column, feature.scale[0])
        elif not problem and not feature.has_ids and not feature.signed_log:
            problem = _vast_values_in_first_step(data, name, column)
        if problem:
            yield problem


def _files_in_another_unit(by_file: dict[str, list[Part]], column: Column) -> ColumnProblem | None:
    samples = {path: np.abs(_sample(parts, column)) for path, parts in by_file.items()}
    sizes = {
        path: float(np.median(own[own > 0]))
        for path, own in samples.items()
        if (own > 0).sum() >= _MIN_VALUES
    }
    if len(sizes) < 3:
        return None
    usual = float(np.sort(list(sizes.values()))[len(sizes) // 2])
    factors = {path: max(size / usual, usual / size) for path, size in sizes.items()}
    odd = [path for path, factor in factors.items() if factor > _SAME_UNIT]
    if not odd or 2 * len(odd) >= len(sizes) or min(factors[path] for path in odd) < _OTHER_UNIT:
        return None
    others = [size for path, size in sizes.items() if path not in odd]
    return ColumnProblem(
        rows=_first_rows(by_file, odd, column),
        heading=f"The column {column.name} seems to be in another unit in some files:",
        evidence=[
            f"The median size of {column.name} is {sizes[odd[0]]:.3g} in {odd[0]}, and from {min(others):.3g} to "
            f"{max(others):.3g} in {len(others)} other files."
        ],
        advice="Correct the unit, or start a new run with --exclude for each such file.",
    )


def _constant_files(
    by_file: dict[str, list[Part]], column: Column, is_shuffled: bool
) -> ColumnProblem | None:
    """Find files in which a column is constant or missing, although it takes many values in all others."""
    large = [path for path, parts in by_file.items() if sum(part.rows for part in parts) >= _MIN_VALUES]
    distinct = {path: len(np.unique(_sample(by_file[path], column))) for path in large}
    odd = [path for path, count in distinct.items() if count <= 1]
    others = [count for count in distinct.values() if count > 1]
    if not odd or len(others) < 2 or min(others) < _MIN_DISTINCT_VALUES:
        return None
    usual = _sample([part for path in large if path not in odd for part in by_file[path]], column)
    # A value that other files never reach is a placeholder for bad data, and no plausible change.
    is_plausible = all(usual.min() <= value <= usual.max() for value in _sample(by_file[odd[0]], column)[:1])
    return ColumnProblem(
        rows=_first_rows(by_file, odd, column),
        heading=f"The column {column.name} is constant or missing in some files:",
        evidence=[
            f"A sample of {odd[0]} has no two different values of {column.name}, and one of each of {len(others)} "
            f"other files has {min(others):,} or more."
        ],
        advice="Restore the column, or start a new run with --exclude for each such file.",
        cause="shift" if is_plausible and not is_shuffled else "data",
    )


def _first_rows(by_file: dict[str, list[Part]], paths: list[str], column: Column) -> list[Row]:
    return [Row(file=path, line=int(by_file[path][0].lines[0]), column=column.name) for path in paths]


def _vast_values(parts: list[Part], column: Column, scale: float) -> ColumnProblem | None:
    sample = _sample(parts, column)
    ordinary = sample[range_excess(sample[:, None], sample[:, None]) < 1]
    spread = float(ordinary.std()) if len(ordinary) >= _MIN_VALUES else 0.0
    if not spread or scale < _MIN_SQUEEZE * spread:
        return None
    rows, largest = [], 0.0
    for part in parts:
        values = part.values(column)
        for row in np.flatnonzero(range_excess(values[:, None], sample[:, None]) >= _MIN_EXCESS)[
            :_MAX_ROWS
        ].tolist():
            rows.append(Row(file=str(part.file.path), line=int(part.lines[row]), column=column.name))
            largest = max(largest, float(values[row]), key=abs)
    if not rows:
        return None
    return ColumnProblem(
        rows=rows[:_MAX_ROWS],
        heading=f"Vast values in the column {column.name} spoil its normalisation:",
        evidence=[
            f"They reach {largest:.3g}, so {column.name} is divided by {scale:.3g}, although its other values have a "
            f"standard deviation of {spread:.3g}."
        ],
        advice="Correct those values, or give the feature `normalize: log`.",
    )


def _vast_values_in_first_step(data: Dataset, name: str, column: Column) -> ColumnProblem | None:
    """The first step sets the detectors' floors, so they cannot see an outlier in it."""
    rows = data.train.read(data.order.shares(range(1, 2), 0, 1)[0]).without(data.train.set_aside)
    values = rows.cells(data.layout, name)
    excess = range_excess(values, _sample(data.tables.train.parts, column)[:, None])
    places = [data.train.place(key) for key in rows.keys[excess >= _MIN_EXCESS**2][:_MAX_ROWS].tolist()]
    if not places:
        return None
    return ColumnProblem(
        rows=[Row(file=file, line=line, column=column.name) for file, line in places],
        heading=f"The first step has vast values in the column {column.name}:",
        evidence=[f"They lie up to {excess.max():,.0f} times beyond the range of the column."],
        advice="Correct those values, or give the feature `normalize: log`.",
    )


def _sample(parts: list[Part], column: Column) -> Array:
    stride = max(1, sum(part.rows for part in parts) // _SAMPLED_VALUES)
    values = np.concatenate([part.values(column)[::stride] for part in parts]).astype(np.float64)
    return np.asarray(values[np.isfinite(values)])
