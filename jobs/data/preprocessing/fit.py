"""Fits a job's features to its tables, once for each combination of files and settings."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.cache.parts import Part
from evenkeel.jobs.data.cache.schema_changes import describe_schema_changes
from evenkeel.jobs.data.cache.store import write_columns
from evenkeel.jobs.data.cache.tables import Table, Tables, feature_column, source_of
from evenkeel.jobs.data.features import Feature
from evenkeel.jobs.data.preprocessing import joins, leading_zeros
from evenkeel.jobs.data.preprocessing.feature_fitter import FeatureFitter, FeatureSource
from evenkeel.jobs.data.preprocessing.fitted_features import FittedFeatures
from evenkeel.jobs.data.preprocessing.labels import LabelEncoder, describe_doubtful_classes, fit_label_encoder
from evenkeel.jobs.data.preprocessing.remaps import Remaps
from evenkeel.jobs.data.preprocessing.row_checks import check_rows, most_common_length, refuse_lost_class
from evenkeel.jobs.data.preprocessing.row_weights import check_binary_corrections, fit_row_weights
from evenkeel.jobs.data.preprocessing.spelling import describe_new_ids, find_spelling
from evenkeel.jobs.data.preprocessing.splits import split_rows
from evenkeel.jobs.data.preprocessing.statistics import RowCounts
from evenkeel.jobs.data.preprocessing.task_labels import fit_task_labels, fit_tasks
from evenkeel.jobs.data.preprocessing.warm_start import check_data_matches
from evenkeel.jobs.spec.features import FeatureSpec
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.formatting import counted


def fit(folder: Path, tables: Tables, job: Job, parent: FittedFeatures | None) -> dict[str, Any]:
    """Write vocabularies, remaps, histories and lists of rows into the folder, and return its index."""
    specs, data, train = job.model.inputs(), job.data, tables.train
    if data.leading_zeros is None:
        _check_leading_zeros(tables, specs)
    remaps = Remaps(folder)
    remarks = _describe_leaked_files(tables) + joins.write_joins(tables, remaps)
    remarks += [remark for table in tables.all for remark in describe_schema_changes(table.files)]
    table_of_feature = {name: table for table in (train, *tables.side_tables) for name in table.columns}
    widths = {
        name: most_common_length(table, table.columns[name]) if specs[name].kind == "numbers" else 1
        for name, table in table_of_feature.items()
    }
    encoder = fit_label_encoder(tables, parent.label_encoder if parent else None)
    task_labels = fit_task_labels(tables, job.model.task_specs(), encoder)
    if parent:
        check_data_matches(parent, encoder, widths)
    check_binary_corrections(data, encoder.classes)
    remarks += describe_doubtful_classes(encoder)
    bad_rows = check_rows(tables, encoder, task_labels, widths, remaps)
    refuse_lost_class(train, encoder, bad_rows["train"], needs_negatives=job.model.labels() != "clicks")
    for number, table in enumerate(tables.labelled):
        write_columns(folder / f"set-aside-{number}.arrow", {"row": pa.array(bad_rows[table.name].rows)})

    masks = split_rows(folder, tables, data, job.seed, encoder, bad_rows["train"].rows)
    training = partial(_training_counts, train, masks.is_trained)
    tasks, task_counts, task_remarks = fit_tasks(
        task_labels, job.model.task_specs(), training, parent.layout.tasks if parent else {}
    )
    remarks += task_remarks
    weights = fit_row_weights(tables, data, encoder, training, needs_negatives=job.model.labels() != "clicks")
    if (label := encoder.column) and any(source_of(p).reads_labels and not p.has(label) for p in train.parts):
        remarks.append(f"The training files have no column {label.name}, so every row counts as a click.")
    by_table: dict[str, RowCounts] = {"train": training}
    for number, side in enumerate(tables.side_tables):
        counts, unmatched = joins.count_joined_rows(tables, number, remaps, training)
        by_table[side.name] = partial(_side_table_counts, side, counts)
        remarks += unmatched

    sources = {
        name: FeatureSource(table.columns[name], by_table[table.name])
        for name, table in table_of_feature.items()
    }
    columns = {name: source.column for name, source in sources.items()}
    for name, history in train.histories.items():
        only_positive = history.rows == "positive" and len(encoder.classes) == 2
        row_counts = partial(
            _history_counts, train, masks.is_not_held_out, encoder if only_positive else None
        )
        sources[name] = FeatureSource(history.of, row_counts)
        columns[name] = feature_column(name, specs[name], history.of.strip_zeros)
    fitter = FeatureFitter(folder, tables, specs, sources, parent, job.model.age_limit())
    features = [fitter.feature(name, widths.get(name, 1)) for name in specs]
    remarks += weights.remarks + fitter.remarks + _describe_imputation(features, fitter.missing)
    spelling = find_spelling(tables)
    # New rows may bring a history of their own, which is read as its items are.
    spelling.missing.update(
        {columns[name].name: spelling.missing_in(own.of) for name, own in train.histories.items()}
    )
    remarks += describe_new_ids(tables, spelling, parent.spelling) if parent else []
    return {
        "features": [asdict(feature) for feature in features],
        "columns": {name: asdict(columns[name]) for name in specs},
        "spelling": spelling.to_record(),
        "vocabularies": fitter.vocabularies,
        "histories": fitter.histories,
        "pretrained": fitter.pretrained,
        "label": {key: getattr(encoder, key) for key in ("at_least", "negative", "names", "task")},
        "tasks": [asdict(task) for task in tasks],
        "task_labels": {name: asdict(label) for name, label in task_labels.tasks.items()},
        "task_counts": {name: asdict(counts) for name, counts in task_counts.items()},
        "label_column": encoder.column and asdict(encoder.column),
        "weighing": asdict(weights.weighting),
        "class_rows": weights.rows,
        "unlabelled_rows": weights.unlabelled,
        "positive_share": weights.positive_share,
        "missing": fitter.missing,
        "first_missing": fitter.first_missing,
        "set_aside": sum(bad.count for bad in bad_rows.values()),
        "flaws": [error for bad in bad_rows.values() for error in bad.row_errors],
        "remarks": remarks,
    }


def _check_leading_zeros(tables: Tables, specs: dict[str, FeatureSpec]) -> None:
    for key, side in zip(tables.keys, tables.side_tables, strict=True):
        leading_zeros.check_consistent([(file, key) for t in (*tables.labelled, side) for file in t.files])
    for owner in dict.fromkeys(spec.table for spec in specs.values() if spec.table and not spec.buckets):
        leading_zeros.check_consistent(
            [
                (file, column)
                for table in tables.all
                for name, column in table.columns.items()
                if specs[name].table == owner and not column.tokens
                for file in table.files
            ]
        )


def _describe_leaked_files(tables: Tables) -> list[str]:
    training = {file.fingerprint for file in tables.train.files}
    return [
        f"{file.path} is trained on too, so the metrics of {name} will be too optimistic."
        for name, table in tables.sets.items()
        for file in table.files
        if file.fingerprint in training and file.index["rows"]
    ]


def _describe_imputation(features: list[Feature], missing: dict[str, int]) -> list[str]:
    names = [feature.name for feature in features if missing[feature.name] and not feature.has_ids]
    if not names:
        return []
    subject = f"and {counted(len(names) - 1, 'more feature')} have" if len(names) > 1 else "has"
    cells = counted(sum(missing[name] for name in names), "empty cell")
    return [f"{names[0]} {subject} {cells}; the mean is imputed."]


def _training_counts(table: Table, is_used: list[Array]) -> Iterator[tuple[Part, Array]]:
    for part, bits in zip(table.parts, is_used, strict=True):
        yield part, np.unpackbits(bits, count=part.rows)


def _history_counts(
    table: Table, is_used: list[Array], encoder: LabelEncoder | None
) -> Iterator[tuple[Part, Array]]:
    """Yield the counts of the rows that enter histories. With a label encoder, only positive rows do."""
    for part, counts in _training_counts(table, is_used):
        yield part, counts * (encoder.encode(part) == 1) if encoder else counts


def _side_table_counts(side: Table, counts: Array) -> Iterator[tuple[Part, Array]]:
    return ((part, counts[span]) for part, span in side.spans())
