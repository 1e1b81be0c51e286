"""Starts `mpirun` so that nothing of it outlives the launcher, and ends it."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

from evenkeel.jobs.process import end_with_parent
from evenkeel.launcher.cluster.cleanup import cleared_up_after, remove_session_folder
from evenkeel.launcher.cluster.mpirun import RANK_TAG

# SIGTERM lets mpirun end the ranks of other hosts, and clear its shared memory away.
_TERMINATE_SECONDS = 3.0
_KILL_SECONDS = 10.0
_LAST_WORDS = 8


@contextmanager
def started(command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """In a session of its own, so that Ctrl-C reaches the launcher alone."""
    # On SIGTERM it waits for the other hosts, for ever if one is cut off, and a dead launcher cannot follow up.
    last_signal = signal.SIGKILL if {"-H", "-hosts"} & set(command) else signal.SIGTERM

    def prepare_child() -> None:
        end_with_parent(last_signal)
        remove_session_folder(os.getpid())

    with (
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=prepare_child,
        ) as mpirun,
        cleared_up_after(mpirun.pid),
    ):
        try:
            yield mpirun
        finally:
            _end(mpirun)


def run_briefly(command: Sequence[str], seconds: float) -> tuple[int | None, str]:
    """The exit status, or None if the time ran out, and what it printed, without tags."""
    with started(command) as mpirun:
        try:
            output, errors = mpirun.communicate(timeout=seconds)
            status: int | None = mpirun.returncode
        except subprocess.TimeoutExpired as late:
            output, errors, status = late.output or b"", late.stderr or b"", None
    return status, RANK_TAG.sub(b"", errors + output).decode(errors="replace")


def gist(lines: Sequence[str]) -> list[str]:
    """The start of a complaint, without its rulers. Causes come first, and general advice later."""
    worded = [line.strip() for line in lines if re.search(r"\w", line)]
    return [f"  {line}" for line in worded[:_LAST_WORDS]]


def _end(mpirun: subprocess.Popen[bytes]) -> None:
    family = _family(mpirun)
    mpirun.terminate()
    mpirun.send_signal(signal.SIGCONT)
    with suppress(subprocess.TimeoutExpired):
        mpirun.wait(_TERMINATE_SECONDS)
    family |= _family(mpirun)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    mpirun.wait()
    # An old rank 0 must not write checkpoints beside a new one.
    deadline = time.monotonic() + _KILL_SECONDS
    while any(map(_is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _family(mpirun: subprocess.Popen[bytes]) -> set[psutil.Process]:
    """Orphans are known by their session, and MPICH's ranks, which leave it, by their parent."""
    family = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == mpirun.pid:
                family.add(psutil.Process(pid))
    for process in [member for member in family if member.pid == mpirun.pid]:
        with suppress(psutil.Error):
            family.update(process.children(recursive=True))
    return family


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
