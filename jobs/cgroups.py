"""The limits that a container or Slurm has set for this process, in version 1 or 2 of Linux's control groups."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_limit(groups: Path = _GROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Return the host's memory, or less where a limit is set."""
    limits = [psutil.virtual_memory().total]
    for folder, version in _folders("memory", groups, membership):
        with suppress(OSError, ValueError):
            limits.append(
                int((folder / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text())
            )
    return min(limits)


def core_quota(groups: Path = _GROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Return how many cores' time the process may use. A container may see every core and be allowed a few."""
    limits = [os.cpu_count() or 1]
    for folder, version in _folders("cpu", groups, membership):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            # Version 1 writes -1 for no limit, and version 2 "max".
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _folders(controller: str, groups: Path, membership: Path) -> Iterator[tuple[Path, int]]:
    """Yield the process's own group and those above it, since each may set a limit, with their version."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                for folder in (own, *own.parents):
                    yield (groups / controller / folder, 1) if controllers else (groups / folder, 2)
