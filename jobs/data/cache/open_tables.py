"""Opens the tables of a job: finds the columns to read from each file, and reads the files that the cache lacks."""

from collections.abc import Callable, Sequence
from functools import partial

from evenkeel.jobs.data.cache.column import Column
from evenkeel.jobs.data.cache.date_order import find_date_orders, read_with_date_order
from evenkeel.jobs.data.cache.decimal_marks import check_decimal_marks
from evenkeel.jobs.data.cache.headers import read_column_names, read_table_names
from evenkeel.jobs.data.cache.ingest import cache_file
from evenkeel.jobs.data.cache.label_columns import find_label_columns
from evenkeel.jobs.data.cache.parts import CachedFile
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.data.cache.tables import (
    HistoryColumns,
    Table,
    Tables,
    assign_features,
    build_table,
    constant_columns,
    feature_column,
    join_keys,
    may_lack_labels,
    slice_column,
    source_column_names,
    weight_column,
)
from evenkeel.jobs.data.files import DataFile, find_files
from evenkeel.jobs.data.readers.chunk import has_column, normalize_name
from evenkeel.jobs.spec.data import Files, Source
from evenkeel.jobs.spec.features import FeatureSpec, find_id_feature
from evenkeel.jobs.spec.job import Job


def open_tables(
    job: Job,
    cache: Cache,
    on_file: Callable[[DataFile], None],
    side_copies: dict[int, tuple[list[CachedFile], list[Column]]] | None = None,
) -> Tables:
    """Parse the job's files that the cache lacks. `side_copies` stand in for the joins of those numbers."""
    copies = side_copies or {}
    joins = {id(job.data.join[n]) for n in copies}
    data = job.data.with_sources(lambda own: own if id(own) in joins else own.with_files(find_files(own)))
    windowed = job.model.windowed()
    strip_zeros = data.leading_zeros == "ignore"
    columns = {
        name: feature_column(name, feature, strip_zeros, is_windowed=name == windowed)
        for name, feature in job.model.inputs().items()
    }
    histories = _history_columns(job.model.inputs(), columns, strip_zeros)
    columns = {name: column for name, column in columns.items() if name not in histories}
    keys, labels = join_keys(data), find_label_columns(job, columns)
    label = labels.main.column if labels.main else None
    of_tasks = [rule.column for rule in labels.tasks.values()]
    sliced = {own.column: slice_column(own.column) for own in data.slices if own.column}
    split = None
    if by := data.validation.by_time or data.validation.by_group:
        split = Column(by, "time") if data.validation.by_time else Column(by, "id", strip_zeros=strip_zeros)
    reweighted = [Column(name, "number") for name in (data.reweight.columns if data.reweight else ())]
    recency = Column(data.recency.time, "time") if data.recency else None
    assigned: list[dict[str, Column]]
    if windowed:
        assigned = [columns, *({} for _ in data.join)]
        slices: list[dict[str, Column]] = [{} for _ in assigned]
    else:
        wanted = source_column_names([*columns.values(), *keys, *labels.columns, *sliced.values()])
        constants = constant_columns(data.train[0], columns)
        wanted = [name for name in wanted if name not in constants]
        paths = [find_files(data.train[0])[0]]
        headers = [[*read_column_names(cache, paths[0], data.train[0], wanted), *constants]]
        for n, join in enumerate(data.join):
            if n in copies:
                paths.append(copies[n][0][0].path)
                headers.append(source_column_names(copies[n][1]))
            else:
                paths.append(find_files(join)[0])
                headers.append(read_column_names(cache, paths[-1], join, wanted))
        sources = [data.train[0], *(None if n in copies else join for n, join in enumerate(data.join))]
        _add_later_columns(
            cache, headers, sources, source_column_names([*columns.values(), *sliced.values()])
        )
        assigned, slices = (assign_features(part, headers, paths) for part in (columns, sliced))
    own, *joined = assigned

    date_orders: dict[str, str] = {}

    def prepare(
        path: DataFile,
        source: Files,
        needed: list[Column],
        constants: dict[str, str],
        month_first: Sequence[str] = (),
    ) -> CachedFile:
        on_file(path)
        return cache_file(cache, path, source, needed, constants, labels.profiled(needed), month_first)

    def table(
        name: str, sources: Sequence[Files], supplied: dict[str, Column], others: list[Column]
    ) -> Table:
        tasks, common = [], [*supplied.values(), *others]
        built = histories if isinstance(sources[0], Source) else {}
        common += [column for own in built.values() for column in (own.of, own.by, own.time)]
        has_labels = label and (not may_lack_labels(job) or _any_file_has(label, sources, common, cache))
        for source in sources:
            wanted: list[Column | None] = [*common]
            if isinstance(source, Source):
                wanted += [label if has_labels and source.reads_labels else None, weight_column(source)]
            needed, constants = [column for column in wanted if column], constant_columns(source, supplied)
            tasks += [partial(prepare, path, source, needed, constants) for path in find_files(source)]
        files = read_with_date_order(tasks, date_orders)
        if name == "train":
            date_orders.update(find_date_orders(files))
        return build_table(name, files, supplied, built)

    shared = [*keys, *of_tasks, *slices[0].values()]
    tables = Tables(
        train=table("train", data.train, own, [*shared, *reweighted, *filter(None, (split, recency))]),
        sets={
            name: table(f"set {name}", sources, own, shared) for name, sources in data.validation.sets.items()
        },
        side_tables=[
            build_table(f"join {n}", copies[n][0], joined[n])
            if n in copies
            else table(f"join {n}", [join], joined[n], [keys[n], *slices[n + 1].values()])
            for n, join in enumerate(data.join)
        ],
        keys=keys,
        labels=labels,
        split=split,
        reweighted=reweighted,
        recency=recency,
    )
    every_table = tables.train, *tables.sets.values(), *tables.side_tables
    check_decimal_marks([file for own in every_table for file in own.files])
    return tables


def _add_later_columns(
    cache: Cache, headers: list[list[str]], sources: Sequence[Files | None], wanted: list[str]
) -> None:
    """While a wanted column is in no header, extend those of tables: by their last file's, and then by all files'."""
    for chosen in (slice(-1, None), slice(1, -1)):
        for header, source in zip(headers, sources, strict=True):
            known = {normalize_name(name) for own in headers for name in own}
            if source and not known.issuperset(map(normalize_name, wanted)):
                files = [file for file in find_files(source)[chosen] if file.table]
                header += [
                    name for name in read_table_names(cache, files, source, wanted) if name not in header
                ]


def _history_columns(
    features: dict[str, FeatureSpec], columns: dict[str, Column], strip_zeros: bool
) -> dict[str, HistoryColumns]:
    def ids(name: str) -> Column:
        feature = find_id_feature(name, features)
        return columns[feature] if feature else Column(name, "id", strip_zeros=strip_zeros)

    return {
        name: HistoryColumns(ids(own.of), ids(own.by), Column(own.time, "time"), own.rows)
        for name, feature in features.items()
        if (own := feature.history)
    }


def _any_file_has(label: Column, sources: Sequence[Files], others: list[Column], cache: Cache) -> bool:
    """Return whether any file has the label, so that one shard without labels is an error and not a log of clicks."""
    wanted = source_column_names([*others, label])
    return any(
        has_column(read_column_names(cache, path, source, wanted), label.name)
        for source in sources
        if isinstance(source, Source) and source.reads_labels
        for path in find_files(source)
    )
