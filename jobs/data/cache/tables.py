"""A job's files as tables: which file supplies each column, and which part holds each row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.label_columns import LabelColumns
from evenkeel.jobs.data.cache.parts import CachedFile, Part
from evenkeel.jobs.data.cache.schema_changes import refuse_unknown_columns
from evenkeel.jobs.data.files import DataFile
from evenkeel.jobs.data.readers.chunk import column_hint, normalize_name, struct_fields
from evenkeel.jobs.spec.data import DataSpec, Files, Source
from evenkeel.jobs.spec.features import FeatureSpec
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.models.classifier import DOMAIN
from evenkeel.jobs.spec.validation_errors import closest_match
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError


@dataclass(frozen=True)
class HistoryColumns:
    of: Column
    by: Column
    time: Column
    rows: str


class Table:
    """The concatenated rows of some files.

    `columns` holds the features that these files supply, and `histories` those that are looked up by user and time.
    """

    def __init__(
        self,
        name: str,
        files: list[CachedFile],
        columns: dict[str, Column],
        histories: dict[str, HistoryColumns],
    ) -> None:
        self.name = name
        self.files = files
        self.columns = columns
        self.histories = histories
        self.parts = [part for file in files for part in file.parts()]
        self.starts = np.cumsum([0] + [part.rows for part in self.parts])
        self.rows = int(self.starts[-1])

    def spans(self) -> Iterator[tuple[Part, slice]]:
        for part, start in zip(self.parts, self.starts.tolist(), strict=False):
            yield part, slice(start, start + part.rows)

    def pieces(self, rows: Array) -> Iterator[tuple[int, Array, Array]]:
        """For each part that holds some of the rows, yield its number, the rows within it, and their positions in
        `rows`."""
        order = np.argsort(rows)
        rising = rows[order]
        cuts = np.searchsorted(rising, self.starts)
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            span = slice(cuts[number], cuts[number + 1])
            yield number, rising[span] - self.starts[number], order[span]

    def find(self, row: int) -> tuple[int, int]:
        """Return the number of the row's part, and the row's position in that part."""
        number = int(np.searchsorted(self.starts, row, side="right")) - 1
        return number, row - int(self.starts[number])


@dataclass(frozen=True)
class Tables:
    train: Table
    sets: dict[str, Table]
    side_tables: list[Table]
    keys: list[Column]
    """The key column of each side table."""
    labels: LabelColumns
    split: Column | None
    """The time or group column that decides which rows are held out."""
    reweighted: list[Column]
    recency: Column | None = None
    """The time column by which training rows are weighted."""

    @property
    def label(self) -> Column | None:
        return self.labels.main.column if self.labels.main else None

    @property
    def labelled(self) -> list[Table]:
        return [self.train, *self.sets.values()]

    @property
    def all(self) -> list[Table]:
        return [*self.labelled, *self.side_tables]


def source_of(part: Part) -> Source:
    assert isinstance(part.file.options, Source)
    return part.file.options


def weight_column(source: Source) -> Column | None:
    return Column(source.weight_column, "number") if source.weight_column else None


def build_table(
    name: str,
    files: list[CachedFile],
    columns: dict[str, Column],
    histories: dict[str, HistoryColumns] | None = None,
) -> Table:
    refuse_unknown_columns(files)
    table = Table(name, files, columns, histories or {})
    if not table.rows:
        first_error = "".join(f" Line {error.line} {error.problem}." for error in files[0].row_errors[:1])
        if any(file.path.where for file in files):
            others = f" or of the {len(files) - 1:,} other files" if len(files) > 1 else ""
            raise InputError(f"No row of {files[0].path}{others} passes `where`.{first_error}")
        raise InputError(f"{files[0].path} has no rows.{first_error}")
    return table


def join_keys(data: DataSpec) -> list[Column]:
    return [Column(join.key, "id", strip_zeros=data.leading_zeros == "ignore") for join in data.join]


def may_lack_labels(job: Job) -> bool:
    """Return whether files without labels count as clicks."""
    return job.model.labels() == "clicks" and job.data.has_default_label


def source_column_names(columns: Iterable[Column]) -> list[str]:
    return list(dict.fromkeys(name for column in columns for name in column.sources))


def constant_columns(source: Files, columns: dict[str, Column]) -> dict[str, str]:
    domain = source.domain if isinstance(source, Source) else None
    return {columns[DOMAIN].name: domain} if domain and DOMAIN in columns else {}


def slice_column(name: str) -> Column:
    """A slice is read as it is written, so that it changes neither the profile nor which rows are usable."""
    return Column(name, "verbatim")


def feature_column(
    name: str, feature: FeatureSpec, strip_zeros: bool, *, is_windowed: bool = False
) -> Column:
    column = Column(
        feature.column or name,
        feature.kind,
        separator=feature.separator or "",
        missing=tuple(feature.missing or ()),
        gathered=tuple(feature.columns or ()),
        strip_zeros=strip_zeros and feature.kind in ("id", "ids"),
        weights=feature.weights or "",
    )
    if feature.kind != "text":
        return column
    if is_windowed and feature.tokens == "trigrams":
        raise InputError(f"{name}: running text is read as `words` or `characters`, not as `trigrams`.")
    window = feature.max_length if is_windowed else 0
    return replace(column, kind="ids", tokens=feature.tokens, lowercase=feature.lowercase, window=window)


def assign_features(
    columns: dict[str, Column], headers: list[list[str]], paths: list[DataFile]
) -> list[dict[str, Column]]:
    """Give each feature to the first table that has its column."""
    table_of_column = {
        normalize_name(name): n for n, names in reversed(list(enumerate(headers))) for name in names
    }
    assigned: list[dict[str, Column]] = [{} for _ in headers]
    for name, column in columns.items():
        first = column.sources[0]
        if normalize_name(first) not in table_of_column:
            # Another feature's column is no misspelling of this one.
            taken = {normalize_name(source) for other in columns.values() for source in other.sources}
            names = [found for own in headers for found in own]
            is_taken = normalize_name(closest_match(first, names) or "") in taken and not struct_fields(
                first, names
            )
            hint = "Add it to the file." if is_taken else column_hint(first, names)
            raise InputError(f"There is no column {first} in {' or '.join(map(str, paths))}. {hint}")
        assigned[table_of_column[normalize_name(first)]][name] = column
    return assigned
