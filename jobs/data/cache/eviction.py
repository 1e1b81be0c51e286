"""Evicts the least recently used cache entries, except those that a live process uses.

A process lists its entries in one lease, since a lock for each of thousands of entries would use up its descriptors.
It adds an entry and then waits for evictions, while an eviction announces itself and then reads the leases. So at
least one of the two sees the other, on any hosts and without `flock`.
"""

import os
import re
import shutil
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from evenkeel.monitor.common.errors import InputError, may_pass
from evenkeel.monitor.common.leases import Lease, RenewalWatch, live_leases, read_leases
from evenkeel.monitor.common.retries import brief_retries, repeat
from evenkeel.monitor.common.temporary import is_own

_LEASES, _USER, _EVICTION = "leases", ".lease", ".eviction"
# Nothing else is touched, since the cache may have been given a folder that holds other things.
_CATEGORIES = {"files", "headers", "fitted", "derived", "inherited"}
_ENTRY = re.compile(r"[0-9a-f]{32}((\.[0-9a-f]+)?\.partial|\.partial\.old|\.evicted)?")
_POLL_SECONDS = 0.02


class CacheLease:
    """The entries that this process uses. The lease lasts while anything in the process refers to it."""

    def __init__(self, cache: Path) -> None:
        self._folder = cache / _LEASES
        self._watch = RenewalWatch()
        self.reset()

    def reset(self) -> None:
        """Forget the lease, so that `protect` takes a new one. A forked child needs a lease of its own."""
        self._lease: Lease | None = None
        self._lock = threading.Lock()

    def protect(self, entry: Path) -> None:
        """Protect an entry from eviction, before looking for it. A read-only cache is still usable."""
        with self._lock:
            try:
                if self._lease is None:
                    self._lease = _take_lease(self._folder, _USER)
                    _remove_leftovers(self._folder.parent)
                self._lease.add(entry.name)
            except OSError as error:
                if may_pass(error):
                    raise
                return
            while any(
                self._watch.is_renewed(own) is not False for own in read_leases(self._folder, _EVICTION)
            ):
                time.sleep(_POLL_SECONDS)
        with suppress(OSError):
            os.utime(entry)


_leases: weakref.WeakValueDictionary[Path, CacheLease] = weakref.WeakValueDictionary()


def _reset_leases() -> None:
    for lease in list(_leases.values()):
        lease.reset()


os.register_at_fork(after_in_child=_reset_leases)


def get_lease(cache: Path) -> CacheLease:
    """Return the process's one lease, so that entries derived from a data set later are protected with it."""
    return _leases.setdefault(cache, CacheLease(cache))


def evict(cache: Path, max_bytes: float) -> int:
    """Delete entries until the cache fits in `max_bytes`, and return the size of what remains."""
    entries = repeat(cache, lambda: sorted(_list_entries(cache)))
    total, evicted = sum(size for _, size, _ in entries), []
    announcement = _take_lease(cache / _LEASES, _EVICTION)
    try:
        in_use = _find_entries_in_use(cache)
        for _, size, path in entries:
            is_unused = path.name.partition(".")[0] not in in_use
            # A folder with a suffix is what a killed process left.
            if path.suffix == ".evicted" or (is_unused and (path.suffix or total > max_bytes)):
                with suppress(PermissionError):
                    # Renamed first, so that the slow part blocks no other process.
                    with suppress(FileNotFoundError):
                        evicted.append(retire(path))
                    total -= size
                    path.with_suffix(".lock").unlink(missing_ok=True)
    finally:
        announcement.release()
    for path in evicted:
        shutil.rmtree(path, ignore_errors=True)
    return total


def retire(entry: Path) -> Path:
    """Give an entry a name under which nothing reads it, and any eviction deletes it."""
    return entry.rename(entry.with_name(f"{uuid.uuid4().hex}.evicted"))


def _take_lease(folder: Path, suffix: str) -> Lease:
    repeat(folder, lambda: folder.mkdir(parents=True, exist_ok=True))
    return Lease(folder, suffix)


def _remove_leftovers(cache: Path) -> None:
    """Remove the leases and the half-built entries of this user's processes that were killed."""
    with suppress(InputError, OSError), brief_retries():
        # Listed first, since a process adds an entry to its lease before it starts to build.
        partials = [path for category in _CATEGORIES for path in (cache / category).glob("*.partial")]
        in_use = _find_entries_in_use(cache)
        live_leases(cache / _LEASES, _EVICTION)
        for path in partials:
            if _ENTRY.fullmatch(path.name) and path.name.partition(".")[0] not in in_use and is_own(path):
                shutil.rmtree(path, ignore_errors=True)


def _find_entries_in_use(cache: Path) -> set[str]:
    return {name for lease in live_leases(cache / _LEASES, _USER) for name in lease.lines}


def _list_entries(cache: Path) -> Iterator[tuple[int, int, Path]]:
    """Yield each entry's time of last use, size and path."""
    for path in (path for category in _CATEGORIES for path in (cache / category).glob("*")):
        if _ENTRY.fullmatch(path.name):
            # One that is being built may be renamed at any moment.
            with suppress(FileNotFoundError):
                size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
                yield path.stat().st_mtime_ns, size, path
