"""Summarises a job's data for `evenkeel check`."""

import numpy as np

from evenkeel.jobs.data.dataset import Dataset, ValidationSet
from evenkeel.jobs.data.features import FIRST_ID_ROW, PADDING_ROW, UNKNOWN_ROW, Feature, Layout, Task
from evenkeel.jobs.data.findings.report import DataReport
from evenkeel.jobs.data.preprocessing.row_checks import describe_row_errors
from evenkeel.jobs.data.preprocessing.task_labels import TaskCounts
from evenkeel.jobs.data.profiles.profile import ColumnProfile
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.common.formatting import counted, format_bytes

_CELLS_PER_READ = 1 << 21
_LISTED_CLASSES = 6


def count_rows(data: Dataset) -> dict[str, int]:
    """Return the usable rows that train, and those of all validation sets."""
    held_out = 0
    for own in data.validation.values():
        for start in range(0, own.size, _CELLS_PER_READ):
            keys = own.keys(np.arange(start, min(start + _CELLS_PER_READ, own.size)))
            held_out += int(np.count_nonzero(~np.isin(keys, own.rows.masked_keys)))
    return {"train": sum(data.class_rows) + data.unlabelled_rows, "validation": held_out}


def describe_data(job: Job, data: Dataset, report: DataReport) -> list[str]:
    """Return the lines that describe the rows and each feature. The figures are those of the job's own files."""
    rows = sum(data.class_rows) + data.unlabelled_rows
    balance = _describe_balance(data.classes, data.class_rows, data.unlabelled_rows)
    if len(data.classes) == 2 and abs(data.positive_share - data.class_rows[1] / sum(data.class_rows)) > 5e-4:
        balance += f", {data.positive_share:.1%} by weight"
    classes = [] if job.model.labels() == "tasks" else data.classes
    balance = balance if classes else ""
    lines = [f"train: {counted(rows, 'row')} from {counted(len(data.tables.train.files), 'file')}{balance}"]
    lines += [_describe_task(task, data.task_counts[name]) for name, task in data.layout.tasks.items()]
    is_ranked = isinstance(job.model, DssmSpec) and job.model.negative_sampling is not None
    for name, validation in data.validation.items():
        lines += _validation_lines(name, validation, data.layout, classes, is_ranked)
    lines += [f"steps: {data.last_step:,}, of {counted(data.order.rows_in(1), 'row')} each", "features:"]
    width = max(map(len, data.layout.features))
    for name, feature in data.layout.features.items():
        missing = data.missing[name]
        empty = f"; {missing:,} empty, first in {data.first_missing[name]}" if missing else ""
        kind = "number" if feature.boundaries is not None else "text" if feature.tokens else feature.kind
        values = _describe_feature(feature, report.columns_of(name), report.parent is not None)
        lines.append(f"  {name:{width}}  {kind:7}  {values}{empty}")
    if data.invalid_rows:
        lines.append(f"quarantined: {counted(data.invalid_rows, 'row')}")
        lines += describe_row_errors(data.row_errors, data.invalid_rows)
    return [*lines, f"cache: {format_bytes(data.cached_bytes)} on disk", *data.remarks]


def _describe_task(task: Task, counts: TaskCounts) -> str:
    mean = counts.total / counts.rows
    labels = f"{mean:.1%} positive" if task.is_binary else f"mean {mean:.4g}, {task.loss}"
    return f"  task {task.name}: {counted(counts.rows, 'row')}, {labels}"


def _describe_balance(classes: list[str], rows: list[int], unlabelled: int) -> str:
    if not classes:
        return ""
    shares = np.array(rows) / max(sum(rows), 1)
    without = f", {unlabelled:,} without a label" if unlabelled else ""
    if len(classes) == 2:
        return f"{without}, {shares[1]:.1%} {'positive' if classes[1] == '1' else classes[1]}"
    largest = np.argsort(-shares, kind="stable")[:_LISTED_CLASSES]
    each = ", ".join(f"{shares[number]:.1%} {classes[number]}" for number in largest)
    return f"{without}, {len(classes):,} classes: {each}{', ...' if len(classes) > _LISTED_CLASSES else ''}"


def _validation_lines(
    name: str, validation: ValidationSet, layout: Layout, classes: list[str], is_ranked: bool
) -> list[str]:
    # Rows without a label come first.
    rows = np.zeros(max(len(classes), 1) + 1, np.int64)
    ids, unknown = np.zeros(layout.id_width, np.int64), np.zeros(layout.id_width, np.int64)
    step = max(1, _CELLS_PER_READ // (layout.id_width + layout.number_width))
    for start in range(0, validation.size, step):
        keys = validation.keys(np.arange(start, min(start + step, validation.size)))
        batch = validation.rows.read(keys).without(validation.rows.masked_keys)
        rows += np.bincount(np.minimum(batch.labels.astype(np.int64) + 1, len(rows) - 1), minlength=len(rows))
        ids += (batch.ids != PADDING_ROW).sum(axis=0)
        unknown += (batch.ids == UNKNOWN_ROW).sum(axis=0)
    has_one_class = len(classes) == 2 and not (is_ranked or rows[1:].all())
    one_class = "; with one class, its AUC is undefined" if has_one_class else ""
    balance = _describe_balance(classes, rows[1:].tolist(), int(rows[0]))
    lines = [f"{name}: {counted(int(rows.sum()), 'row')}{balance}{one_class}"]
    for feature, span in layout.columns.items():
        if layout.features[feature].kind in ("id", "ids") and (count := int(unknown[span].sum())):
            total, noun = int(ids[span].sum()), _unit_name(layout.features[feature])
            lines.append(
                f"  {feature}: {count:,} of {counted(total, noun)} ({count / total:.1%}) unseen in training, or empty"
            )
    return lines


def _unit_name(feature: Feature) -> str:
    return feature.tokens.removesuffix("s") if feature.tokens else "id"


def _describe_feature(feature: Feature, columns: list[ColumnProfile], is_inherited: bool) -> str:
    if feature.vocabulary_size is None:
        if feature.kind == "numbers":
            return f"{feature.width} a row"
        numbers, as_log = columns[0].numbers, " as a log" if feature.signed_log else ""
        text = "no value"
        if numbers:
            median = numbers.quantile(0.5)
            text = (
                f"mean {numbers.mean:.4g}, median {median:.4g}, from {numbers.low:.4g} to {numbers.high:.4g}"
            )
        if is_inherited:
            return f"{text}; normalised{as_log} as in the parent, around {feature.center[0]:.4g}"
        return f"{text}; read{as_log}" if as_log else text
    noun = _unit_name(feature)
    if feature.is_hashed or feature.boundaries is not None:
        noun = "hash bucket" if feature.is_hashed else "bucket"
    shared = f" shared with {feature.table}" if feature.table != feature.name else ""
    listed = f", up to {feature.width} a row" if feature.kind == "ids" else ""
    size = counted(feature.vocabulary_size - FIRST_ID_ROW, noun) + shared + listed
    if is_inherited and columns and (ids := columns[0].ids):
        return (
            f"{counted(ids.sample.distinct, _unit_name(feature))} in these files; with the parent's, {size}"
        )
    return size
