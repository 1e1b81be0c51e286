"""The profile of some rows: a part of a file, a file, or all files of a table."""

from collections.abc import Iterable, Sequence

from evenkeel.jobs.data.profiles.hash_sample import HashSample
from evenkeel.jobs.data.profiles.ids import Ids
from evenkeel.jobs.data.profiles.numbers import Numbers
from evenkeel.jobs.data.profiles.record import Record

# The key of the entry that describes whole rows. No column can have this name.
WHOLE_ROWS = "\0rows"
_MERGED_AT_ONCE = 32


class ColumnProfile(Record):
    """A column of numbers has `numbers`, and one of ids or labels has `ids`. Both are None if all cells are missing."""

    rows: int
    missing: float = 0
    """The number of rows whose cell is missing or empty. A list of numbers counts by its share of missing items."""
    changes: int = 0
    """How many values differ from the one before them. Few do if the rows are sorted or grouped."""
    numbers: Numbers | None = None
    ids: Ids | None = None
    lengths: Numbers | None = None
    """The lengths of the lists of ids that are not empty."""
    label_auc: float | None = None
    label_auc_rows: int = 0
    """How many rows of the rarer class that AUC was measured on."""
    hashes: HashSample | None = None
    """Only the entry `WHOLE_ROWS` has this: a sample of the distinct rows."""

    @classmethod
    def merged(cls, parts: Sequence["ColumnProfile"]) -> "ColumnProfile":
        if len(parts) == 1:
            return parts[0]
        numbers = [part.numbers for part in parts if part.numbers]
        ids = [part.ids for part in parts if part.ids]
        lengths = [part.lengths for part in parts if part.lengths]
        hashes = [part.hashes for part in parts if part.hashes]
        auc_rows = sum(part.label_auc_rows for part in parts)
        auc_sum = sum((part.label_auc or 0) * part.label_auc_rows for part in parts)
        return cls(
            rows=sum(part.rows for part in parts),
            missing=sum(part.missing for part in parts),
            changes=sum(part.changes for part in parts),
            numbers=Numbers.merged(numbers) if numbers else None,
            ids=Ids.merged(ids) if ids else None,
            lengths=Numbers.merged(lengths) if lengths else None,
            label_auc=auc_sum / auc_rows if auc_rows else None,
            label_auc_rows=auc_rows,
            hashes=HashSample.merged(hashes) if hashes else None,
        )

    @property
    def values(self) -> Numbers | Ids | None:
        return self.numbers or self.ids

    @property
    def distinct_values(self) -> HashSample | None:
        return self.ids.sample if self.ids else self.hashes

    @property
    def repeated_share(self) -> float:
        """For whole rows, the share of them that repeat another row."""
        if not self.hashes or not len(counts := self.hashes.counts):
            return 0.0
        # A few rows may have most of the copies, and the sample may miss those. The number of distinct rows does not.
        sampled = 1 - len(counts) / int(counts.sum())
        by_distinct = 1 - self.hashes.distinct / self.rows
        return by_distinct if by_distinct > sampled + 0.05 else sampled

    @property
    def variety(self) -> float:
        """The share of the values that are not the most frequent one. It is 0 for a constant column."""
        return 1 - self.values.mode_count / self.values.count if self.values else 0.0

    @property
    def run_length(self) -> float:
        """How many times rarer a change of value is than in shuffled rows, or a lower bound of that.

        It is 1 in shuffled rows, and the length of a visit in a column such as the age of the visiting user.
        """
        by_chance = max(self.variety, 2 * self.variety * (1 - self.variety))
        return max(1.0, by_chance * self.values.count / (self.changes + 1)) if self.values else 1.0

    def distance(self, other: "ColumnProfile") -> float | None:
        """Return the distance between the distributions of the values, or None if they cannot be compared."""
        if self.numbers and other.numbers:
            return self.numbers.distance(other.numbers)
        return self.ids.distance(other.ids) if self.ids and other.ids else None


class Profile(Record):
    columns: dict[str, ColumnProfile] = {}
    """By the column's name in the job, and `WHOLE_ROWS`."""

    @property
    def rows(self) -> int:
        return self.columns[WHOLE_ROWS].rows if self.columns else 0


class ProfileMerger:
    """Merges any number of profiles in a fixed amount of memory.

    Each merge of quantiles rounds them. So profiles are merged as a tree, in which each is rounded only a few times.
    """

    def __init__(self) -> None:
        self._levels: list[list[Profile]] = [[]]

    def add(self, profile: Profile) -> None:
        for level in self._levels:
            level.append(profile)
            if len(level) < _MERGED_AT_ONCE:
                return
            profile = _merge(level)
            level.clear()
        self._levels.append([profile])

    def result(self) -> Profile:
        return _merge([profile for level in reversed(self._levels) for profile in level])


def merge_profiles(profiles: Iterable[Profile]) -> Profile:
    merger = ProfileMerger()
    for profile in profiles:
        merger.add(profile)
    return merger.result()


def _merge(profiles: Sequence[Profile]) -> Profile:
    by_name: dict[str, list[ColumnProfile]] = {}
    for profile in profiles:
        for name, column in profile.columns.items():
            by_name.setdefault(name, []).append(column)
    return Profile(columns={name: ColumnProfile.merged(parts) for name, parts in by_name.items()})
