"""Brings the parent's vocabularies and normalisation to ranks that cannot see the run folder."""

from pathlib import Path
from typing import Any

import numpy as np

from evenkeel.jobs.data.cache.parts import hash_file
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.monitor.checkpoints.parent import ParentFiles
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import Communicator, from_rank_zero


def share_parent_features(comm: Communicator, folder: RunFolder, cache: Cache) -> Path:
    """Collective. Return a folder on this host that holds the parent's `features`."""
    parent_files = ParentFiles(folder)
    wanted = from_rank_zero(comm, lambda: _describe_files(parent_files.features))
    if not wanted:
        raise InputError(f"{parent_files.features} is gone. Start a new run with another --run-dir.")
    is_visible = comm.rank == 0 or _describe_files(parent_files.features) == wanted
    if all(comm.all_gather_object(is_visible)):
        return parent_files.path.absolute()

    received = {}
    for name, (size, _) in wanted.items():
        # Padded, since engines carry float32 bit for bit.
        words = np.zeros(-(-size // 4), np.float32)
        received[name] = words.view(np.uint8)[:size]
        if comm.rank == 0:
            received[name][:] = np.fromfile(parent_files.features / name, np.uint8)
        comm.broadcast(words)

    def store(entry: Path) -> dict[str, Any]:
        RunFolder(entry).features.mkdir()
        for name, content in received.items():
            content.tofile(RunFolder(entry).features / name)
        return {}

    return parent_files.path.absolute() if is_visible else cache.entry("inherited", wanted, store)[0]


def _describe_files(features: Path) -> dict[str, tuple[int, str]]:
    try:
        return {path.name: (path.stat().st_size, hash_file(path)) for path in sorted(features.iterdir())}
    except OSError:
        return {}
