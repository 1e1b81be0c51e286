"""The files of a job as tables: which column comes from where, and which part holds which row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evenkeel.jobs.data.cache import Cache
from evenkeel.jobs.data.cells import Column
from evenkeel.jobs.data.files import column_names, matching_files
from evenkeel.jobs.data.parts import CachedFile, Part, cached_file
from evenkeel.jobs.data.readers.chunk import column_hint, folded
from evenkeel.jobs.spec.data import DataSpec, Files, Source
from evenkeel.jobs.spec.features import FeatureSpec
from evenkeel.monitor.collectives import Array
from evenkeel.monitor.errors import InputError


class Table:
    """The rows of some files, end to end. `columns` holds the features that these files supply."""

    def __init__(self, name: str, files: list[CachedFile], columns: dict[str, Column]) -> None:
        self.name = name
        self.files = files
        self.columns = columns
        self.parts = [part for file in files for part in file.parts()]
        self.starts = np.cumsum([0] + [part.rows for part in self.parts])
        self.rows = int(self.starts[-1])

    def spans(self) -> Iterator[tuple[Part, slice]]:
        for part, start in zip(self.parts, self.starts.tolist(), strict=False):
            yield part, slice(start, start + part.rows)

    def pieces(self, rows: Array) -> Iterator[tuple[int, Array, Array]]:
        """For each part that holds some of the rows: its number, its own rows, and their positions in `rows`."""
        order = np.argsort(rows)
        rising = rows[order]
        cuts = np.searchsorted(rising, self.starts)
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            span = slice(cuts[number], cuts[number + 1])
            yield number, rising[span] - self.starts[number], order[span]

    def find(self, row: int) -> tuple[int, int]:
        """The number of the row's part, and its position there."""
        number = int(np.searchsorted(self.starts, row, side="right")) - 1
        return number, row - int(self.starts[number])


@dataclass(frozen=True)
class Tables:
    train: Table
    sets: dict[str, Table]
    sides: list[Table]
    keys: list[Column]
    """The column that joins each side table."""
    label: Column
    split: Column | None
    """The time or the group that decides which rows are held out."""
    reweighted: list[Column]

    @property
    def labelled(self) -> list[Table]:
        return [self.train, *self.sets.values()]

    @property
    def all(self) -> list[Table]:
        return [*self.labelled, *self.sides]


def source_of(part: Part) -> Source:
    assert isinstance(part.file.options, Source)
    return part.file.options


def weight_column(source: Source) -> Column | None:
    return Column(source.weight_column, "number") if source.weight_column else None


def open_tables(
    data: DataSpec, features: dict[str, FeatureSpec], cache: Cache, on_file: Callable[[Path], None]
) -> Tables:
    strip_zeros = data.leading_zeros == "ignore"
    columns = {name: _column_of(name, feature, strip_zeros) for name, feature in features.items()}
    keys = [Column(join.key, "id", strip_zeros=strip_zeros) for join in data.join]
    label = Column(data.label.column, "label", positive=data.label.positive or "")
    if any(source.label is None for source in data.train):
        for name, column in columns.items():
            if folded(label.name) in map(folded, column.sources):
                raise InputError(
                    f"The feature {name} reads the label's column, {label.name}. Remove the feature."
                )
    split = None
    if by := data.validation.by_time or data.validation.by_group:
        split = Column(by, "time") if data.validation.by_time else Column(by, "id", strip_zeros=strip_zeros)
    reweighted = [Column(name, "number") for name in (data.reweight.columns if data.reweight else ())]
    own, *joined = _assign(columns, [data.train[0], *data.join], [*keys, label], cache)

    def table(
        name: str, sources: Sequence[Files], supplied: dict[str, Column], others: list[Column]
    ) -> Table:
        files = []
        for source in sources:
            wanted: list[Column | None] = [*supplied.values(), *others]
            if isinstance(source, Source):
                wanted += [label if source.label is None else None, weight_column(source)]
            for path in matching_files(source):
                on_file(path)
                files.append(cached_file(cache, path, source, [column for column in wanted if column]))
        opened = Table(name, files, supplied)
        if not opened.rows:
            flaws = "".join(f" Line {flaw.line} {flaw.problem}." for flaw in files[0].flaws[:1])
            raise InputError(f"{files[0].path} has no rows.{flaws}")
        return opened

    return Tables(
        train=table("train", data.train, own, [*keys, *reweighted, *([split] if split else [])]),
        sets={
            name: table(f"set {name}", sources, own, keys) for name, sources in data.validation.sets.items()
        },
        sides=[table(f"join {n}", [join], joined[n], [keys[n]]) for n, join in enumerate(data.join)],
        keys=keys,
        label=label,
        split=split,
        reweighted=reweighted,
    )


def _column_of(name: str, feature: FeatureSpec, strip_zeros: bool) -> Column:
    return Column(
        feature.column or name,
        feature.kind,
        separator=feature.separator or "",
        missing=tuple(feature.missing or ()),
        gathered=tuple(feature.columns or ()),
        strip_zeros=strip_zeros and feature.kind in ("id", "ids"),
    )


def _assign(
    columns: dict[str, Column], sources: list[Files], others: list[Column], cache: Cache
) -> list[dict[str, Column]]:
    """Give each feature to the first source that has its column."""
    wanted = [name for column in (*columns.values(), *others) for name in column.sources]
    paths = [matching_files(source)[0] for source in sources]
    headers = [column_names(cache, path, source, wanted) for path, source in zip(paths, sources, strict=True)]
    holders = {folded(name): n for n, names in reversed(list(enumerate(headers))) for name in names}
    assigned: list[dict[str, Column]] = [{} for _ in sources]
    for name, column in columns.items():
        first = column.sources[0]
        if folded(first) not in holders:
            hint = column_hint(first, [found for names in headers for found in names])
            raise InputError(f"There is no column {first} in {' or '.join(map(str, paths))}. {hint}")
        assigned[holders[folded(first)]][name] = column
    return assigned
