"""Reads the labels of a model's tasks, and fits each task's mean and scale to the training rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.parts import MAX_INVALID_SHARE, Part
from evenkeel.jobs.data.cache.tables import Table, Tables
from evenkeel.jobs.data.features import Task
from evenkeel.jobs.data.preprocessing.labels import NO_LABEL, LabelEncoder, RowCheck, fit_binary
from evenkeel.jobs.data.preprocessing.statistics import RowCounts, round_statistics
from evenkeel.jobs.spec.tasks import TaskSpec
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import LISTED_ROWS, counted, list_rows

_SAMPLED_LABELS = 1 << 20
# For a regression's scale, a label is an outlier if it lies ten times as far out as 99% of them do.
_USUAL_SHARE, _FURTHEST = 0.99, 10.0
# So is a block of consecutive labels that lie 30 times as far out as most blocks do, beyond a gap of 3 times.
# In a file that is sorted by label, the last blocks lie far out too, but without a gap.
_BLOCKS, _MIN_BLOCK_LABELS, _FURTHEST_BLOCK, _GAP = 64, 100, 30.0, 3.0


@dataclass(frozen=True, kw_only=True)
class TaskLabel:
    """How one task's label is read. The field names are stored in runs."""

    column: Column
    at_least: float | None = None
    negative: float = 0.0
    given: str | None = None
    is_count: bool = False

    def encoder(self, task: str) -> LabelEncoder | None:
        """Return the encoder of a binary label, and None for a regression."""
        is_binary = self.column.kind == "label"
        return LabelEncoder(self.column, self.at_least, self.negative, task=task) if is_binary else None


@dataclass(frozen=True)
class TaskLabels:
    tasks: Mapping[str, TaskLabel] = field(default_factory=dict)

    def read(self, part: Part, rows: Array | slice = slice(None)) -> Array:
        """Return a column for each task, with NaN where the label is missing or the task is not learned."""
        labels = np.full((len(part.lines[rows]), len(self.tasks)), np.nan, np.float32)
        columns = dict(zip(self.tasks, labels.T, strict=True))
        for name, task in self.tasks.items():
            if not part.has(task.column):
                continue
            if encoder := task.encoder(name):
                classes = encoder.encode(part, rows)
                columns[name][:] = np.where(classes == NO_LABEL, np.nan, classes)
            else:
                columns[name][:] = part.values(task.column)[rows]
            if task.given:
                columns[name][columns[task.given] != 1] = np.nan
        return labels

    def read_by_task(self, part: Part, rows: Array | slice = slice(None)) -> dict[str, Array]:
        return dict(zip(self.tasks, self.read(part, rows).T, strict=True))

    def checks(self, part: Part) -> list[RowCheck]:
        """Return the checks of the labels. A task with `given` is checked only where that task is positive."""
        checks = []
        labels = self.read_by_task(part)
        for name, task in self.tasks.items():
            is_used = labels[task.given] == 1 if task.given else True
            if encoder := task.encoder(name):
                checks += [(column, fails & is_used, text) for column, fails, text in encoder.checks(part)]
            elif task.is_count:
                checks.append((task.column, labels[name] < 0, "a count cannot be negative"))
        return checks

    def of_column(self, column: str | None) -> list[str]:
        return [name for name, task in self.tasks.items() if task.column.name == column]


def fit_task_labels(tables: Tables, specs: Mapping[str, TaskSpec], main: LabelEncoder) -> TaskLabels:
    """Raise `InputError` if many of a task's labels are invalid, since quarantining their rows would bias every task.

    `main` is the encoder of the job's main label, which may be that of the first binary task.
    """
    tasks: dict[str, TaskLabel] = {}
    for name, spec in specs.items():
        column, at_least, negative = tables.labels.tasks[name].column, spec.label.at_least, 0.0
        if name == main.task:
            negative = main.negative
        elif spec.is_binary:
            is_used = partial(_is_positive, TaskLabels(dict(tasks)), spec.given) if spec.given else None
            negative = fit_binary(tables.train, column, at_least, name, is_used).negative
        tasks[name] = TaskLabel(
            column=column,
            at_least=at_least,
            negative=negative,
            given=spec.given,
            is_count=spec.loss == "poisson",
        )
        if spec.loss == "poisson":
            _check_counts(tables.train, TaskLabels(tasks), name)
    return TaskLabels(tasks)


def _is_positive(labels: TaskLabels, task: str, part: Part) -> Array:
    return np.asarray(labels.read_by_task(part)[task] == 1)


def _check_counts(table: Table, labels: TaskLabels, task: str) -> None:
    labelled, negative, first = 0, 0, ""
    for part in table.parts:
        counts = labels.read_by_task(part)[task]
        rows = np.flatnonzero(counts < 0)
        labelled, negative = labelled + int(np.count_nonzero(~np.isnan(counts))), negative + len(rows)
        if len(rows) and not first:
            first = f"{part.place(rows[0])}: the label is {counts[rows[0]]:g}"
    if negative > MAX_INVALID_SHARE * labelled:
        raise InputError(
            f"{first}. The task {task} is a count, and its label is negative in {counted(negative, 'row')}. "
            f"If such a value means that it is unknown, list it in model.tasks.{task}.missing. If not, use `loss: mse`."
        )


@dataclass
class TaskCounts:
    """What the training rows hold of one task. The field names are stored in the cache."""

    rows: int = 0
    total: float = 0.0
    """The sum of the labels."""
    missing: int = 0
    first_missing: list[str] = field(default_factory=list)


