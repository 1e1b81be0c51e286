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
from evenkeel.jobs.data.cache.parts import CachedFile, Flaw
from evenkeel.jobs.data.cache.tables import (
    DOMAIN,
    Table,
    Tables,
    assign,
    constants_of,
    filled_table,
    join_keys,
    may_lack_labels,
    names_of,
    weight_column,
)
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.preprocessing import histories, joins
from evenkeel.jobs.data.preprocessing.labels import NO_LABEL, refuse_unfit_sources
from evenkeel.jobs.data.preprocessing.remaps import Remaps
from evenkeel.jobs.data.preprocessing.row_checks import vet
from evenkeel.jobs.data.preprocessing.row_weights import RowWeighting
from evenkeel.jobs.data.readers.chunk import folded
from evenkeel.jobs.data.row_set import Fitted, RowSet
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.common.errors import InputError

_UNWEIGHTED = {"label": None, "labelled": True, "weight": 1.0, "weight_column": None}


class NewRows(RowSet):
    """Every row of the input, in order. A row's key is its position."""

    def __init__(self, fitted: Fitted, absent: list[str], remarks: list[str]) -> None:
        table = fitted.tables.train
        widths = {name: feature.width for name, feature in fitted.layout.features.items()}
        vetting = vet(fitted.tables, fitted.rule, widths, fitted.remaps, is_training=False)[table.name]
        super().__init__(table, fitted, RowWeighting(), vetting.rows)
        reasons = {(flaw.file, flaw.line): flaw for flaw in reversed(vetting.flaws)}
        self.flaws: dict[int, Flaw] = {key: reasons[self.place(key)] for key in vetting.rows.tolist()}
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
        return filled_table(name, files, columns)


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
        stored, label = self.stored, self.stored.rule.column if self.labels else None
        columns = {name: stored.columns[name] for name in self.features}
        roles = [c for name, own in stored.histories.items() if name in columns for c in (own.by, own.time)]
        wanted = names_of([*columns.values(), *roles, *join_keys(self.job.data), *([label] if label else [])])
        is_windowed = any(column.window for column in columns.values())
        inputs = inputs_of(given, None if is_windowed else self.job.data.train[0], wanted)
        if not self.labels:
            inputs = [replace(own, options=own.options.model_copy(update=_UNWEIGHTED)) for own in inputs]
        is_running_text = is_windowed and inputs[0].cells is None
        header = wanted if is_running_text else inputs[0].header(wanted)
        header = [*header, *constants_of(inputs[0].options, columns)]
        present = set(map(folded, header))

        def has(column: Column) -> bool:
            return folded(column.sources[0]) in present

        built = {
            name: own for name, own in stored.histories.items() if name in columns and not has(columns[name])
        }
        lacking = [column for name, column in columns.items() if name not in built and not has(column)]
        sides = [side for side in self._sides(lacking) if has(side.key) or not self.allow_absent]
        present |= {folded(name) for side in sides for name in side.header}
        absent = [
            name
            for name, column in columns.items()
            if (self.allow_absent or (name == DOMAIN and name in self.job.model.targets()))
            and not (folded(built[name].by.name) in map(folded, header) if name in built else has(column))
        ]
        built = {name: own for name, own in built.items() if name not in absent}
        own, *joined = assign(
            {name: column for name, column in columns.items() if name not in built and name not in absent},
            [header, *(side.header for side in sides)],
            [inputs[0].path, *(side.path for side in sides)],
        )
        used = [(side, supplied) for side, supplied in zip(sides, joined, strict=True) if supplied]
        needed = [*own.values(), *(side.key for side, _ in used), *(Column(n, "verbatim") for n in self.keep)]
        for history in built.values():
            needed += [history.by, *([history.time] * (folded(history.time.name) in map(folded, header)))]
        if label and may_lack_labels(self.job) and not self._any_has(label, inputs, wanted):
            label = None
        files = [self._prepared(each, needed, own, label) for each in inputs]
        tables = Tables(
            train=filled_table("input", files, own, built),
            sets={},
            sides=[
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
        data, wanted = self.job.data, names_of(lacking)
        for number, (join, key) in enumerate(zip(data.join, join_keys(data), strict=True) if lacking else ()):
            try:
                inputs = inputs_of(join, None, ())
            except InputError:
                if (copy := self.stored.side_copy(number, join)) is None:
                    raise
                yield _Side(key, names_of(copy[1]), copy[0][0].path, [], copy[0])
            else:
                yield _Side(key, inputs[0].header([*wanted, key.name]), inputs[0].path, inputs, [])

    def _prepared(
        self, each: Input, needed: list[Column], own: dict[str, Column], label: Column | None
    ) -> CachedFile:
        roles = [label if each.options.reads_labels else None, weight_column(each.options)]
        columns = [*needed, *(column for column in roles if column)]
        return each.prepared(self.scratch, columns, constants_of(each.options, own))

    @staticmethod
    def _any_has(label: Column, inputs: list[Input], wanted: list[str]) -> bool:
        return any(folded(label.name) in map(folded, each.header(wanted)) for each in inputs)

    def _looked_up(self, tables: Tables, absent: list[str], remarks: list[str]) -> NewRows:
        stored, remaps = self.stored, Remaps(self.scratch)
        rule = replace(stored.rule, absent=1.0 if self.labels else NO_LABEL)
        refuse_unfit_sources(tables.train, rule)
        remarks = remarks + joins.write_joins(tables, remaps)
        for table in tables.all:
            for name, column in table.columns.items():
                if column.kind in ("id", "ids"):
                    remaps.write(
                        table, name, column, stored.look_up(stored.layout.features[name].table or name)
                    )
        for name in tables.train.histories:
            histories.match_users(tables.train, name, stored.logs[name].users, remaps)
        return NewRows(Fitted(tables, stored.layout, remaps, rule, stored.logs), absent, remarks)
