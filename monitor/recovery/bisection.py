"""Finds the rows that make a step fail, in few runs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from evenkeel.monitor.common.arrays import Array

# Whether the first rows fail, with the second, which are known to be healthy, filling the batch.
RowsFail = Callable[[Array, Array], bool]

_BAD_ROWS_BEFORE_SAMPLING = 8
_SAMPLE_ROWS = 16
# Groups that fail though neither half does: the fault is spread over many rows.
_MAX_DEAD_ENDS = 3


@dataclass(frozen=True)
class Bisection:
    bad: Array
    healthy: Array
    most_fail: bool = False
    is_complete: bool = True
    """False if the search gave up, because no small set of rows causes the fault."""


def bisect_rows(size: int, is_faulty: RowsFail, max_bad_rows: int | None = None) -> Bisection:
    """Split a failing batch into rows that fail alone and rows that do not."""
    bad: list[int] = []
    healthy = np.empty(0, np.int64)
    failing = [np.arange(size)] if size else []
    dead_ends = 0
    while failing:
        suspects = failing.pop()
        # A single row is asked again: a model that mixes rows may have failed it only because of the rows beside it.
        parts = np.array_split(suspects, min(2, len(suspects)))
        found = []
        for part in parts:
            if is_faulty(part, healthy):
                found.append(part)
            else:
                healthy = np.append(healthy, part)
        dead_ends += not found
        if len(suspects) > 1:
            failing += found
        elif found:
            bad.append(int(suspects[0]))
            if len(bad) == _BAD_ROWS_BEFORE_SAMPLING and _most_of_a_sample_fail(size, is_faulty, healthy):
                return Bisection(np.sort(bad), healthy, most_fail=True, is_complete=False)
        if dead_ends > _MAX_DEAD_ENDS or len(bad) > (max_bad_rows or size):
            return Bisection(np.sort(np.array(bad, np.int64)), healthy, is_complete=False)
    return Bisection(np.sort(np.array(bad, np.int64)), np.sort(healthy))


def _most_of_a_sample_fail(size: int, is_faulty: RowsFail, healthy: Array) -> bool:
    if size <= 2 * _SAMPLE_ROWS:
        return False
    sample = np.linspace(0, size - 1, _SAMPLE_ROWS).astype(np.int64)
    return sum(is_faulty(row, healthy) for row in sample[:, None]) > 3 * _SAMPLE_ROWS / 4
