"""Rows that a run has not seen, read with its frozen vocabularies and transforms."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.artifacts.inputs import Input, header_of
from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.date_order import read_with_date_order
from evenkeel.jobs.data.cache.decimal_marks import check_decimal_marks
from evenkeel.jobs.data.cache.label_columns import LabelColumns
from evenkeel.jobs.data.cache.parts import CachedFile, RowError
from evenkeel.jobs.data.cache.tables import (
    Table,
    Tables,
    assign_features,
    build_table,
    constant_columns,
    join_keys,
    may_lack_labels,
    slice_column,
    source_column_names,
    weight_column,
)
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.files import DataFile, find_files
from evenkeel.jobs.data.preprocessing import histories, joins
from evenkeel.jobs.data.preprocessing.id_weights import check_id_weights
from evenkeel.jobs.data.preprocessing.labels import NO_LABEL, check_source_labels
from evenkeel.jobs.data.preprocessing.remaps import Remaps
from evenkeel.jobs.data.preprocessing.row_checks import check_rows
from evenkeel.jobs.data.preprocessing.row_weights import RowWeighting
from evenkeel.jobs.data.readers.chunk import has_column
from evenkeel.jobs.data.row_set import RowSet, RowSetContext
from evenkeel.jobs.spec.data import Source
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.models.classifier import DOMAIN
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.temporary import temporary_folder


class NewRows(RowSet):
    """Holds every row of the input, in order. A row's key is its position."""

    def __init__(self, context: RowSetContext, absent: list[str], notices: list[str]) -> None:
        tables, widths = context.tables, {name: f.width for name, f in context.layout.features.items()}
        bad = check_rows(
            tables, context.label_encoder, context.task_labels, widths, context.remaps, is_training=False
        )["input"]
        super().__init__(tables.train, context, RowWeighting(), bad.rows)
        errors = {(error.file, error.line): error for error in reversed(bad.row_errors)}
        self.row_errors: dict[int, RowError] = {key: errors[self.place(key)] for key in bad.rows.tolist()}
        """For the key of each row that cannot be used, the reason."""
        self.absent = absent
        """The features that were asked for and have no column. They read as missing."""
        self.notices = notices
        self.tables = tables

    def batches(self, size: int) -> Iterator[Rows]:
        """Yield all rows. An unusable one has missing values in its bad cells."""
        for start in range(0, self.size, size):
            yield self.read(np.arange(start, min(start + size, self.size)))

    def verbatim(self, name: str) -> pa.ChunkedArray:
        """Return a column that `keep` named, as text."""
        return pa.chunked_array([part.stored(Column(name, "verbatim")) for part in self._table.parts])


@contextmanager
def new_rows(
    stored: StoredFeatures,
    job: Job,
    inputs: Sequence[Input],
    *,
    features: Collection[str] | None = None,
    labels: bool = False,
    keep: Sequence[str] = (),
    allow_absent: bool = False,
) -> Iterator[NewRows]:
    """Parse the inputs into a temporary folder, and yield their rows. Raise `InputError` on bad input.

    Features other than `features` read as missing. With `labels`, rows have their labels and the model's targets,
    and otherwise each label is -1. With `allow_absent`, a feature may lack its column.
    """
    if features is None:
        served = job.model.served()
        features = [name for name in stored.columns if labels or name in served]
    with temporary_folder("rows") as scratch:
        try:
            rows = _Loader(stored, job, Path(scratch), features, labels, keep, allow_absent).load(inputs)
        except OSError as error:
            raise InputError(
                f"{error.filename or scratch} cannot be used: {error.strerror or error}. "
                "If the disk is full, set TMPDIR to another folder."
            ) from None
        yield rows


def model_columns(stored: StoredFeatures, job: Job) -> list[str]:
    """Return the name of every column that the model can read."""
    columns = [*stored.columns.values(), *join_keys(job.data), *stored.label_columns.columns]
    columns += [column for history in stored.histories.values() for column in (history.by, history.time)]
    return source_column_names(columns)


def apply_vocabularies(
    stored: StoredFeatures, tables: Tables, scratch: Path, *, labels: bool
) -> tuple[RowSetContext, list[str]]:
    """Join the tables and look up their ids in the run's frozen vocabularies. Also return the joins' notices."""
    remaps = Remaps(scratch)
    encoder = replace(stored.label_encoder, absent=1.0 if labels else NO_LABEL)
    check_source_labels(tables.train, encoder)
    notices = joins.write_joins(tables, remaps)
    for table in tables.all:
        for name, column in table.columns.items():
            if column.kind in ("id", "ids"):
                check_id_weights(stored.layout.features[name], [table])
                lookup = stored.lookup_for(stored.layout.features[name].table or name)
                remaps.write(table, name, column, lookup)
        for name in table.histories:
            histories.match_users(table, name, stored.history_indexes[name].users, remaps)
    return RowSetContext(
        tables, stored.layout, remaps, encoder, stored.task_labels, stored.history_indexes, stored.histories
    ), notices


