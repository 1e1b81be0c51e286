"""Finds the rows that make a step fail, in few runs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from evenkeel.monitor.common.arrays import Array

# Whether the first rows fail, with the second, which are known to be healthy, filling the batch.
Fails = Callable[[Array, Array], bool]

_GUILTY_BEFORE_SAMPLING = 8
_SAMPLE_ROWS = 16
# Groups that fail though neither half does: the fault is spread over many rows.
_MOST_DEAD_ENDS = 3


@dataclass(frozen=True)
class Sorting:
    guilty: Array
    cleared: Array
    most_fail: bool = False
    is_whole: bool = True
    """False if the search gave up, because no few rows can explain the fault."""


def sort_rows(size: int, fails: Fails, most_guilty: int | None = None) -> Sorting:
    """Sort a failing batch into rows that fail alone and rows that do not."""
    guilty: list[int] = []
    cleared = np.empty(0, np.int64)
    failing = [np.arange(size)] if size else []
    dead_ends = 0
    while failing:
        suspects = failing.pop()
        # A single row is asked again: a model that mixes rows may have failed it only for want of company.
        parts = np.array_split(suspects, min(2, len(suspects)))
        found = []
        for part in parts:
            if fails(part, cleared):
                found.append(part)
            else:
                cleared = np.append(cleared, part)
        dead_ends += not found
        if len(suspects) > 1:
            failing += found
        elif found:
            guilty.append(int(suspects[0]))
            if len(guilty) == _GUILTY_BEFORE_SAMPLING and _most_of_a_sample_fail(size, fails, cleared):
                return Sorting(np.sort(guilty), cleared, most_fail=True, is_whole=False)
        if dead_ends > _MOST_DEAD_ENDS or len(guilty) > (most_guilty or size):
            return Sorting(np.sort(np.array(guilty, np.int64)), cleared, is_whole=False)
    return Sorting(np.sort(np.array(guilty, np.int64)), np.sort(cleared))


def _most_of_a_sample_fail(size: int, fails: Fails, cleared: Array) -> bool:
    if size <= 2 * _SAMPLE_ROWS:
        return False
    sample = np.linspace(0, size - 1, _SAMPLE_ROWS).astype(np.int64)
    return sum(fails(row, cleared) for row in sample[:, None]) > 3 * _SAMPLE_ROWS / 4
