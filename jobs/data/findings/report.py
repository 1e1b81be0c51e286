"""Checks all of a job's data before a run, and gives what the run shows and stores of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from evenkeel.jobs.data.cache.profiling import profile_part
from evenkeel.jobs.data.cache.tables import Table
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.findings import outliers, rows, summary
from evenkeel.jobs.data.findings.checks import check_sample, check_table
from evenkeel.jobs.data.findings.columns import Comparison
from evenkeel.jobs.data.findings.next_reference import make_reference
from evenkeel.jobs.data.findings.reference import Reference, load_reference, store_profile
from evenkeel.jobs.data.findings.table import ProfiledTable
from evenkeel.jobs.data.findings.unknown_ids import KnownIds, check_join
from evenkeel.jobs.data.findings.wording import Found
from evenkeel.jobs.data.order import ListedSplit
from evenkeel.jobs.data.profiles.profile import ColumnProfile, Profile, merge_profiles
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import DataChecked, DataFinding

_SAMPLED_ROWS = 100_000


@dataclass
class DataReport:
    """The constructor runs every check. `parent` is the folder whose `features` the run inherits."""

    job: Job
    data: Dataset
    parent: Path | None = None
    masked: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each table, the numbers of the files that the user has excluded from a run that had begun."""
    unread_files: Mapping[str, int] = field(default_factory=dict)
    """For each table, how many files the user excluded before the run began."""

    def __post_init__(self) -> None:
        self.findings: list[DataFinding] = []
        self.notices: list[str] = []
        self._inherited = load_reference(RunFolder(self.parent).features) if self.parent else None
        self._reference = Reference(tables={})
        if self.parent and not self._inherited:
            self.notices.append(
                "The parent has no data profile, so the data is compared only with its normalisation."
            )
        tables = self.data.tables
        self._train, *self._sides = map(self._open, (tables.train, *tables.side_tables))
        self._sets = {name: self._open(table) for name, table in tables.sets.items()}
        self._check_training_rows()
        for key, side in zip(tables.keys, self._sides, strict=True):
            self._check_side_table(key.name, side)
        self._check_validation_rows()

    def event(self, parent_run: str | None) -> DataChecked:
        inherited = self._inherited.tables if self._inherited else {}
        validation = next(iter(self._sets.values()), None)
        return DataChecked(
            findings=self.findings,
            reference=parent_run if inherited else None,
            features={
                name: stats
                for table in (self._train, *self._sides)
                for name, stats in summary.feature_stats(
                    table, inherited.get(table.name), validation, self.job.data.validation.share
                ).items()
            },
            files=summary.file_stats(self._train, inherited.get(self._train.name)),
        )

    def profile(self) -> dict[str, Any]:
        """Return the profile as users read it, in `check --json` and in the run folder."""
        return {
            "train": summary.describe_table(self._train),
            "validation": {name: summary.describe_table(table) for name, table in self._sets.items()},
            "join": [summary.describe_table(table) for table in self._sides],
        }

    def columns_of(self, feature: str) -> list[ColumnProfile]:
        """Return the profiles of the columns that a feature reads. A history has none of its own."""
        tables = self._train, *self._sides
        return [table.total.columns[name] for table in tables for name in table.features.get(feature, ())]

    def store(self, folder: RunFolder) -> None:
        store_profile(folder.features, self.profile(), self._reference)

    def _open(self, table: Table) -> ProfiledTable:
        masked = set(self.masked.get(table.name, ()))
        files = [file for number, file in enumerate(table.files) if number not in masked]
        excluded = len(masked) + self.unread_files.get(table.name, 0)
        encoder = self.data.features.label_encoder
        return ProfiledTable(table, self.data.tables, encoder, files, excluded_files=excluded)

    def _comparison(self, table: ProfiledTable) -> Comparison | None:
        reference = self._inherited.tables.get(table.name) if self._inherited else None
        return Comparison(reference.for_next_run(), "in the parent") if reference else None

    def _check_training_rows(self) -> None:
        spec, found = self.job.data, list[Found]()
        if spec.order == "files":
            found += rows.find_sorted_labels(
                self._train, max(self.job.train.batch_size, spec.shuffle_window or 0)
            )
        self._check(self._train, found)

    def _check_side_table(self, key: str, side: ProfiledTable) -> None:
        comparison = self._comparison(side)
        usual = comparison.reference if comparison else None
        share, found = check_join(key, self._train.total.columns[key], side, usual)
        is_explained = any(own.column == key for own in self.findings)
        unresolved = self._check(side, [found] if found and not is_explained else [])
        if usual and found and (is_explained or any(own is found for own in unresolved)):
            share = usual.joined[key]
        self._reference.tables[side.name].joined = {} if share is None else {key: share}

    def _check(self, table: ProfiledTable, others: list[Found]) -> list[Found]:
        """Check a table that supplies features, and make its reference. Return the findings that are not waived."""
        comparison = self._comparison(table)
        normalizations = outliers.normalizations(table, self.data.layout.features, self.job.model.inputs())
        if self.parent and not comparison:
            others = [*others, *outliers.find_unfit_normalization(table, normalizations)]
        known = KnownIds(table, comparison)
        found = check_table(table, comparison, known, {} if self.parent else normalizations, others)
        waived, unresolved = list[Found](), list[Found]()
        for own in found:
            (waived if self._add(table, own) else unresolved).append(own)
        inherited = comparison.reference if comparison else None
        self._reference.tables[table.name] = make_reference(table, inherited, known, waived, unresolved)
        return unresolved

    def _check_validation_rows(self) -> None:
        """Compare validation rows with training rows, without repeating the findings in the training rows.

        A finding that lets the run go on must not hide another fault of that column in the validation rows.
        """
        comparison = Comparison(self._reference.tables[self._train.name], "in training", is_sample=True)
        accept = self.job.accept
        blocking = (
            accept.rejecting(self.findings) if accept.data else [f for f in self.findings if not f.waived]
        )
        columns = {finding.column for finding in blocking}
        repeats = {
            (finding.column, kind) for finding in self.findings for kind in (finding.kind, "distribution")
        }
        for table in filter(None, [*self._sets.values(), self._latest_rows()]):
            found = check_sample(table, comparison)
            if table in self._sets.values():
                found += rows.find_shared_rows(table, self._train)
            for own in found:
                if own.column not in columns and (own.column, own.kind) not in repeats:
                    self._add(table, own)

    def _latest_rows(self) -> ProfiledTable | None:
        """Profile the rows that `by_time` holds out. Other shares are drawn at random, so they are like the rest."""
        tables, split = self.data.tables, self.data.order.split
        if not self.job.data.validation.by_time or not isinstance(split, ListedSplit) or not split.held:
            return None
        columns = [*tables.train.columns.values(), *tables.labels.columns]
        label = tables.labels.profiled(columns)
        columns += [column.item_weights for column in columns]
        keys = split.held_rows(np.unique(np.linspace(0, split.held - 1, _SAMPLED_ROWS).astype(np.int64)))
        by_file: dict[int, list[Profile]] = {id(file): [] for file in self._train.files}
        for number, own, _ in tables.train.pieces(keys):
            part = tables.train.parts[number]
            if id(part.file) in by_file:
                stored = {column: part.stored(column).take(own) for column in columns if part.has(column)}
                by_file[id(part.file)].append(profile_part(stored, part.lines[own], label))
        files = [file for file in self._train.files if by_file[id(file)]]
        if not files:
            return None
        profiles = [merge_profiles(by_file[id(file)]) for file in files]
        table = ProfiledTable(tables.train, tables, self.data.features.label_encoder, files, profiles)
        table.name = "held-out rows"
        return table

    def _add(self, table: ProfiledTable, found: Found) -> bool:
        """Record a finding, and return whether it is waived."""
        finding, paths = found.as_finding(table), found.paths_in(table)
        finding.waived = any(
            waiver.covers(finding.kind, finding.column, paths) for waiver in self.job.accept.waive
        )
        self.findings.append(finding)
        return finding.waived
