"""Reads HDF5, with a data set for each column or one table of named fields. A row's line is its number."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.readers import chunk
from evenkeel.jobs.data.readers.chunk import Chunk, FileFormat, count_wanted_names, find_columns
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

FORMAT = FileFormat(("hdf5",), (".h5", ".hdf5"), (b"\x89HDF",), is_text=False, is_typed=True)

_READ_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, AttributeError, pa.ArrowException)


def columns(path: Path, options: Files, wanted: Sequence[str]) -> list[str]:
    with _open_file(path) as file:
        return list(_choose_group(path, file, options, wanted))


def read(path: Path, options: Files, wanted: Sequence[str]) -> Iterator[Chunk]:
    with _open_file(path) as file:
        group = _choose_group(path, file, options, wanted)
        names = list(group)
        stored = {name: names[position] for name, position in find_columns(wanted, names, path).items()}
        lengths = {len(group[name]): name for name in stored.values()}
        if len(lengths) > 1:
            listed = ", ".join(f"{name} has {rows:,}" for rows, name in lengths.items())
            raise InputError(f"{path}: the columns differ in their number of rows: {listed}.")
        rows = max(lengths, default=0)
        step = chunk.rows_per_chunk(sum(int(np.prod(group[name].shape[1:])) for name in stored.values()))
        for start in range(0, rows, step):
            span = slice(start, min(start + step, rows))
            found = {}
            for name, column in stored.items():
                dataset = group[column]
                if dataset.is_virtual and file.driver == "fileobj":
                    raise InputError(
                        f"{path}: {column} is a virtual data set, which only a local file can have."
                    )
                found[name] = _to_arrow(dataset[span, column] if dataset.dtype.names else dataset[span])
            yield Chunk(np.arange(span.start, span.stop) + 1, found)


def _choose_group(path: Path, file: Any, options: Files, wanted: Sequence[str]) -> dict[str, Any]:
    """Find the group with the wanted columns, and return the data set that holds each of its columns."""
    import h5py  # type: ignore[import-untyped]

    groups: dict[str, dict[str, Any]] = {}

    def add_dataset(name: str, found: Any) -> None:
        if isinstance(found, h5py.Dataset) and found.shape:
            if found.dtype.names:
                groups[name] = dict.fromkeys(found.dtype.names, found)
            else:
                parent, _, column = name.rpartition("/")
                groups.setdefault(parent, {})[column] = found

    file.visititems(add_dataset)
    if not groups:
        raise InputError(f"{path} holds no data set with rows.")
    if options.group is not None:
        if options.group.strip("/") not in groups:
            raise InputError(
                f"{path} has no group {options.group}. Those with columns are {_format_groups(list(groups))}."
            )
        return groups[options.group.strip("/")]
    match_counts = {name: count_wanted_names(list(group), wanted) for name, group in groups.items()}
    best = [name for name, matches in match_counts.items() if matches == max(match_counts.values())]
    if len(best) > 1 and match_counts[best[0]]:
        raise InputError(
            f"{path} has the columns in several groups: {_format_groups(best)}. Set the source's `group`."
        )
    return max((groups[name] for name in best), key=len)


def _format_groups(groups: list[str]) -> str:
    return ", ".join(f"/{name}" for name in groups[:20])


def _to_arrow(values: Array) -> pa.Array:
    if values.ndim > 1:
        offsets = np.arange(len(values) + 1, dtype=np.int32) * values[0].size
        return pa.ListArray.from_arrays(offsets, _to_arrow(values.ravel()))
    if values.dtype.kind == "O" and len(values) and isinstance(values[0], np.ndarray):
        offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, _to_arrow(np.concatenate(list(values))))
    if values.dtype.kind in "OS":
        strings = pa.array(values.tolist(), pa.binary())
        try:
            return strings.cast(pa.string())
        except pa.ArrowInvalid:
            return strings
    if values.dtype.kind == "V" and not values.dtype.names:
        return pa.array(values.tolist(), pa.binary())
    is_half = values.dtype.kind == "f" and values.itemsize < 4
    return pa.array(np.ascontiguousarray(values, np.float32 if is_half else values.dtype.newbyteorder("=")))


@contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with path.open("rb") as stream:
            # HDF5 finds the sources of a virtual data set only if it opens the file itself.
            is_local = isinstance(getattr(stream, "raw", None), io.FileIO)
            with h5py.File(stream.name, "r", locking=False) if is_local else h5py.File(stream, "r") as file:
                yield file
    except _READ_ERRORS as error:
        raise InputError(f"{path} is cut off, damaged or not a table in HDF5: {error}") from None
