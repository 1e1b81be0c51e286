"""Finds the line at which data that is read in order changes, and the column that shows it."""

import numpy as np

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import UNKNOWN_ROW, Rows
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.health.statistics import change_strengths
from evenkeel.monitor.recovery.protocols import DataShift

_STEPS_EACH_SIDE, _MAX_ROWS_EACH_SIDE = 12, 1 << 15
# In standard errors. The best of thousands of positions in pure noise reaches about four.
_MIN_STRENGTH = 7.0
_NEAR_THE_BEST = 0.9
_LABEL = ""


def describe_shift(data: Dataset, step: int) -> DataShift:
    """Compare the rows around a step column by column. Where none differs, it is their relation that has changed."""
    reach = max(1, min(_STEPS_EACH_SIDE, _MAX_ROWS_EACH_SIDE // data.order.batch_size))
    steps = range(max(1, step - reach), step + reach + 1)
    keys = [data.order.shares(range(own, own + 1), 0, 1)[0] for own in steps]
    onset = int(keys[step - steps.start][0])
    rows = data.train.read(np.concatenate(keys))
    if len(kept := rows.without(data.train.masked_keys)) > 1:
        rows = kept
    file_starts = [
        position
        for position in np.flatnonzero(np.isin(rows.keys, data.train.first_keys_of_files())).tolist()
        if position
    ]
    columns = _columns(data, rows)
    strengths = {
        name: np.max([_strengths(own) for own in series], axis=0) for name, series in columns.items()
    }
    name = max(strengths, key=lambda own: strengths[own].max())
    if strengths[name].max() < _MIN_STRENGTH:
        key = min(
            (int(rows.keys[own]) for own in file_starts), key=lambda own: abs(own - onset), default=onset
        )
        change = f"From {_place(data, key)} on, each column looks as before, but the same inputs have other labels."
        return _shift_at(data, key, None, change)

    strength = np.append(0, strengths[name])
    near = [own for own in file_starts if strength[own] >= _NEAR_THE_BEST * strength.max()]
    position = max(near, key=lambda own: strength[own], default=int(strength.argmax()))
    key = int(rows.keys[position])
    if name == _LABEL:
        column = data.tables.label.name if data.tables.label else None
        return _shift_at(data, key, column, _label_change(data, rows.labels, position, key))
    column = data.train.cell(key, name)[0]
    if task := data.layout.task_of_label.get(name):
        sides = np.split(rows.cells(data.layout, name)[:, 0], [position])
        old, new = map(_describe_labels, sides)
        change = f"The labels of the task {task} change at {_place(data, key)}: from {old} to {new}."
        return _shift_at(data, key, column, change)
    before, after = (
        ", ".join(data.train.cell(int(own), name)[1] for own in side)
        for side in (rows.keys[:position][-3:], rows.keys[position:][:3])
    )
    return _shift_at(
        data,
        key,
        column,
        f"The column {column} changes at {_place(data, key)}: from values such as {before} to {after}.",
    )


def _shift_at(data: Dataset, key: int, column: str | None, description: str) -> DataShift:
    file, line = data.train.place(key)
    # The first rows of a file may be held out, and a step may begin a few rows after its file does.
    previous_file = data.train.place(max(0, key - data.order.batch_size))[0]
    return DataShift(file, line, column, description, previous_file)


def _columns(data: Dataset, rows: Rows) -> dict[str, list[Array]]:
    """Return for each column the series whose means would show a change. Ranks keep an outlier from counting as one."""
    labels = rows.labels if len(data.classes) <= 2 else _ranks(rows.labels)
    found = {} if data.features.label_encoder.task else {_LABEL: [labels.astype(np.float64)]}
    for name in data.layout.task_of_label:
        cells = rows.cells(data.layout, name)[:, 0]
        found[name] = [np.where(np.isnan(cells), np.nan, _ranks(cells))]
    for name, feature in data.layout.features.items():
        cells = rows.cells(data.layout, name)[:, 0]
        if feature.has_ids:
            # Sorted ids differ at every position, so only missing ones and one that takes over count.
            values, counts = np.unique(cells, return_counts=True)
            takes_over = (cells == values[counts.argmax()]) & (counts.max() > len(cells) / 4)
            found[name] = [(cells <= UNKNOWN_ROW).astype(np.float64), takes_over.astype(np.float64)]
        else:
            found[name] = [_ranks(cells), _ranks(np.abs(cells - np.median(cells)))]
    return found


def _strengths(series: Array) -> Array:
    """Return the strength of a change at each position from 1 on. A row without a label shows no change."""
    present, strengths = np.flatnonzero(~np.isnan(series)), np.zeros(len(series))
    if len(present) > 1:
        strengths[present[1:]] = change_strengths(series[present])
    return strengths[1:]


def _ranks(values: Array) -> Array:
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")).astype(
        np.float64
    )


def _label_change(data: Dataset, labels: Array, position: int, key: int) -> str:
    before, after = labels[:position], labels[position:]
    if (before[-data.order.batch_size :] == before[-1]).all() and (
        after[: data.order.batch_size] == after[0]
    ).all():
        old, new = (data.classes[int(label)] if label >= 0 else "missing" for label in (before[-1], after[0]))
        return (
            f"The data is sorted by label: it is {old} before {_place(data, key)}, and {new} from there on."
        )
    if len(data.classes) > 2:
        return f"The mix of classes changes at {_place(data, key)}."
    rates = [np.mean(side > 0) for side in (before, after)]
    return f"The label rate changes from {rates[0]:.1%} to {rates[1]:.1%} at {_place(data, key)}."


def _describe_labels(labels: Array) -> str:
    present = labels[~np.isnan(labels)]
    return (
        f"a mean of {present.mean():.3g} in {len(present) / len(labels):.0%} of the rows"
        if len(present)
        else "none"
    )


def _place(data: Dataset, key: int) -> str:
    file, line = data.train.place(key)
    return f"the start of {file}" if key == data.train.keys_of_file(key).start else f"line {line} of {file}"
