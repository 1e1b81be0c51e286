"""Leases: files that show that a process is using something, with or without a working `flock`.

Many Lustre mounts have no `flock`, and on others, and on NFS with `nolock`, it binds one host only. So a lease shows
in three ways that its process lives. The file is locked where that is possible, its name lets the same host look the
process up, and for other hosts a thread renews its modification time.
"""

import atexit
import fcntl
import os
import re
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from evenkeel.monitor.common.processes import PROCESS_TAG, is_running, own_tag
from evenkeel.monitor.common.retries import MISSING, brief_retries, list_names, repeat, with_retries

RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 30.0
# Where a wrong verdict would delete files that are in use, and waiting costs only disk space.
LONG_EXPIRY_SECONDS = 3600.0
_MAX_CLOCK_SKEW_SECONDS = 900.0
# The process, the inode of the folder, by which a copy of the lease is told from the original, and a random part.
_NAME = re.compile(rf"({PROCESS_TAG})-(\d+)-[0-9a-f]+\.\w+")


class Lease:
    """A lease of this process. It lasts until `release`, or while anything refers to it.

    The constructor raises `OSError` if the folder cannot be written. `on_lost` is called, in another thread, if the
    file is gone, as when another host took this process for dead. If that returns, the file is written again.
    """

    def __init__(self, folder: Path, suffix: str, on_lost: Callable[[], None] = lambda: None) -> None:
        inode = repeat(folder, folder.stat).st_ino
        self.path = folder.absolute() / f"{own_tag()}-{inode}-{secrets.token_hex(4)}{suffix}"
        self._file = _LeaseFile(self.path, on_lost)
        self.release = weakref.finalize(self, self._file.release)

    def add(self, line: str) -> None:
        """Add a line that says what the lease is for."""
        self._file.add(line)


_unremoved_files: set["_LeaseFile"] = set()


@atexit.register
def release_all() -> None:
    """Release this process's leases, so that other hosts need not wait for their expiry. Call it before `os._exit`."""
    for file in _unremoved_files.copy():
        file.release()


class _LeaseFile:
    def __init__(self, path: Path, on_lost: Callable[[], None]) -> None:
        self._path, self._on_lost, self._pid = path, on_lost, os.getpid()
        self._lines: dict[str, None] = {}
        self._lock, self._is_removed = threading.RLock(), False
        # A finalizer may put into this queue while its own thread is using it. With an `Event` that would deadlock.
        self._releases: SimpleQueue[None] = SimpleQueue()
        self._descriptor = repeat(path, self._create)
        self._renewer = threading.Thread(target=self._keep_renewed, name="evenkeel-lease", daemon=True)
        self._renewer.start()
        _unremoved_files.add(self)

    def add(self, line: str) -> None:
        with self._lock:
            if line not in self._lines:
                repeat(self._path, lambda: self._append([line]))
                self._lines[line] = None

    def release(self) -> None:
        """End the lease. The garbage collector may call this in any thread, in the middle of any other work."""
        # A forked child must not end its parent's lease.
        if os.getpid() == self._pid:
            # The renewing thread may be halfway through a renewal, so it removes the file after that.
            if threading.get_ident() != self._renewer.ident:
                self._remove()
            self._releases.put(None)

    def _remove(self) -> None:
        with self._lock:
            if not self._is_removed:
                self._is_removed = True
                # Closed first, since NFS keeps an open file that is removed under another name.
                with suppress(OSError):
                    os.close(self._descriptor)
                with suppress(OSError), brief_retries():
                    repeat(self._path, self._path.unlink)
                _unremoved_files.discard(self)

    def _create(self) -> int:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        return descriptor

    def _append(self, lines: list[str]) -> None:
        # NFS shows a write to other hosts once the file is closed. The first break ends a line that a failure tore.
        with self._path.open("a", encoding="utf-8", errors="surrogateescape") as file:
            file.write("".join(f"\n{line}" for line in lines))

    def _keep_renewed(self) -> None:
        while not self._wait_for_release(RENEW_SECONDS):
            with self._lock, suppress(OSError):
                if not self._is_removed:
                    self._renew()
        self._remove()

    def _wait_for_release(self, seconds: float) -> bool:
        try:
            self._releases.get(timeout=seconds)
        except Empty:
            return False
        return True

    def _renew(self) -> None:
        try:
            os.utime(self._path)
        except FileNotFoundError:
            self._on_lost()
            old, self._descriptor = self._descriptor, self._create()
            self._append(list(self._lines))
            os.close(old)


