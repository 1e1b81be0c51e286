"""Describes this host: `python -m evenkeel.jobs.host.probe [PATH...]` prints it on one line."""

import shutil
import sys
from pathlib import Path

from evenkeel.jobs.host.software import versions
from evenkeel.monitor.journal.events import Record
from evenkeel.monitor.journal.heartbeats import oom_kills
from evenkeel.monitor.journal.pipe import send_reply


class HostInfo(Record):
    versions: dict[str, str]
    oom_kills: int | None
    existing: list[str]
    """The probed paths that exist."""
    free_bytes: dict[str, int]
    """The free space of the disk where each probed path is, or would be."""


def probe_host(paths: list[str]) -> HostInfo:
    return HostInfo(
        versions=versions(),
        oom_kills=oom_kills(),
        existing=[path for path in paths if Path(path).exists()],
        free_bytes={path: shutil.disk_usage(nearest_existing_folder(Path(path))).free for path in paths},
    )


def nearest_existing_folder(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.is_dir())


if __name__ == "__main__":
    send_reply(probe_host(sys.argv[1:]).model_dump())
