"""Removes the files that Open MPI leaves on this host when `mpirun` is killed before it can."""

import glob
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# One for each rank of the host, named NAME.HOST[.USER].JOB.RANK. Version 4 says `vader`, and 5 `sm`.
_SEGMENT = re.compile(rb"(?m) (/.*/(?:sm|vader)_segment\..+\.)\d+$")
_MIN_POLL_SECONDS = 0.05


@contextmanager
def clean_up_after(mpirun: int) -> Iterator[None]:
    """Remove the job's shared-memory files when the block ends. `mpirun` and its ranks must be gone by then."""
    prefixes: set[str] = set()
    has_ended, began = threading.Event(), time.monotonic()

    def watch() -> None:
        # Only a live rank shows which files are this job's. Polling backs off, since MPICH has none.
        while not prefixes and not has_ended.wait(_MIN_POLL_SECONDS + (time.monotonic() - began) / 10):
            prefixes.update(_find_segment_prefixes(mpirun))

    watcher = threading.Thread(target=watch, name="evenkeel-cleanup", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()
        for prefix in map(Path, prefixes):
            with suppress(OSError):
                for segment in prefix.parent.glob(f"{glob.escape(prefix.name)}*"):
                    segment.unlink(missing_ok=True)
        remove_session_folder(mpirun)


def remove_session_folder(mpirun: int) -> None:
    """Open MPI 5 names this folder by process id, and cannot start if an earlier process has left one."""
    shutil.rmtree(Path(tempfile.gettempdir()) / f"ompi.{mpirun}", ignore_errors=True)


def _find_segment_prefixes(mpirun: int) -> set[str]:
    prefixes = set()
    with suppress(psutil.Error):
        for process in psutil.Process(mpirun).children(recursive=True):
            with suppress(OSError):
                maps = Path(f"/proc/{process.pid}/maps").read_bytes()
                prefixes |= {prefix.decode(errors="surrogateescape") for prefix in _SEGMENT.findall(maps)}
    return prefixes