def fit_tasks(
    labels: TaskLabels, specs: Mapping[str, TaskSpec], row_counts: RowCounts, inherited: Mapping[str, Task]
) -> tuple[list[Task], dict[str, TaskCounts], list[str]]:
    """Return the tasks, their counts and remarks. Raise `InputError` if a task has nothing to learn from."""
    counts = _count_labels(labels, row_counts)
    samples = _sample_labels(
        labels, row_counts, {n: counts[n] for n, spec in specs.items() if not spec.is_binary}
    )
    tasks, remarks = [], []
    for name, spec in specs.items():
        own, column = counts[name], labels.tasks[name].column.name
        if not own.rows:
            where = f" in which {spec.given} is positive" if spec.given else ""
            raise InputError(f"No training row{where} has a label for the task {name}, in column {column}.")
        if own.missing:
            heading = (
                f"The task {name} has no label in {counted(own.missing, 'training row')}, where {column} is "
                "missing or NaN. Such a row trains only the other tasks:"
            )
            remarks.append("\n".join([heading, *list_rows(own.first_missing, own.missing)]))
        if spec.is_binary:
            is_constant = own.total in (0, own.rows)
            tasks.append(Task(name=name, loss=spec.loss, weight=spec.weight, mean=own.total / own.rows))
        else:
            is_constant = np.ptp(samples[name]) == 0
            tasks.append(_fit_regression(name, spec, samples[name], inherited.get(name)))
        if is_constant:
            remarks.append(
                f"The task {name} has the label {own.total / own.rows:g} in all its training rows, so there is "
                f"little to learn. Check model.tasks.{name}.label."
            )
    return tasks, counts, remarks


def _fit_regression(name: str, spec: TaskSpec, sample: Array, inherited: Task | None) -> Task:
    today = _robust_moments(sample)
    # A model's output is in units of these two, so a warm start keeps them, once there is a spread to measure.
    mean, deviation = (inherited.mean, inherited.deviation) if inherited and inherited.deviation else today
    # The wider of the parent's labels and today's, so that no change in them lets this task outweigh the others.
    spread = max(_spread_of_loss(spec, *today), _spread_of_loss(spec, mean, deviation)) or 1.0
    return Task(
        name=name,
        loss=spec.loss,
        weight=spec.weight,
        mean=mean,
        deviation=deviation,
        loss_unit=spread if spec.normalize else None,
        delta=(spec.delta or spread) if spec.loss == "huber" else None,
    )


def _spread_of_loss(spec: TaskSpec, mean: float, deviation: float) -> float:
    """The Poisson deviance of predicting the mean is about the variance over the mean."""
    return deviation / math.sqrt(mean or 1.0) if spec.loss == "poisson" else deviation


def _robust_moments(labels: Array) -> tuple[float, float]:
    """Return the mean and the standard deviation of labels in file order, without outliers.

    One outlier, or one file in another unit, would shrink the loss of all other rows to nothing, even after
    recovery has quarantined or excluded it.
    """
    median = np.median(labels)
    distances = np.abs(labels - median)
    if not distances.any():
        return float(median), 0.0
    is_kept = ~_in_outlier_blocks(distances)
    reach = _FURTHEST * np.quantile(distances[is_kept & (distances > 0)], _USUAL_SHARE, method="lower")
    kept = labels[is_kept & (distances <= reach)]
    mean, deviation = round_statistics(np.array([kept.mean(), kept.std()]))
    return mean, deviation


def _in_outlier_blocks(distances: Array) -> Array:
    """Return which labels lie in or beside a block of outliers. A neighbour may hold the end of the same file."""
    positions, is_outlier = np.flatnonzero(distances), np.zeros(len(distances), bool)
    blocks = np.array_split(positions, min(_BLOCKS, max(1, len(positions) // _MIN_BLOCK_LABELS)))
    levels = np.array([np.median(distances[block]) for block in blocks])
    rising = np.sort(levels)
    beyond = rising[1:][
        (rising[1:] > _GAP * rising[:-1]) & (rising[1:] > _FURTHEST_BLOCK * np.median(levels))
    ]
    for number in np.flatnonzero(levels >= beyond.min(initial=np.inf)).tolist():
        near = blocks[max(number - 1, 0) : number + 2]
        is_outlier[near[0][0] : near[-1][-1] + 1] = True
    return np.zeros_like(is_outlier) if is_outlier[positions].all() else is_outlier


def _count_labels(labels: TaskLabels, row_counts: RowCounts) -> dict[str, TaskCounts]:
    counts = {name: TaskCounts() for name in labels.tasks}
    for part, is_trained in row_counts() if counts else ():
        rows = np.flatnonzero(is_trained)
        columns = labels.read_by_task(part, rows)
        for name, task in labels.tasks.items():
            own, is_missing = counts[name], np.isnan(columns[name])
            own.rows += int(np.count_nonzero(~is_missing))
            own.total += float(np.nansum(columns[name], dtype=np.float64))
            missing = rows[is_missing & (columns[task.given] == 1 if task.given else True)]
            own.missing += len(missing)
            own.first_missing += map(part.place, missing[: LISTED_ROWS - len(own.first_missing)].tolist())
    return counts


def _sample_labels(
    labels: TaskLabels, row_counts: RowCounts, counts: Mapping[str, TaskCounts]
) -> dict[str, Array]:
    """Return evenly spaced labels of each task in `counts`. They do not depend on how the rows are sharded."""
    samples: dict[str, list[Array]] = {name: [] for name in counts}
    seen = dict.fromkeys(counts, 0)
    for part, is_trained in row_counts() if counts else ():
        columns = labels.read_by_task(part, np.flatnonzero(is_trained))
        for name, own in counts.items():
            values, stride = columns[name][~np.isnan(columns[name])], 1 + own.rows // _SAMPLED_LABELS
            samples[name].append(values[-seen[name] % stride :: stride].astype(np.float64))
            seen[name] += len(values)
    return {name: np.concatenate(parts) for name, parts in samples.items()}
