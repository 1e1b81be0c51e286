"""The profiles of a table's files. They are read from the cache as they are needed, so memory stays flat."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evenkeel.jobs.data.cache.parts import CachedFile
from evenkeel.jobs.data.cache.profiling import profiled_names
from evenkeel.jobs.data.cache.schema_changes import added_columns
from evenkeel.jobs.data.cache.tables import Table, Tables
from evenkeel.jobs.data.findings.series import Series
from evenkeel.jobs.data.findings.statistics import (
    REPEATS_OF_EARLIER_FILES,
    UNDEFINED,
    Baseline,
    Role,
    Statistic,
    estimate_share,
)
from evenkeel.jobs.data.preprocessing.labels import NO_LABEL, LabelEncoder
from evenkeel.jobs.data.profiles.hash_sample import HashSample
from evenkeel.jobs.data.profiles.ids import Ids
from evenkeel.jobs.data.profiles.profile import WHOLE_ROWS, ColumnProfile, Profile, merge_profiles
from evenkeel.jobs.spec.data import Source
from evenkeel.monitor.common.arrays import Array

Measurements = dict[str, dict[str, Series]]
"""By column, and then by the name of the statistic."""

_MAX_KEPT_COLUMNS, _MAX_POOLED_FILES = 2000, 64
_MAX_DESIGN_EFFECT = 200


class FileLabels(NamedTuple):
    mode: str
    is_one_class: bool
    changes: int


class ProfiledTable:
    """In these profiles the label's ids are class numbers, also where a source gives one label to all its rows.

    A file has no profile of a column that was added after it, so those rows do not count as missing.
    """

    def __init__(
        self,
        table: Table,
        tables: Tables,
        encoder: LabelEncoder,
        files: Sequence[CachedFile] | None = None,
        profiles: Sequence[Profile] | None = None,
        *,
        excluded_files: int = 0,
    ) -> None:
        """`files` chooses some of the table's files, and `profiles` stands in for those that the cache has."""
        self.name = table.name
        self.files = list(table.files if files is None else files)
        self.excluded_files = excluded_files
        """The number of further files that the user has excluded from the run."""
        self.paths = [str(file.path) for file in self.files]
        self.label = tables.label.name if tables.label and table not in tables.side_tables else None
        self.classes = encoder.classes
        self.features = {name: profiled_names(column) for name, column in table.columns.items()}
        """The columns that each feature reads."""
        self._encoder, self._given = encoder, profiles
        self._files_before = {name: set(map(id, own)) for name, own in added_columns(self.files).items()}
        self._kept: dict[int, Profile] = {}
        self._kept_columns = 0
        self.ranges: dict[str, Array] = {}
        """For each column of numbers, the lowest and the highest value of each file."""
        self.labels_by_file: list[FileLabels | None] = []
        self.total = merge_profiles(map(self._load_and_summarize, range(len(self.files))))
        self.rows = np.array([own.rows for own in profiles] if profiles else [own.rows for own in self.files])
        self.roles: dict[str, Role] = dict.fromkeys(self.total.columns, "other")
        times = [tables.split, tables.recency, *(history.time for history in table.histories.values())]
        self.roles |= {column.name: "time" for column in times if column and column.kind == "time"}
        self.roles |= {name: "feature" for names in self.features.values() for name in names}
        self.roles[WHOLE_ROWS] = "rows"
        if self.label:
            self.roles[self.label] = "label"
        if table not in tables.side_tables:
            self.roles |= {rule.column.name: "label" for rule in tables.labels.binary_tasks}
        self.roles = {name: role for name, role in self.roles.items() if name in self.total.columns}

    @property
    def all_files(self) -> Array:
        return np.ones(len(self.files), bool)

    @cached_property
    def short_names(self) -> list[str]:
        """The paths without the folder that they share."""
        shared = os.path.commonpath([Path(path).absolute().parent for path in self.paths])
        return [os.path.relpath(path, shared) for path in self.paths]

    @cached_property
    def similar_files(self) -> list[Array]:
        """Masks of files that the job declares alike. If each file holds one class, they share that too."""
        groups: dict[object, Array] = {}
        is_split_by_class = all(own.is_one_class for own in self.labels_by_file if own)
        for number, (file, labels) in enumerate(zip(self.files, self.labels_by_file, strict=True)):
            own = file.options
            key = (own.labelled, own.label, own.domain, own.weight) if isinstance(own, Source) else ()
            own_class = labels.mode if labels and is_split_by_class else None
            groups.setdefault((key, own_class), ~self.all_files)[number] = self.rows[number] > 0
        return [group for group in groups.values() if group.sum() > 1]

    def baseline(self, profile: ColumnProfile, *, is_sample: bool = False) -> Baseline:
        """Rows of one visit resemble each other, so together they tell less than as many independent rows.

        A table that is sorted by a column has very long runs of it, and as a whole still shows its distribution. A
        sample of such a table need not.
        """
        correlation = 1 - 1 / profile.run_length
        # A row is more likely to lie in a long visit, which doubles the length that counts.
        effect = max(profile.run_length, 1 + 2 * (self._visit_length - 1) * correlation)
        return Baseline(profile, effect if is_sample else min(effect, _MAX_DESIGN_EFFECT))

    @cached_property
    def _visit_length(self) -> float:
        """The mean number of consecutive rows that share a user, a session or another id of which there are many."""
        columns = [own for own in self.total.columns.values() if own.ids and not own.ids.are_categories]
        return min(max((own.run_length for own in columns), default=1), _MAX_DESIGN_EFFECT)

    def profile(self, number: int) -> Profile:
        if number in self._kept:
            return self._kept[number]
        file = self.files[number]
        profile = self._with_classes(self._given[number] if self._given else file.profile(), number)
        if added := {name for name, older in self._files_before.items() if id(file) in older}:
            profile = _without_columns(profile, added)
        if self._kept_columns < _MAX_KEPT_COLUMNS:
            self._kept[number] = profile
            self._kept_columns += len(profile.columns)
        return profile

    def profiles(self) -> Iterator[Profile]:
        return map(self.profile, range(len(self.files)))

    def pooled(self, name: str, files: Array) -> ColumnProfile:
        """Merge a column over the files of a mask. Of very many files, it takes some that are evenly spread."""
        if files.all():
            return self.total.columns[name]
        numbers = np.flatnonzero(files & (self.rows > 0))
        profiles = map(self.profile, numbers[:: -(-len(numbers) // _MAX_POOLED_FILES) or 1].tolist())
        return ColumnProfile.merged([own.columns[name] for own in profiles if name in own.columns])

    def measure(self, baselines: Mapping[str, Baseline], statistics: Sequence[Statistic]) -> Measurements:
        """Measure each file's columns against their baselines, in one pass over the files."""
        wanted = [(name, own) for name in baselines for own in statistics if self.roles[name] in own.roles]
        found = np.full((len(wanted), 2, len(self.files)), np.nan)
        for number, profile in enumerate(self.profiles()):
            for row, (name, statistic) in enumerate(wanted):
                if name in profile.columns:
                    found[row, :, number] = statistic.measure(profile.columns[name], baselines[name])
        measurements: Measurements = {name: {} for name in baselines}
        for (name, statistic), (values, errors) in zip(wanted, found, strict=True):
            if statistic is REPEATS_OF_EARLIER_FILES:
                measurements[name][statistic.name] = self.repeats_of_earlier_files
            elif np.isfinite(values).any():
                measurements[name][statistic.name] = Series(values=values, errors=errors)
        return measurements

    def seen_before(
        self, known: Mapping[str, HashSample | None], *, accumulate: bool = True
    ) -> dict[str, Series]:
        """Measure for some columns the share of each file's distinct values that are among the `known` ones.

        With `accumulate`, the values of each file are known to the files after it.
        """
        seen = dict(known)
        found = {name: np.full((2, len(self.files)), np.nan) for name in known}
        for number, profile in enumerate(self.profiles()):
            for name, before in seen.items():
                if sample := name in profile.columns and profile.columns[name].distinct_values:
                    shared, compared = sample.overlap(before) if before else (0, 0)
                    found[name][:, number] = (
                        estimate_share(shared / compared, compared) if compared else UNDEFINED
                    )
                    if accumulate:
                        seen[name] = HashSample.merged([before, sample]) if before else sample
        return {name: Series(values=values, errors=errors) for name, (values, errors) in found.items()}

    @cached_property
    def repeats_of_earlier_files(self) -> Series:
        return self.seen_before({WHOLE_ROWS: None})[WHOLE_ROWS]

    def _load_and_summarize(self, number: int) -> Profile:
        """Return a file's profile, and keep the few numbers of it that several checks need."""
        profile = self.profile(number)
        for name, column in profile.columns.items():
            if column.numbers:
                if name not in self.ranges:
                    self.ranges[name] = np.full((2, len(self.files)), np.nan)
                self.ranges[name][:, number] = column.numbers.low, column.numbers.high
        label = profile.columns.get(self.label or "")
        self.labels_by_file.append(
            FileLabels(label.ids.mode, not label.variety, label.changes) if label and label.ids else None
        )
        return profile

    def _with_classes(self, profile: Profile, number: int) -> Profile:
        source, rows = self.files[number].options, profile.rows
        if not self.label or not rows or not isinstance(source, Source):
            return profile
        counts: Counter[str] = Counter()
        column = profile.columns.get(self.label) if source.reads_labels else None
        if column is None:
            if (constant := self._encoder.encode_constant(source)) == NO_LABEL:
                return profile
            column, counts[f"{constant:.0f}"] = ColumnProfile(rows=rows), rows
        elif column.ids:
            names = list(column.ids.frequent)
            for name, own in zip(names, self._encoder.encode_names(names).tolist(), strict=True):
                if own == own:
                    counts[f"{own:.0f}"] += column.ids.frequent[name]
        sample = HashSample.of(
            np.array(list(map(int, counts)), np.uint64), np.array(list(counts.values()), int)
        )
        ids = (
            Ids(count=counts.total(), frequent=dict(counts.most_common()), sample=sample, returning_rows=1)
            if counts
            else None
        )
        return Profile(columns=profile.columns | {self.label: column.model_copy(update={"ids": ids})})


def _without_columns(profile: Profile, names: set[str]) -> Profile:
    """Rows with fewer columns are more often equal, so their repeats are not counted either."""
    columns = {name: own for name, own in profile.columns.items() if name not in names}
    return Profile(columns=columns | {WHOLE_ROWS: ColumnProfile(rows=profile.rows)})
