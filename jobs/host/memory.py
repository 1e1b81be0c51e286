"""Whether a job's embedding tables fit in a host's memory."""

import socket
from contextlib import suppress
from pathlib import Path

import psutil

from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.spec.train import UpdateRuleSpec
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted

# The state in use, and the copy that a checkpoint is written from.
_COPIES = 2


def table_bytes(layout: Layout, optimizer: UpdateRuleSpec) -> dict[str, int]:
    """Return the memory that each embedding table takes in one rank."""
    return {
        feature.table: (feature.vocabulary_size or 0) * optimizer.row_bytes(feature.dim) * _COPIES
        for feature in layout.features.values()
        if feature.table and feature.dim
    }


def check_tables_fit(layout: Layout, optimizer: UpdateRuleSpec, ranks_here: int) -> None:
    if found := find_shortage(layout, optimizer, ranks_here):
        raise InputError("\n".join(found))


def find_shortage(layout: Layout, optimizer: UpdateRuleSpec, ranks_here: int) -> tuple[str, str] | None:
    """If the tables do not fit on this host, return the problem and its fix."""
    tables, limit = table_bytes(layout, optimizer), memory_limit()
    needed = ranks_here * sum(tables.values())
    if needed <= limit:
        return None
    largest = max(tables, key=tables.__getitem__)
    fewer = "Run fewer ranks a host (each then gets more threads), or make" if ranks_here > 1 else "Make"
    return (
        f"The embedding tables need {gigabytes(needed)} for {counted(ranks_here, 'rank')} on "
        f"{socket.gethostname()}, which has {gigabytes(limit)}. The largest is {largest}: "
        f"{gigabytes(tables[largest])} a rank, with the optimizer's slots and the copy for checkpoints.",
        f"{fewer} the tables smaller: fewer ids, fewer dimensions, or `train.embedding_optimizer: rowwise_adagrad`.",
    )


def memory_limit(groups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Return the host's memory, or less where a container or Slurm has set a limit."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            own = Path(group.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):
                    limits.append(int((groups / controllers / folder / name).read_text()))
    return min(limits)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
