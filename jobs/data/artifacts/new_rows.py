"""Rows that a run has not seen, read with its frozen vocabularies and transforms."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.artifacts.inputs import Given, Input, inputs_of
from evenkeel.jobs.data.cache.cells import Column
from evenkeel.jobs.data.cache.parts import CachedFile, RowError
from evenkeel.jobs.data.cache.tables import (
    DOMAIN,
    Table,
    Tables,
    assign_features,
    build_table,
    constant_columns,
    join_keys,
    may_lack_labels,
    source_column_names,
    weight_column,
)
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.preprocessing import histories, joins
from evenkeel.jobs.data.preprocessing.labels import NO_LABEL, check_source_labels
from evenkeel.jobs.data.preprocessing.remaps import Remaps
from evenkeel.jobs.data.preprocessing.row_checks import check_rows
from evenkeel.jobs.data.preprocessing.row_weights import RowWeighting
from evenkeel.jobs.data.readers.chunk import normalize_name
from evenkeel.jobs.data.row_set import RowSet, RowSetContext
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.common.errors import InputError

_UNWEIGHTED = {"label": None, "labelled": True, "weight": 1.0, "weight_column": None}


class NewRows(RowSet):
    """Every row of the input, in order. A row's key is its position."""

    def __init__(self, fitted: RowSetContext, absent: list[str], remarks: list[str]) -> None:
        table = fitted.tables.train
        widths = {name: feature.width for name, feature in fitted.layout.features.items()}
        vetting = check_rows(fitted.tables, fitted.label_encoder, widths, fitted.remaps, is_training=False)[
            table.name
        ]
        super().__init__(table, fitted, RowWeighting(), vetting.rows)
        reasons = {(flaw.file, flaw.line): flaw for flaw in reversed(vetting.row_errors)}
        self.row_errors: dict[int, RowError] = {
            key: reasons[self.place(key)] for key in vetting.rows.tolist()
        }
        """Why each row of `set_aside` cannot be used."""
        self.absent = absent
        """The features that were asked for and have no column. They read as missing."""
        self.remarks = remarks

    def batches(self, size: int) -> Iterator[Rows]:
        """Unusable rows are among them, with missing values in their bad cells."""
        for start in range(0, self.size, size):
            yield self.read(np.arange(start, min(start + size, self.size)))

    def verbatim(self, name: str) -> pa.ChunkedArray:
        """A column that `keep` named, as text."""
        return pa.chunked_array([part.stored(Column(name, "verbatim")) for part in self._table.parts])


@contextmanager
def new_rows(
    stored: StoredFeatures,
    job: Job,
    given: Given,
    *,
    features: Collection[str] | None = None,
    labels: bool = False,
    keep: Sequence[str] = (),
    allow_absent: bool = False,
) -> Iterator[NewRows]:
    """Reads a path or glob, sources, or a mapping from columns to their cells, into a temporary folder.

    Features other than `features` read as missing. With `labels`, rows have their labels, their weights and
    the model's targets. Without, each label is -1. Raises `InputError`.
    """
    if features is None:
        features = [name for name in stored.columns if labels or name not in job.model.targets()]
    with TemporaryDirectory(prefix="evenkeel-rows-") as scratch:
        try:
            rows = _Opener(stored, job, Path(scratch), features, labels, keep, allow_absent).opened(given)
        except OSError as error:
            raise InputError(
                f"{error.filename or scratch} cannot be used: {error.strerror or error}. "
                "If the disk is full, set TMPDIR to another folder."
            ) from None
        yield rows


@dataclass(frozen=True)
class _Side:
    """A side table's files, or the run's copy where those are gone."""

    key: Column
    header: list[str]
    path: Path
    inputs: list[Input]
    copy: list[CachedFile]

    def table(self, name: str, scratch: Path, columns: dict[str, Column]) -> Table:
        wanted = [*columns.values(), self.key]
        files = self.copy or [own.prepared(scratch, wanted, {}) for own in self.inputs]
        return build_table(name, files, columns)


