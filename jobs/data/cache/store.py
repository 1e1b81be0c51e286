"""The cache's entries: folders that are built once, however many processes ask at the same time."""

import fcntl
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from evenkeel.jobs.data.cache.eviction import evict, get_lease
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.storage import atomic_write

# Part of every key: a new format never reads an old entry.
CACHE_FORMAT = 5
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
        self._lease.protect(path)
        try:
            if (index := _read_index(path)) is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.with_suffix(".lock").open("w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    index = _read_index(path) or _build_entry(path, build)
        except OSError as error:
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
            raise InputError(f"The data cache {self.folder} cannot be trimmed: {error}.") from None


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
    try:
        index: dict[str, Any] = json.loads((path / _INDEX).read_bytes())
        is_complete = all((path / name).stat().st_size == size for name, size in index["sizes"].items())
    except (OSError, ValueError, KeyError):
        return None
    return index if is_complete else None


def _build_entry(path: Path, build: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    with atomic_write(path, partial=path.with_suffix(".partial")) as partial:
        partial.mkdir()
        index = build(partial)
        files = filter(Path.is_file, partial.rglob("*"))
        index["sizes"] = {str(file.relative_to(partial)): file.stat().st_size for file in files}
        text = json.dumps(index)
        (partial / _INDEX).write_text(text)
    stored: dict[str, Any] = json.loads(text)
    return stored