@dataclass(frozen=True)
class _SideTable:
    """Has either the files of a join, or the run's copy of them if those are gone."""

    key: Column
    header: list[str]
    path: DataFile
    inputs: list[Input]
    copy: list[CachedFile]

    def load(self, name: str, scratch: Path, columns: dict[str, Column], slices: list[Column]) -> Table:
        needed = [*columns.values(), self.key, *(own for own in slices if has_column(self.header, own.name))]
        files = self.copy or [file.parse(scratch, needed, {}) for file in self.inputs]
        return build_table(name, files, columns)


@dataclass(frozen=True)
class _Loader:
    stored: StoredFeatures
    job: Job
    scratch: Path
    features: Collection[str]
    labels: bool
    keep: Sequence[str]
    allow_absent: bool

    def load(self, inputs: Sequence[Input]) -> NewRows:
        stored, labels = self.stored, self.stored.label_columns if self.labels else LabelColumns()
        slices = [slice_column(own.column) for own in self.job.data.slices if own.column and self.labels]
        columns = {name: stored.columns[name] for name in self.features}
        wanted = model_columns(stored, self.job)
        is_running_text = any(column.window for column in columns.values()) and inputs[0].cells is None
        header = wanted if is_running_text else header_of(inputs, wanted)
        header = [*header, *(name for file in inputs for name in constant_columns(file.options, columns))]

        lacking = {name: c for name, c in columns.items() if not has_column(header, c.sources[0])}
        histories = {name: history for name, history in stored.histories.items() if name in lacking}
        sides = list(self._side_tables(header, [c for name, c in lacking.items() if name not in histories]))
        side_columns = [name for side in sides for name in side.header]
        absent = [
            name
            for name, column in lacking.items()
            if (self.allow_absent or (name == DOMAIN and name in self.job.model.targets()))
            and not (
                has_column(header, histories[name].by.name)
                if name in histories
                else has_column(side_columns, column.sources[0])
            )
        ]
        direct, *joined = assign_features(
            {name: column for name, column in columns.items() if name not in (*histories, *absent)},
            [header, *(side.header for side in sides)],
            [inputs[0].path, *(side.path for side in sides)],
        )
        histories = {name: history for name, history in histories.items() if name not in absent}
        # A partial input, such as a list of items, joins every table that it can, for the columns to show.
        used = [
            (side, given)
            for side, given in zip(sides, joined, strict=True)
            if given or self.allow_absent or any(has_column(side.header, own.name) for own in slices)
        ]

        needed = [*direct.values(), *(side.key for side, _ in used)]
        needed += [Column(name, "verbatim") for name in self.keep]
        # Rows that bring a history of their own may still say whose it is.
        owners = [history.by for name, history in stored.histories.items() if name in columns]
        needed += [column for column in owners if has_column(header, column.name)]
        needed += [history.time for history in histories.values() if has_column(header, history.time.name)]
        needed += [own for own in slices if has_column(header, own.name)]
        if labels.main and may_lack_labels(self.job):
            name = labels.main.column.name
            if not any(has_column(file.header(wanted), name) for file in inputs):
                labels = replace(labels, main=None)
        needed += [rule.column for rule in labels.tasks.values()]
        tasks = [partial(self._parse, file, needed, direct, labels) for file in inputs]
        files = read_with_date_order(tasks, stored.spelling.date_orders)
        # A value from the command line or from Python has a decimal point, whatever the files have.
        from_files = [file for file, given in zip(files, inputs, strict=True) if given.cells is None]
        check_decimal_marks(from_files, stored.spelling.comma_columns)
        tables = Tables(
            train=build_table("input", files, direct, histories),
            sets={},
            side_tables=[
                side.load(f"join {n}", self.scratch, given, slices) for n, (side, given) in enumerate(used)
            ],
            keys=[side.key for side, _ in used],
            labels=labels,
            split=None,
            reweighted=[],
        )
        context, notices = apply_vocabularies(stored, tables, self.scratch, labels=self.labels)
        gone = [f"{side.path} is gone, so the run's copy of it is joined." for side, _ in used if side.copy]
        return NewRows(context, absent, gone + notices)

    def _side_tables(self, header: list[str], lacking: list[Column]) -> Iterator[_SideTable]:
        for number, (join, key) in enumerate(zip(self.job.data.join, join_keys(self.job.data), strict=True)):
            if not (has_column(header, key.name) if self.allow_absent else lacking):
                continue
            source = Source(**join.model_dump(exclude={"key"}))
            try:
                inputs = [Input(path, source) for path in find_files(join)]
            except InputError as error:
                if copy := self.stored.side_copy(number, join):
                    yield _SideTable(key, source_column_names(copy[1]), copy[0][0].path, [], copy[0])
                elif lacking:
                    advice = "The run joins this side table: restore it, or add its columns to the input."
                    raise InputError(f"{error} {advice}") from None
            else:
                names = header_of(inputs, [*source_column_names(lacking), key.name])
                yield _SideTable(key, names, inputs[0].path, inputs, [])

    def _parse(
        self,
        file: Input,
        needed: list[Column],
        features: dict[str, Column],
        labels: LabelColumns,
        month_first: Sequence[str] = (),
    ) -> CachedFile:
        label = labels.main.column if labels.main and file.options.reads_labels else None
        columns = [*needed, *filter(None, [label, weight_column(file.options)])]
        constants = constant_columns(file.options, features)
        return file.parse(
            self.scratch, columns, constants, labels.profiled(columns), self.stored.spelling, month_first
        )
