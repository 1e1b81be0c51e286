"""Fits a job's features to its tables, once for each combination of files and settings."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data import joins, leading_zeros
from evenkeel.jobs.data.cache import write_columns
from evenkeel.jobs.data.cells import Column
from evenkeel.jobs.data.features import FIRST_ID_ROW, UNKNOWN_ROW, Feature
from evenkeel.jobs.data.labels import label_rule
from evenkeel.jobs.data.parts import Part
from evenkeel.jobs.data.remaps import Remaps, hashed_into, positions_in
from evenkeel.jobs.data.selection import select
from evenkeel.jobs.data.statistics import (
    Uses,
    Vocabulary,
    fit_buckets,
    fit_numbers,
    longest_list,
    missing_cells,
)
from evenkeel.jobs.data.tables import Table, Tables, source_of
from evenkeel.jobs.data.vetting import usual_length, vet
from evenkeel.jobs.data.weighing import weigh
from evenkeel.jobs.spec.features import FeatureSpec
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.collectives import Array
from evenkeel.monitor.phrases import counted


def fit(folder: Path, tables: Tables, job: Job) -> dict[str, Any]:
    """Write vocabularies, remaps and lists of rows into the folder, and return its index."""
    specs, data, seed = job.model.inputs(), job.data, job.seed
    if data.leading_zeros is None:
        _compare_spellings(tables, specs)
    remaps = Remaps(folder)
    remarks = _shared_files(tables) + joins.write_joins(tables, remaps)
    holders = {name: table for table in (tables.train, *tables.sides) for name in table.columns}
    columns = {name: holders[name].columns[name] for name in specs}
    widths = {
        name: usual_length(holders[name], c) if c.kind == "numbers" else 1 for name, c in columns.items()
    }
    rule = label_rule(tables, data.label.at_least)
    vettings = vet(tables, rule, widths, remaps)
    for number, table in enumerate(tables.labelled):
        write_columns(folder / f"set-aside-{number}.arrow", {"row": pa.array(vettings[table.name].rows)})

    training = partial(
        _main_uses, tables.train, select(folder, tables, data, seed, rule, vettings["train"].rows)
    )
    weighed = weigh(tables, data, rule, training, needs_negatives=job.model.labels() != "clicks")
    if rule.column and any(source_of(p).reads_labels and not p.has(rule.column) for p in tables.train.parts):
        remarks.append(
            f"The training files have no column {rule.column.name}, so every row counts as a click."
        )
    by_table: dict[str, Uses] = {"train": training}
    for number, side in enumerate(tables.sides):
        counts, unmatched = joins.side_counts(tables, number, remaps, training)
        by_table[side.name] = partial(_side_uses, side, counts)
        remarks += unmatched

    fitter = _Fitter(folder, tables, specs, columns, {name: by_table[holders[name].name] for name in specs})
    features = [fitter.feature(name, widths[name]) for name in specs]
    return {
        "features": [asdict(feature) for feature in features],
        "columns": {name: asdict(column) for name, column in columns.items()},
        "vocabularies": fitter.vocabularies,
        "label": {"at_least": rule.at_least, "negative": rule.negative, "names": rule.names},
        "label_column": rule.column and asdict(rule.column),
        "weighing": asdict(weighed.weighing),
        "class_rows": weighed.rows,
        "unlabelled_rows": weighed.unlabelled,
        "positive_share": weighed.positive_share,
        "missing": fitter.missing,
        "first_missing": fitter.first_missing,
        "set_aside": sum(vetting.count for vetting in vettings.values()),
        "flaws": [flaw for vetting in vettings.values() for flaw in vetting.flaws],
        "remarks": remarks + weighed.remarks + fitter.remarks + _imputed(features, fitter.missing),
    }


class _Fitter:
    def __init__(
        self,
        folder: Path,
        tables: Tables,
        specs: dict[str, FeatureSpec],
        columns: dict[str, Column],
        uses: dict[str, Uses],
    ) -> None:
        self.vocabularies: dict[str, str] = {}
        self.missing: dict[str, int] = {}
        self.first_missing: dict[str, str] = {}
        self.remarks: list[str] = []
        self._folder, self._tables, self._specs, self._columns, self._uses = (
            folder,
            tables,
            specs,
            columns,
            uses,
        )
        self._sizes: dict[str, int] = {}

    def feature(self, name: str, width: int) -> Feature:
        spec, column, uses = self._specs[name], self._columns[name], self._uses[name]
        self.missing[name], self.first_missing[name] = missing_cells(column, width, uses)
        if spec.buckets:
            return fit_buckets(name, spec, column, uses)
        if spec.table is None:
            return fit_numbers(name, spec, column, width, uses)
        if column.kind == "ids":
            longest = longest_list(column, uses)
            width = min(longest, spec.max_length)
            if longest > width:
                self.remarks.append(
                    f"{name} has texts of up to {longest:,} tokens; each keeps its first {width:,}."
                    if column.tokens
                    else f"{name} has lists of up to {longest:,} ids; each keeps its last {width:,}."
                )
        if spec.table not in self._sizes:
            self._sizes[spec.table] = self._write_table(spec.table)
        return Feature(
            name=name,
            kind="id" if spec.kind == "id" else "ids",
            tokens=column.tokens or None,
            width=width,
            table=spec.table,
            vocabulary_size=FIRST_ID_ROW + self._sizes[spec.table],
            is_hashed=self._specs[spec.table].hash_buckets is not None,
            dim=spec.dim,
            pooling="none" if spec.encoder == "lstm" else spec.pooling,
        )

    def _write_table(self, owner: str) -> int:
        """Maps the ids of all features that share the table to its rows. Returns how many it has for ids."""
        spec, sharing = self._specs[owner], [name for name, s in self._specs.items() if s.table == owner]
        if spec.hash_buckets:
            size, look_up = spec.hash_buckets, hashed_into(spec.hash_buckets, FIRST_ID_ROW, UNKNOWN_ROW)
        else:
            vocabulary = Vocabulary()
            for name in sharing:
                vocabulary.learn(self._columns[name], self._specs[name].max_length, self._uses[name])
            ids = vocabulary.ids(spec.min_count, spec.most_ids, pa.array([], pa.string()))
            self.vocabularies[owner] = f"vocabulary-{len(self.vocabularies)}.arrow"
            write_columns(self._folder / self.vocabularies[owner], {"id": ids})
            size, look_up = len(ids), positions_in(ids, FIRST_ID_ROW, UNKNOWN_ROW)
            if not size:
                why = (
                    "is empty in all training rows"
                    if spec.min_count == 1
                    else "has no id that reaches min_count"
                )
                self.remarks.append(f"{owner} {why}, so every id is the unknown one.")
        for name in sharing:
            for table in (table for table in self._tables.all if name in table.columns):
                Remaps(self._folder).write(table, name, table.columns[name], look_up)
        return size


def _compare_spellings(tables: Tables, specs: dict[str, FeatureSpec]) -> None:
    for key, side in zip(tables.keys, tables.sides, strict=True):
        leading_zeros.refuse_disagreement([(file, key) for t in (*tables.labelled, side) for file in t.files])
    for owner in dict.fromkeys(spec.table for spec in specs.values() if spec.table and not spec.buckets):
        leading_zeros.refuse_disagreement(
            [
                (file, column)
                for table in tables.all
                for name, column in table.columns.items()
                if specs[name].table == owner and not column.tokens
                for file in table.files
            ]
        )


def _shared_files(tables: Tables) -> list[str]:
    training = {file.fingerprint for file in tables.train.files}
    return [
        f"{file.path} is trained on too, so the scores of {name} will flatter the model."
        for name, table in tables.sets.items()
        for file in table.files
        if file.fingerprint in training and file.index["rows"]
    ]


def _imputed(features: list[Feature], missing: dict[str, int]) -> list[str]:
    names = [feature.name for feature in features if missing[feature.name] and not feature.has_ids]
    if not names:
        return []
    subject = (
        f"{names[0]} has"
        if len(names) == 1
        else f"{names[0]} and {counted(len(names) - 1, 'more feature')} have"
    )
    return [f"{subject} {counted(sum(missing[name] for name in names), 'empty cell')}; the mean stands in."]


def _main_uses(table: Table, is_used: list[Array]) -> Iterator[tuple[Part, Array]]:
    for part, bits in zip(table.parts, is_used, strict=True):
        yield part, np.unpackbits(bits, count=part.rows)


def _side_uses(side: Table, counts: Array) -> Iterator[tuple[Part, Array]]:
    return ((part, counts[span]) for part, span in side.spans())
