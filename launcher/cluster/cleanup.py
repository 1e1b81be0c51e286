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
_LEAST_PAUSE_SECONDS = 0.05


@contextmanager
def cleared_up_after(mpirun: int) -> Iterator[None]:
    """Leave it once `mpirun` and its ranks are gone."""
    stems: set[str] = set()
    has_ended, began = threading.Event(), time.monotonic()

    def watch() -> None:
        # Only a living rank shows which files are this job's. Ever more rarely, since MPICH has none.
        while not stems and not has_ended.wait(_LEAST_PAUSE_SECONDS + (time.monotonic() - began) / 10):
            stems.update(_stems_mapped_under(mpirun))

    watcher = threading.Thread(target=watch, name="evenkeel-leftovers", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()
        for stem in map(Path, stems):
            with suppress(OSError):
                for segment in stem.parent.glob(f"{glob.escape(stem.name)}*"):
                    segment.unlink(missing_ok=True)
        remove_session_folder(mpirun)


def remove_session_folder(mpirun: int) -> None:
    """Open MPI 5 names it by the process's id, and cannot start where an earlier owner of the id has left one."""
    shutil.rmtree(Path(tempfile.gettempdir()) / f"ompi.{mpirun}", ignore_errors=True)


def _stems_mapped_under(mpirun: int) -> set[str]:
    stems = set()
    with suppress(psutil.Error):
        for process in psutil.Process(mpirun).children(recursive=True):
            with suppress(OSError):
                maps = Path(f"/proc/{process.pid}/maps").read_bytes()
                stems |= {stem.decode(errors="surrogateescape") for stem in _SEGMENT.findall(maps)}
    return stems
