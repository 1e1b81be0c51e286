"""The lock that gives a run folder one writer, among all hosts that see it.

A writer takes a lease in the folder, and then looks for other leases. Of two that do so at once, at least one sees
the other. The file `lock` is locked with `flock`, which is all that earlier releases look at. Its first line names the
writer for people, and its second names the writer's lease, since two containers can have one host name and process id.
"""

import fcntl
import logging
import os
import random
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evenkeel.monitor.common import leases
from evenkeel.monitor.common.errors import EXIT_STATUS, InputError, writing_to
from evenkeel.monitor.common.formatting import printable
from evenkeel.monitor.common.leases import Lease, LeaseState, RenewalWatch, read_leases, try_flock
from evenkeel.monitor.common.retries import MISSING, repeat, with_retries

LEASE_VARIABLE = "EVENKEEL_WRITER_LEASE"
"""Gives the ranks the name of their launcher's lease."""

_SUFFIX = ".writer"
# Long enough to outlast a reader's glance at the lock, and the lease of another process that is trying too.
_PATIENCE_SECONDS = 0.5
_POLL_SECONDS = 0.05

_readers_watch = RenewalWatch()
_random = random.SystemRandom()
# For each lock that this process holds, the name of its lease.
_own_leases: dict[Path, str] = {}


@contextmanager
def hold(lock: Path, logs: Path) -> Iterator[None]:
    """Make the run folder with its folder of `logs`, and hold its lock until the block ends."""
    pid = os.getpid()
    name = f"process {pid} on {socket.gethostname()}"
    # A script may change its working directory later.
    key, folder = lock.absolute(), f"The run folder {lock.parent}"
    with writing_to(folder):
        repeat(logs, lambda: logs.mkdir(parents=True, exist_ok=True))
        descriptor = repeat(lock, lambda: os.open(lock, os.O_RDWR | os.O_CREAT, 0o666))
    try:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not try_flock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise _in_use(lock)
            time.sleep(_POLL_SECONDS)
        with writing_to(folder):
            lease = _take_lease(lock)
        try:
            with writing_to(folder):
                repeat(lock, lambda: lock.write_text(f"{name}\n{lease.path.name}\n"))
            _own_leases[key] = lease.path.name
            yield
        finally:
            _own_leases.pop(key, None)
            lease.release()
    finally:
        # A forked child shares the lock. It must neither keep it after the block, nor end it for its parent.
        if os.getpid() == pid:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        with suppress(OSError):
            os.close(descriptor)


def own_lease(lock: Path) -> str | None:
    """Return the name of the lease under which this process writes: its own, or else its launcher's."""
    return _own_leases.get(lock.absolute()) or os.environ.get(LEASE_VARIABLE)


def exit_if_replaced(lock: Path) -> None:
    """End this process at once if the folder has had another writer. Even a last save would harm that one's run."""
    lease = own_lease(lock)
    if lease and (lines := _read_lines(lock)) and lease not in lines:
        message = (
            f"{lock.parent} has been taken over by {lines[0]}, since its earlier writer gave no sign of life "
            f"for {leases.EXPIRY_SECONDS:g} s. This process ends without saving."
        )
        with suppress(OSError, ValueError):
            print(f"Error: {printable(message)}", file=sys.stderr, flush=True)
        os._exit(EXIT_STATUS["failed"])


def is_held(lock: Path) -> bool:
    def is_locked() -> bool:
        with lock.open() as file:
            return not try_flock(file.fileno(), fcntl.LOCK_SH)

    try:
        if with_retries(lock, is_locked):
            return True
    except MISSING:
        return False
    while True:
        verdicts = [(lease, _readers_watch.is_renewed(lease)) for lease in _read_writers(lock)]
        unknown = [lease for lease, verdict in verdicts if verdict is None]
        if any(verdict for _, verdict in verdicts) or any(
            own.is_live(leases.EXPIRY_SECONDS) for own in unknown
        ):
            return True
        if not unknown:
            return False
        # The lease has expired by this host's clock, which may be ahead.
        time.sleep(_POLL_SECONDS)


def _take_lease(lock: Path) -> Lease:
    watch, key = RenewalWatch(), lock.absolute()
    while True:
        expired = _wait_for_others(lock, watch)
        lease = Lease(lock.parent, _SUFFIX, lambda: exit_if_replaced(key))
        others = [other for other in _read_writers(lock) if other.path.name != lease.path.name]
        if all(other in expired for other in others):
            # Should one of them wake up, the missing file tells it that it has been replaced.
            for other in others:
                with suppress(OSError):
                    repeat(other.path, other.path.unlink)
            return lease
        lease.release()
        time.sleep(_random.uniform(0, 2 * _POLL_SECONDS))


def _wait_for_others(lock: Path, watch: RenewalWatch) -> list[LeaseState]:
    """Return the leases in the folder once none of them is live, or raise `InputError` if one proves to be."""
    deadline, has_warned = time.monotonic() + _PATIENCE_SECONDS, False
    while True:
        others = _read_writers(lock)
        verdicts = [watch.is_renewed(other) for other in others]
        if all(verdict is False for verdict in verdicts):
            return others
        if time.monotonic() > deadline:
            if any(verdicts):
                raise _in_use(lock)
            if not has_warned:
                has_warned = True
                logging.getLogger("evenkeel").warning(
                    "%s. Waiting up to %g s for a sign that it still runs.",
                    printable(f"{lock.parent} was last used by {_read_name(lock)}"),
                    leases.EXPIRY_SECONDS,
                )
        time.sleep(_POLL_SECONDS)


def _read_writers(lock: Path) -> list[LeaseState]:
    return read_leases(lock.parent, _SUFFIX)


def _read_lines(lock: Path) -> list[str]:
    with suppress(OSError):
        return lock.read_text(errors="replace").strip().splitlines()
    return []


def _read_name(lock: Path) -> str:
    return next(iter(_read_lines(lock)), "another process")


def _in_use(lock: Path) -> InputError:
    return InputError(
        f"{lock.parent} is in use by {_read_name(lock)}. Stop that run, or pass another --run-dir."
    )
