"""What the name of a file or a folder means in a table: hidden, a partition, and its place in the order."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from evenkeel.jobs.data.storage.locations import Location

# What Hadoop, Hive, Flume, Flink, browsers and copying programs call a file that they are still writing.
_UNFINISHED = ("._COPYING_", ".tmp", ".inprogress", ".part", ".partial", ".filepart", ".crdownload")
# What Spark, MapReduce and Hive call the output of one task.
_TASK_OUTPUT = re.compile(r"part[-_]|[0-9]{6}_[0-9]")
_DIGITS = re.compile(r"([0-9]+)")


def is_hidden(name: str) -> bool:
    """Return whether a name is no part of a table. As in Spark, a partition column may begin with `_`."""
    is_private = name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)
    return is_private or is_unfinished(name) or name.endswith("_$folder$")


def is_unfinished(name: str) -> bool:
    return (
        name == "_temporary"
        or name.startswith((".spark-staging", ".hive-staging"))
        or (name.endswith(_UNFINISHED) and "=" not in name)
    )


def is_task_output(name: str) -> bool:
    """Return whether a file may be empty because its task had no rows. Another may be a failed export."""
    return bool(_TASK_OUTPUT.match(name))


def partition_column(folder_name: str) -> str | None:
    """Return the column that a folder such as `dt=2026-03-01` gives a value."""
    key, equals, _ = folder_name.partition("=")
    return unquote(key) if key and equals else None


def partition_value(folder_name: str) -> str | None:
    """Return the value of a partition's folder, unescaped, or None for Hive's missing value."""
    from pyarrow.dataset import get_partition_keys

    try:
        value: str | None = get_partition_keys(
            _partitioning().parse(f"/key={folder_name.partition('=')[2]}/")
        )["key"]
    except (pa.ArrowInvalid, UnicodeError):
        # A writer that does not escape its values has left a percent sign, or bytes that are not UTF-8.
        return folder_name.partition("=")[2].encode(errors="backslashreplace").decode()
    return value or None


def partition_of(folder: Location) -> dict[str, str | None]:
    """Return the columns of the partition folders that a folder's path ends with."""
    names = []
    for name in reversed(folder.parts):
        if not (column := partition_column(name)):
            break
        names.append((column, name))
    return {column: partition_value(name) for column, name in reversed(names)}


def natural_key(names: Iterable[str]) -> list[Any]:
    """Return a sort key for a path's parts that compares digits as numbers, so `hour=2` precedes `hour=10`."""
    return [
        ([int(piece) if n % 2 else piece for n, piece in enumerate(_DIGITS.split(name))], name)
        for name in names
    ]


@cache
def _partitioning() -> Any:
    """Values stay text, as in a CSV file, so that the id `007` is not taken for 7."""
    from pyarrow.dataset import HivePartitioning

    return HivePartitioning(pa.schema({"key": pa.string()}))
