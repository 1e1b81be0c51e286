"""The cache's entries: folders that never change once they are in place.

Processes that ask for a missing one at the same time wait for the first. Where `flock` cannot make them wait, each
builds its own, and all use the one that is done first.
"""

import errno
import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from evenkeel.jobs.data.cache.eviction import evict, get_lease, retire
from evenkeel.monitor.common.errors import InputError, as_storage_error
from evenkeel.monitor.common.retries import MISSING, exists, repeat, with_retries

# Part of every key: a new format never reads an old entry.
CACHE_FORMAT = 6
_INDEX = "index.json"


class Cache:
    """The cache folder. An entry is safe from eviction while the process that got it holds a `Cache` of that folder."""

    def __init__(self, folder: str | None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "evenkeel"
        self.folder = Path(folder or os.environ.get("EVENKEEL_CACHE") or home).absolute()
        self._lease = get_lease(self.folder)

    def entry(
        self, category: str, key: object, build: Callable[[Path], dict[str, Any]]
    ) -> tuple[Path, dict[str, Any]]:
        """Return an entry's folder and index. If it is missing, `build` fills a folder and returns the index."""
        path = self.folder / category / digest([CACHE_FORMAT, key])
        try:
            self._lease.protect(path)
            if (index := _read_index(path)) is None:
                repeat(path, lambda: path.parent.mkdir(parents=True, exist_ok=True))
                with repeat(path, lambda: path.with_suffix(".lock").open("w")) as lock:
                    with suppress(OSError):
                        fcntl.flock(lock, fcntl.LOCK_EX)
                    index = _read_index(path) or _build_entry(path, build)
        except OSError as error:
            if failure := as_storage_error(error, self.folder):
                raise failure from None
            raise InputError(
                f"The data cache {self.folder} cannot be written: {error.strerror or error}. "
                "Set data.cache or EVENKEEL_CACHE to another folder."
            ) from None
        return path, index

    def trim(self, max_bytes: float) -> int:
        """Evict the least recently used entries. Return the remaining size, which entries in use may keep above the
        limit."""
        try:
            return evict(self.folder, max_bytes)
        except OSError as error:
            problem = f"The data cache {self.folder} cannot be trimmed: {error}."
            raise as_storage_error(error) or InputError(problem) from None


def digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def write_columns(path: Path, columns: dict[str, pa.Array]) -> None:
    batch = pa.record_batch(columns)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)


def map_columns(path: Path) -> pa.RecordBatch:
    """Memory-map an Arrow file. Its descriptor is closed again, so thousands can be mapped at once."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).get_batch(0)


def _read_index(path: Path) -> dict[str, Any] | None:
    """Return the entry's index, or None if the entry is absent or any of its files is missing or truncated."""

    def read() -> dict[str, Any] | None:
        index: dict[str, Any] = json.loads((path / _INDEX).read_bytes())
        is_complete = all((path / name).stat().st_size == size for name, size in index["sizes"].items())
        return index if is_complete else None

    # An entry that merely cannot be read now is not replaced, since other processes may have its files mapped.
    try:
        return with_retries(path, read)
    except (*MISSING, InputError, ValueError, KeyError):
        return None


def _build_entry(path: Path, build: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    partial = path.with_suffix(f".{secrets.token_hex(4)}.partial")
    try:
        repeat(partial, lambda: partial.mkdir(exist_ok=True))
        index = build(partial)
        index["sizes"] = repeat(partial, lambda: _measure_files(partial))
        text = json.dumps(index)
        repeat(partial, lambda: (partial / _INDEX).write_text(text))
        return repeat(path, lambda: _put_in_place(partial, path, text))
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _measure_files(folder: Path) -> dict[str, int]:
    return {
        str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()
    }


def _put_in_place(partial: Path, path: Path, text: str) -> dict[str, Any]:
    """Return the index of the entry that is in place afterwards, which may be another process's."""
    while True:
        was_there = exists(path)
        if index := _read_index(path):
            return index
        if was_there:
            with suppress(FileNotFoundError):
                shutil.rmtree(retire(path), ignore_errors=True)
        try:
            # This fails if another process has been quicker.
            partial.rename(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        else:
            stored: dict[str, Any] = json.loads(text)
            return stored