@dataclass(frozen=True)
class LeaseState:
    """What one look at a lease, of any process, has shown."""

    path: Path
    is_held: bool | None
    """None if only its renewals can tell, since its process is on another host."""
    renewed_at: float
    user: int
    lines: list[str]

    def is_live(self, expiry_seconds: float) -> bool:
        """Judge by this host's clock. That suits an expiry that is long against any difference between clocks."""
        return time.time() - self.renewed_at < expiry_seconds if self.is_held is None else self.is_held

    def remove_if_own(self) -> None:
        """Remove the file, unless it is another user's."""
        if self.user == os.geteuid():
            with suppress(OSError):
                self.path.unlink()


def read_leases(folder: Path, suffix: str) -> list[LeaseState]:
    states = []
    for path in (folder / name for name in list_names(folder) if name.endswith(suffix)):
        with suppress(*MISSING):
            states.append(with_retries(path, partial(_read_lease, path)))
    return states


def live_leases(folder: Path, suffix: str) -> list[LeaseState]:
    """Return the leases whose processes may be alive, and remove this user's others."""
    live = []
    for lease in read_leases(folder, suffix):
        if lease.is_live(LONG_EXPIRY_SECONDS):
            live.append(lease)
        else:
            lease.remove_if_own()
    return live


class RenewalWatch:
    """Judges the leases of other hosts by looking at them again and again, so that their clocks need not be right."""

    def __init__(self) -> None:
        self._seen: dict[Path, tuple[float, float, bool]] = {}
        """For each lease: its time of renewal, since when this watch has seen that, and whether it saw it change."""

    def is_renewed(self, lease: LeaseState) -> bool | None:
        """Return whether the process is seen to live or has let its lease expire, or None if it is too early to say."""
        if lease.is_held is not None:
            return lease.is_held
        now = time.monotonic()
        renewed_at, since, has_changed = self._seen.get(lease.path, (lease.renewed_at, now, False))
        if renewed_at != lease.renewed_at:
            # A renewal shows life only if it is known to be recent.
            renewed_at, since, has_changed = lease.renewed_at, now, now - since < EXPIRY_SECONDS
        self._seen[lease.path] = renewed_at, since, has_changed
        if now - since >= EXPIRY_SECONDS:
            return False
        if has_changed:
            return True
        age = time.time() - renewed_at
        has_missed_renewals = now - since > 2.5 * RENEW_SECONDS
        return (
            False if age > _MAX_CLOCK_SKEW_SECONDS or (age > EXPIRY_SECONDS and has_missed_renewals) else None
        )


def try_flock(descriptor: int, kind: int) -> bool:
    """Take a lock, and return False if another process has it. Where there are no locks, nobody has it."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True


def _read_lease(path: Path) -> LeaseState:
    try:
        # Opening a file makes NFS ask the server for its times.
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            status, is_locked = os.fstat(file.fileno()), not try_flock(file.fileno(), fcntl.LOCK_SH)
            lines = [line for line in file.read().split("\n") if line]
    except PermissionError:
        status, is_locked, lines = path.stat(), False, []
    is_held: bool | None = is_locked
    # The leases of earlier releases have other names, and only their locks speak for them.
    if not is_locked and (name := _NAME.fullmatch(path.name)):
        is_held = is_running(name[1]) and path.parent.stat().st_ino == int(name[2])
    return LeaseState(path, is_held, status.st_mtime, status.st_uid, lines)
