"""Keeps the cache under a size, and spares what any live process uses.

A process lists its entries in one locked file, its lease, since a lock for each of thousands of entries would
use up its descriptors. The system lets go of the lock when the process dies.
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

_LEASES, _GATE = "leases", "gate"
# Nothing else is touched, since the cache may have been given a folder that holds other things.
_SHELVES = {"files", "headers", "fitted", "derived", "inherited"}
_ENTRY = re.compile(r"[0-9a-f]{32}(\.partial|\.partial\.old|\.evicted)?")


class Lease:
    """Lasts for as long as anything in the process refers to it."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._descriptor: int | None = None
        self._lock = threading.Lock()

    def cover(self, entry: Path) -> None:
        """Call it before looking for the entry. A cache that cannot be written is still read."""
        with self._lock, suppress(OSError), _gate(self._cache, fcntl.LOCK_SH):
            if self._descriptor is None:
                path = self._cache / _LEASES / f"{uuid.uuid4().hex}.lease"
                self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                weakref.finalize(self, _give_up, path, self._descriptor)
            os.write(self._descriptor, f"{entry.name}\n".encode())
            os.utime(entry)


_leases: weakref.WeakValueDictionary[Path, Lease] = weakref.WeakValueDictionary()


def get_lease(cache: Path) -> Lease:
    """One a process, so that what is derived from a data set later is spared along with it."""
    return _leases.setdefault(cache, Lease(cache))


def evict(cache: Path, most_bytes: float) -> int:
    """Returns the bytes that stay."""
    with _gate(cache, fcntl.LOCK_EX):
        in_use = {name for lease in (cache / _LEASES).glob("*.lease") for name in _leased(lease)}
        entries = sorted(_entries(cache))
        total, doomed = sum(size for _, size, _ in entries), []
        for _, size, path in entries:
            # A folder with a suffix is what a killed process left.
            if path.suffix == ".evicted" or (path.stem not in in_use and (path.suffix or total > most_bytes)):
                # Renamed first, so that the slow part holds nobody up.
                with suppress(PermissionError, FileNotFoundError):
                    doomed.append(path.rename(path.with_name(f"{uuid.uuid4().hex}.evicted")))
                    total -= size
                    path.with_suffix(".lock").unlink()
    for path in doomed:
        shutil.rmtree(path, ignore_errors=True)
    return total


@contextmanager
def _gate(cache: Path, kind: int) -> Iterator[None]:
    """No lease grows while an eviction decides."""
    (cache / _LEASES).mkdir(parents=True, exist_ok=True)
    with (cache / _LEASES / _GATE).open("a+") as gate:
        fcntl.flock(gate, kind)
        yield


def _entries(cache: Path) -> Iterator[tuple[int, int, Path]]:
    """Each with the time of its last use and its size."""
    for path in (path for shelf in _SHELVES for path in (cache / shelf).glob("*")):
        if _ENTRY.fullmatch(path.name):
            # One that is being built may be renamed at any moment.
            with suppress(FileNotFoundError):
                size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
                yield path.stat().st_mtime_ns, size, path


def _leased(lease: Path) -> list[str]:
    """Nothing if its holder has died, and then the file goes."""
    with suppress(FileNotFoundError), lease.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().split()
        with suppress(PermissionError):
            lease.unlink()
    return []


def _give_up(path: Path, descriptor: int) -> None:
    with suppress(OSError):
        path.unlink()
    os.close(descriptor)
