"""Brings the parent's vocabularies and normalisation to ranks that cannot see the run folder."""

from collections import deque
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from evenkeel.jobs.data.cache.parts import hash_file
from evenkeel.jobs.data.cache.scratch import ArrayWriter
from evenkeel.jobs.data.cache.store import Cache
from evenkeel.monitor.checkpoints.parent import ParentFiles
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError, writing_to
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import Communicator, from_rank_zero

_BLOCK_BYTES = 1 << 24


def share_parent_features(comm: Communicator, folder: RunFolder, cache: Cache) -> Path:
    """Collective. Return a folder on this host that holds the parent's `features`."""
    parent_files = ParentFiles(folder)
    wanted = from_rank_zero(comm, lambda: _describe_files(parent_files.features))
    if not wanted:
        raise InputError(f"{parent_files.features} is gone. Start a new run with another --run-dir.")
    is_visible = comm.rank == 0 or _describe_files(parent_files.features) == wanted
    if all(comm.all_gather_object(is_visible)):
        return parent_files.path.absolute()

    def broadcast_blocks() -> Iterator[tuple[str, Array]]:
        for name, (size, _) in wanted.items():
            for start in range(0, size or 1, _BLOCK_BYTES):
                length = min(_BLOCK_BYTES, size - start)
                # Padded, since engines carry float32 bit for bit.
                words = np.zeros(-(-length // 4), np.float32)
                block = words.view(np.uint8)[:length]
                if comm.rank == 0:
                    block[:] = np.fromfile(parent_files.features / name, np.uint8, length, offset=start)
                comm.broadcast(words)
                yield name, block

    if is_visible:
        deque(broadcast_blocks(), maxlen=0)
        return parent_files.path.absolute()

    # The ranks of a host cannot receive while one of them holds the entry's lock, so each receives first.
    with writing_to(cache.folder):
        cache.folder.mkdir(parents=True, exist_ok=True)
        received = {}
        for name, blocks in groupby(broadcast_blocks(), key=lambda item: item[0]):
            writer = ArrayWriter(cache.folder, np.uint8)
            for _, block in blocks:
                writer.append(block)
            received[name] = writer.finish()

    def store(entry: Path) -> dict[str, Any]:
        RunFolder(entry).features.mkdir()
        for name, content in received.items():
            content.tofile(RunFolder(entry).features / name)
        return {}

    return cache.entry("inherited", wanted, store)[0]


def _describe_files(features: Path) -> dict[str, tuple[int, str]]:
    try:
        return {path.name: (path.stat().st_size, hash_file(path)) for path in sorted(features.iterdir())}
    except OSError:
        return {}
