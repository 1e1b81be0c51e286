"""Finds how far the bad rows around one bad row reach, so that a bad file is named once and not row by row."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.training.replayable_step import TrainingStep, describe_row
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.recovery.protocols import BadRange, ReplayableStep

# A block of rows is bad if any of them is, so that a range is found even where only some of its rows fail.
_BLOCK_ROWS = 24
_MIN_RANGE_ROWS, _SAMPLED_ROWS, _MIN_BAD_SHARE = 64, 48, 0.25


def find_bad_range(
    data: Dataset,
    key: int,
    step_of: Callable[[Array], TrainingStep],
    is_bad: Callable[[ReplayableStep], bool],
) -> BadRange | None:
    """Return the range around a row, within its file, in which a quarter of the rows or more are bad."""
    file = data.train.keys_of_file(key)

    def any_bad(keys: range | list[int]) -> bool:
        step = step_of(np.array(keys, np.int64))
        return bool(step.size) and is_bad(step)

    first, last = (
        _last_bad(side, any_bad) for side in (range(key, file.start - 1, -1), range(key, file.stop))
    )
    if last - first + 1 < _MIN_RANGE_ROWS:
        return None
    sampled = np.linspace(first, last, _SAMPLED_ROWS, dtype=np.int64).tolist()
    count = sum(any_bad([own]) for own in sampled)
    if count < _MIN_BAD_SHARE * _SAMPLED_ROWS:
        return None
    is_whole_file = first - file.start < _BLOCK_ROWS and file[-1] - last < _BLOCK_ROWS
    keys = file if is_whole_file else range(first, last + 1)
    lines = data.train.place(keys[0])[1], data.train.place(keys[-1])[1]
    others = [
        own
        for own in np.linspace(0, data.train.size - 1, _SAMPLED_ROWS, dtype=np.int64).tolist()
        if own not in keys
    ]
    healthy = [own for own in others if step_of(np.array([own])).size and not any_bad([own])]
    feature = _feature_at_fault(data, step_of(np.array([first, *healthy[:1]])), is_bad)
    row = describe_row(data.train, data.layout, first, feature)
    evidence = (
        f"Of {_SAMPLED_ROWS} rows from lines {lines[0]} to {lines[1]} of {row.file}, {count} are bad, "
        f"against {len(others) - len(healthy)} of {len(others)} from the rest of the data."
    )
    return BadRange(keys, row, lines, is_whole_file, evidence)


def _last_bad(keys: range, any_bad: Callable[[range | list[int]], bool]) -> int:
    """Return the last bad key of the bad blocks that the keys begin with. The first key is known to be bad."""
    blocks = range(0, len(keys), _BLOCK_ROWS)

    def is_bad(number: int) -> bool:
        return number < len(blocks) and any_bad(keys[blocks[number] :][:_BLOCK_ROWS])

    # The stride grows by only a quarter each time, so that a healthy stretch between two bad ones is not passed over.
    bad, beyond = 0, 1
    while is_bad(beyond):
        bad, beyond = beyond, beyond + 1 + beyond // 4
    while beyond - bad > 1:
        middle = (bad + beyond) // 2
        bad, beyond = (middle, beyond) if is_bad(middle) else (bad, middle)
    block = keys[blocks[bad] :][:_BLOCK_ROWS]
    return next((key for key in reversed(block) if any_bad([key])), block[0]) if bad else keys[0]


def _feature_at_fault(
    data: Dataset, pair: TrainingStep, is_bad: Callable[[ReplayableStep], bool]
) -> str | None:
    """Return the one feature or label whose value in the second row fixes the first."""
    if pair.size < 2:
        return None
    fixing = [
        name for name in data.layout.spans if not is_bad(replace(pair, own=pair.with_feature(0, 1, name)))
    ]
    return fixing[0] if len(fixing) == 1 else None
