"""Finds files whose ids are new at far more than the usual rate, and keys that no longer join."""

import math
from collections.abc import Iterator

import numpy as np

from evenkeel.jobs.data.findings import calendar_columns
from evenkeel.jobs.data.findings.columns import Comparison
from evenkeel.jobs.data.findings.reference import REMEMBERED_RUNS, IdReference, TableReference
from evenkeel.jobs.data.findings.series import Series, find_unusual
from evenkeel.jobs.data.findings.statistics import estimate_share, share_limit
from evenkeel.jobs.data.findings.table import ProfiledTable
from evenkeel.jobs.data.findings.wording import Found, describe_files, format_id, format_share
from evenkeel.jobs.data.profiles.hash_sample import HashSample
from evenkeel.jobs.data.profiles.ids import Ids
from evenkeel.jobs.data.profiles.profile import ColumnProfile
from evenkeel.monitor.common.arrays import Array

# The standard error of a share that is measured on about 30 ids.
_RELIABLE = 0.09
_FILES_BEFORE = 3

# The limits on the share of known ids: where earlier runs show the usual share, and where it is only estimated.
_MEASURED = share_limit(
    lambda known: np.where(
        known > 0.02, np.maximum(1 - 3 * (1 - known) - 0.15, known * np.minimum(known, 0.4)), np.nan
    )
)
_ESTIMATED = share_limit(lambda known: np.where(known > 0.3, known / 3, np.nan))


class KnownIds:
    """For each column of ids, the share of each file's ids that the reference or an earlier file has."""

    def __init__(self, table: ProfiledTable, comparison: Comparison | None) -> None:
        self._table, self._comparison = table, comparison
        self._columns = {
            name: ids for name, own in table.total.columns.items() if (ids := own.ids) and name != table.label
        }
        inherited = comparison.reference.ids if comparison else {}
        self._references = {name: inherited[name] for name in self._columns if name in inherited}
        samples = {name: own.sample if (own := inherited.get(name)) else None for name in self._columns}
        self._known = table.seen_before(samples, accumulate=not (comparison and comparison.is_sample))

    def find(self) -> Iterator[Found]:
        for name, known in self._known.items():
            if self._follows_files(name):
                continue
            reference = self._references.get(name)
            usual, limit = self._usual_share(name), _ESTIMATED
            if reference and reference.known_by_run and self._comparison and not self._comparison.is_sample:
                # One run with unusual ids does not make them usual, and two do.
                usual, limit = np.full(len(usual), sorted(reference.known_by_run)[:2][-1]), _MEASURED
            edges = np.arcsin(np.sqrt(usual))
            if (files := find_unusual(known, edges, limit)).any():
                first = int(files.argmax())
                before, there = self._before(name, first)
                later = self._table.seen_before({name: before.sample}, accumulate=False)[name]
                files |= (np.arange(len(files)) > first) & (
                    later.values < (edges[first] + known.values[first]) / 2
                )
                after = self._table.pooled(name, files).ids
                assert after
                text = (
                    f"{format_share(unknown_share(after.sample, before.sample) or 0)} of the ids "
                    f"{describe_files(self._table, files)} are new, where up to {format_share(1 - usual[first])} "
                    "is usual"
                )
                # The most frequent ids show a changed spelling, such as a new prefix.
                if after.mode != before.mode:
                    text += f": {format_id(after.mode)}, against {format_id(before.mode)} {there}"
                yield Found("unknown_ids", name, files, text)

    def references(self, unresolved: set[str]) -> dict[str, IdReference]:
        """Return what the next run compares with. After a finding that was not waived, the old ids stay known."""
        found = {}
        for name, ids in self._columns.items():
            known, inherited = self._known[name], self._references.get(name)
            shares = _reliable_shares(known)
            late = shares[-max(1, len(shares) // 3) :] if len(self._table.files) > 2 else shares[:0]
            sample, by_run = ids.sample, []
            if inherited:
                by_run = [*inherited.known_by_run, *([float(shares.min())] if len(shares) else [])]
                if name in unresolved:
                    sample = HashSample.merged([sample, inherited.sample])
            found[name] = IdReference(
                sample=sample,
                known_within_run=float(np.median(late)) if len(late) else ids.returning,
                known_by_run=by_run[-REMEMBERED_RUNS:],
            )
        return found

    def _follows_files(self, name: str) -> bool:
        reference = self._comparison and self._comparison.reference.columns.get(name)
        return reference.follows_files if reference else calendar_columns.follows_files(self._table, name)

    def _usual_share(self, name: str) -> Array:
        """Estimate the usual share for each file: from the reference's own rows, or from the files before."""
        usual = np.full(len(self._table.files), np.nan)
        if reference := self._references.get(name):
            return np.full(len(usual), reference.known_within_run)
        known = self._known[name]
        shares = np.sin(known.values) ** 2
        for group in self._table.similar_files:
            first, *others = np.flatnonzero(group).tolist()
            column = self._table.profile(first).columns.get(name)
            recent = [column.ids.returning if column and column.ids else 0.0]
            for number in others:
                usual[number] = np.median(recent[-_FILES_BEFORE:])
                if known.errors[number] <= max(_RELIABLE, np.nanmin(known.errors, initial=np.inf)):
                    recent.append(shares[number])
        return usual

    def _before(self, name: str, first: int) -> tuple[Ids, str]:
        """Return the ids that were known before a file, and where they are."""
        is_earlier = np.arange(len(self._table.files)) < first
        is_sample = self._comparison and self._comparison.is_sample
        earlier = (
            None
            if is_sample or not self._table.rows[is_earlier].any()
            else self._table.pooled(name, is_earlier).ids
        )
        if not self._comparison or name not in self._references:
            assert earlier
            return earlier, "in the files before"
        samples = [self._references[name].sample, *([earlier.sample] if earlier else [])]
        column = self._comparison.reference.columns.get(name)
        named = (column and column.profile.ids) or earlier or self._columns[name]
        return named.model_copy(update={"sample": HashSample.merged(samples)}), self._comparison.place


def unknown_share(sample: HashSample, known: HashSample) -> float | None:
    """Return the share of a sample's distinct values that are not known, or None if the samples cannot tell."""
    shared, compared = sample.overlap(known)
    return 1 - shared / compared if compared else None


def check_join(
    key: str, rows: ColumnProfile, side: ProfiledTable, reference: TableReference | None
) -> tuple[float | None, Found | None]:
    """Return the share of the rows' keys that the side table has, and a finding in it if that has fallen."""
    keys = side.total.columns.get(key)
    if not rows.ids or not keys or not keys.ids:
        return None, None
    shared, compared = rows.ids.sample.overlap(keys.ids.sample)
    if not compared:
        return None, None
    usual = reference.joined.get(key, math.nan) if reference else math.nan
    value, error = estimate_share(shared / compared, compared)
    if not find_unusual(
        Series(values=np.array([value]), errors=np.array([error])), estimate_share(usual, 1)[0], _MEASURED
    )[0]:
        return shared / compared, None
    text = (
        f"{format_share(1 - usual)} of the keys have no row in the parent's side table, "
        f"{format_share(1 - shared / compared)} {describe_files(side, side.all_files)}"
    )
    return shared / compared, Found("unknown_ids", key, side.all_files, text)


def _reliable_shares(known: Series) -> Array:
    precise_enough = max(_RELIABLE, np.nanmin(known.errors, initial=np.inf))
    return np.asarray(np.sin(known.values[known.errors <= precise_enough]) ** 2)