@dataclass(frozen=True)
class _Opener:
    stored: StoredFeatures
    job: Job
    scratch: Path
    features: Collection[str]
    labels: bool
    keep: Sequence[str]
    allow_absent: bool

    def opened(self, given: Given) -> NewRows:
        stored, label = self.stored, self.stored.label_encoder.column if self.labels else None
        columns = {name: stored.columns[name] for name in self.features}
        roles = [c for name, own in stored.histories.items() if name in columns for c in (own.by, own.time)]
        wanted = source_column_names(
            [*columns.values(), *roles, *join_keys(self.job.data), *([label] if label else [])]
        )
        is_windowed = any(column.window for column in columns.values())
        inputs = inputs_of(given, None if is_windowed else self.job.data.train[0], wanted)
        if not self.labels:
            inputs = [replace(own, options=own.options.model_copy(update=_UNWEIGHTED)) for own in inputs]
        is_running_text = is_windowed and inputs[0].cells is None
        header = wanted if is_running_text else inputs[0].header(wanted)
        header = [*header, *constant_columns(inputs[0].options, columns)]
        present = set(map(normalize_name, header))

        def has(column: Column) -> bool:
            return normalize_name(column.sources[0]) in present

        built = {
            name: own for name, own in stored.histories.items() if name in columns and not has(columns[name])
        }
        lacking = [column for name, column in columns.items() if name not in built and not has(column)]
        sides = [side for side in self._sides(lacking) if has(side.key) or not self.allow_absent]
        present |= {normalize_name(name) for side in sides for name in side.header}
        absent = [
            name
            for name, column in columns.items()
            if (self.allow_absent or (name == DOMAIN and name in self.job.model.targets()))
            and not (
                normalize_name(built[name].by.name) in map(normalize_name, header)
                if name in built
                else has(column)
            )
        ]
        built = {name: own for name, own in built.items() if name not in absent}
        own, *joined = assign_features(
            {name: column for name, column in columns.items() if name not in built and name not in absent},
            [header, *(side.header for side in sides)],
            [inputs[0].path, *(side.path for side in sides)],
        )
        used = [(side, supplied) for side, supplied in zip(sides, joined, strict=True) if supplied]
        needed = [*own.values(), *(side.key for side, _ in used), *(Column(n, "verbatim") for n in self.keep)]
        for history in built.values():
            needed += [
                history.by,
                *([history.time] * (normalize_name(history.time.name) in map(normalize_name, header))),
            ]
        if label and may_lack_labels(self.job) and not self._any_has(label, inputs, wanted):
            label = None
        files = [self._prepared(each, needed, own, label) for each in inputs]
        tables = Tables(
            train=build_table("input", files, own, built),
            sets={},
            side_tables=[
                side.table(f"join {n}", self.scratch, supplied) for n, (side, supplied) in enumerate(used)
            ],
            keys=[side.key for side, _ in used],
            label=label,
            split=None,
            reweighted=[],
        )
        gone = [f"{side.path} is gone, so the run's copy of it is joined." for side, _ in used if side.copy]
        return self._looked_up(tables, absent, gone)

    def _sides(self, lacking: list[Column]) -> Iterator[_Side]:
        data, wanted = self.job.data, source_column_names(lacking)
        for number, (join, key) in enumerate(zip(data.join, join_keys(data), strict=True) if lacking else ()):
            try:
                inputs = inputs_of(join, None, ())
            except InputError:
                if (copy := self.stored.side_copy(number, join)) is None:
                    raise
                yield _Side(key, source_column_names(copy[1]), copy[0][0].path, [], copy[0])
            else:
                yield _Side(key, inputs[0].header([*wanted, key.name]), inputs[0].path, inputs, [])

    def _prepared(
        self, each: Input, needed: list[Column], own: dict[str, Column], label: Column | None
    ) -> CachedFile:
        roles = [label if each.options.reads_labels else None, weight_column(each.options)]
        columns = [*needed, *(column for column in roles if column)]
        return each.prepared(self.scratch, columns, constant_columns(each.options, own))

    @staticmethod
    def _any_has(label: Column, inputs: list[Input], wanted: list[str]) -> bool:
        return any(normalize_name(label.name) in map(normalize_name, each.header(wanted)) for each in inputs)

    def _looked_up(self, tables: Tables, absent: list[str], remarks: list[str]) -> NewRows:
        stored, remaps = self.stored, Remaps(self.scratch)
        rule = replace(stored.label_encoder, absent=1.0 if self.labels else NO_LABEL)
        check_source_labels(tables.train, rule)
        remarks = remarks + joins.write_joins(tables, remaps)
        for table in tables.all:
            for name, column in table.columns.items():
                if column.kind in ("id", "ids"):
                    remaps.write(
                        table, name, column, stored.lookup_for(stored.layout.features[name].table or name)
                    )
        for name in tables.train.histories:
            histories.match_users(tables.train, name, stored.history_indexes[name].users, remaps)
        return NewRows(
            RowSetContext(tables, stored.layout, remaps, rule, stored.history_indexes), absent, remarks
        )
