"""What an incremental save writes, and how long it pauses training, against a full save of the same table."""

import itertools
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.speed import runs
from benchmarks.speed.results import Figure, Options, Table, ratios
from evenkeel.monitor.checkpoints.directory import CheckpointDirectory
from evenkeel.monitor.checkpoints.manager import CheckpointManager
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import CheckpointSettings
from evenkeel.monitor.distributed import table as embedding
from evenkeel.monitor.distributed.communicator import SingleProcess
from evenkeel.monitor.distributed.placement import Placement
from evenkeel.monitor.journal.events import Checkpoint, Event

_DIM, _TOUCHED_SHARE, _TIMES_THE_WORKLOAD = 32, 0.01, 5


class _Cost(NamedTuple):
    megabytes: float
    pause_ms: float


def increments(options: Options) -> Table:
    """One rank's table with Adagrad's slots, of which a random 1% of rows is updated before each save."""
    rows = _TIMES_THE_WORKLOAD * options.workload.users
    with runs.scratch() as folder:
        kinds = {
            "An increment": _saves(folder / "increments", rows, is_sharded=True, incremental=True),
            "A full sharded save": _saves(folder / "sharded", rows, is_sharded=True, incremental=False),
            "A full replicated save": _saves(
                folder / "replicated", rows, is_sharded=False, incremental=False
            ),
        }
        # The first save of each kind is full, and the first increment allocates its buffer.
        rounds = [[next(saves) for saves in kinds.values()] for _ in range(options.repeats + 2)][2:]
        for saves in kinds.values():
            saves.close()
    figures = []
    for field, words in enumerate(("written, MB", "pause, ms")):
        increment, *fulls = samples = [[costs[kind][field] for costs in rounds] for kind in range(len(kinds))]
        figures += [
            Figure(f"{name}: {words}", own, "{:,.1f}") for name, own in zip(kinds, samples, strict=True)
        ]
        figures += [
            Figure(
                f"An increment against {name.lower()}: {words.split(',')[0]}",
                ratios(increment, full),
                "{:.3f}",
                at_most=0.05,
            )
            for name, full in zip(list(kinds)[1:], fulls, strict=True)
        ]
    return Table(f"Saves of {rows:,} rows, with {_TOUCHED_SHARE:.0%} of them touched", figures)


def _saves(path: Path, rows: int, *, is_sharded: bool, incremental: bool) -> Generator[_Cost, None, None]:
    placement = Placement.sharded(rows, _DIM, 0, 1) if is_sharded else Placement.replicated(rows, _DIM)
    random, events = np.random.default_rng(0), list[Event]()
    weights, slots = random.random((rows, _DIM), np.float32), np.ones((1, rows, _DIM), np.float32)
    table = embedding.Table("user", placement, weights, slots)
    arrays = {embedding.weights_name("user"): weights, embedding.slots_name("user"): slots}
    arrays["weights/dense/layers"] = np.ones(100_000, np.float32)
    table.compute_checksums()
    folder, settings = RunFolder(path), CheckpointSettings(incremental=incremental, keep=1)
    with closing(CheckpointManager(folder, settings, SingleProcess(), events.append, [table])) as manager:
        for step in itertools.count(1):
            touched = random.choice(rows, int(_TOUCHED_SHARE * rows), replace=False)
            table.touch(touched)
            weights[touched] += 1
            manager.start_save(step, arrays, {}, is_checkpoint=True, is_best=False)
            if problem := manager.finish_save(lambda fault: False) or manager.write_problem():
                raise runs.Failed(str(problem))
            saved = events[-1]
            assert isinstance(saved, Checkpoint)
            files = CheckpointDirectory(folder.checkpoints).path(step).iterdir()
            written = sum(file.stat().st_size for file in files)
            manager.note_healthy(step, is_final=True)
            manager.wait()
            yield _Cost(written / 1e6, 1000 * saved.pause_seconds)
