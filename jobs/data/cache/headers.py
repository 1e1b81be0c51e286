"""The columns of a file, and of a table whose files may each lack some."""

from collections.abc import Sequence
from functools import partial

from evenkeel.jobs.data.cache.parallel import run_in_parallel
from evenkeel.jobs.data.cache.rows import stored_columns, with_partition
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.data.files import DataFile, file_key
from evenkeel.jobs.spec.data import Files


def read_column_names(cache: Cache, file: DataFile, options: Files, wanted: Sequence[str]) -> list[str]:
    """Return a file's columns, with those of its partition."""
    return with_partition(file, read_stored_names(cache, file, options, wanted))


def read_stored_names(cache: Cache, file: DataFile, options: Files, wanted: Sequence[str]) -> list[str]:
    """Return a file's header. It is cached, because a workbook shows its header only once it is loaded whole."""
    _, index = cache.entry(
        "headers",
        [file_key(file, options), sorted(set(wanted)), file.stored_names and dict(file.stored_names)],
        lambda _: {"names": stored_columns(file, options, wanted)},
    )
    return list(index["names"])


def read_table_names(
    cache: Cache, files: Sequence[DataFile], options: Files, wanted: Sequence[str]
) -> list[str]:
    """Return the columns that any of the files has."""
    headers = run_in_parallel([partial(read_column_names, cache, file, options, wanted) for file in files])
    return list(dict.fromkeys(name for header in headers for name in header))
