"""Evicts the least recently used cache entries, except those that a live process uses.

A process lists its entries in one locked file, its lease, since a lock for each of thousands of entries would
use up its descriptors. The system releases the lock when the process dies.
"""

import fcntl
import os
import re
import shutil
import threading
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LEASES, _CACHE_LOCK = "leases", "gate"
# Nothing else is touched, since the cache may have been given a folder that holds other things.
_CATEGORIES = {"files", "headers", "fitted", "derived", "inherited"}
_ENTRY = re.compile(r"[0-9a-f]{32}(\.partial|\.partial\.old|\.evicted)?")


class Lease:
    """The entries that this process uses. The lease lasts while anything in the process refers to it."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._descriptor: int | None = None
        self._lock = threading.Lock()

    def protect(self, entry: Path) -> None:
        """Protect an entry from eviction, before looking for it. A read-only cache is still usable."""
        with self._lock, suppress(OSError), _lock_cache(self._cache, fcntl.LOCK_SH):
            if self._descriptor is None:
                path = self._cache / _LEASES / f"{uuid.uuid4().hex}.lease"
                self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                weakref.finalize(self, _release_lease, path, self._descriptor)
            os.write(self._descriptor, f"{entry.name}\n".encode())
            os.utime(entry)


_leases: weakref.WeakValueDictionary[Path, Lease] = weakref.WeakValueDictionary()


def get_lease(cache: Path) -> Lease:
    """Return the process's one lease, so that entries derived from a data set later are protected with it."""
    return _leases.setdefault(cache, Lease(cache))


def evict(cache: Path, max_bytes: float) -> int:
    """Delete entries until the cache fits in `max_bytes`, and return the size of what remains."""
    with _lock_cache(cache, fcntl.LOCK_EX):
        in_use = {name for lease in (cache / _LEASES).glob("*.lease") for name in _read_lease(lease)}
        entries = sorted(_list_entries(cache))
        total, evicted = sum(size for _, size, _ in entries), []
        for _, size, path in entries:
            # A folder with a suffix is what a killed process left.
            if path.suffix == ".evicted" or (path.stem not in in_use and (path.suffix or total > max_bytes)):
                # Renamed first, so that the slow part blocks no other process.
                with suppress(PermissionError, FileNotFoundError):
                    evicted.append(path.rename(path.with_name(f"{uuid.uuid4().hex}.evicted")))
                    total -= size
                    path.with_suffix(".lock").unlink()
    for path in evicted:
        shutil.rmtree(path, ignore_errors=True)
    return total


@contextmanager
def _lock_cache(cache: Path, kind: int) -> Iterator[None]:
    """Hold the cache-wide lock, so that no lease grows while an eviction chooses its entries."""
    (cache / _LEASES).mkdir(parents=True, exist_ok=True)
    with (cache / _LEASES / _CACHE_LOCK).open("a+") as lock:
        fcntl.flock(lock, kind)
        yield


def _list_entries(cache: Path) -> Iterator[tuple[int, int, Path]]:
    """Yield each entry's time of last use, size and path."""
    for path in (path for category in _CATEGORIES for path in (cache / category).glob("*")):
        if _ENTRY.fullmatch(path.name):
            # One that is being built may be renamed at any moment.
            with suppress(FileNotFoundError):
                size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
                yield path.stat().st_mtime_ns, size, path


def _read_lease(lease: Path) -> list[str]:
    """Return the names in a lease. If its process has died, delete the file and return none."""
    with suppress(FileNotFoundError), lease.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().split()
        with suppress(PermissionError):
            lease.unlink()
    return []


def _release_lease(path: Path, descriptor: int) -> None:
    with suppress(OSError):
        path.unlink()
    os.close(descriptor)
