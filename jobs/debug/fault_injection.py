"""The one seam at which injected faults enter. Nothing in detection or recovery knows of it."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.debug.injections import Injection
from evenkeel.jobs.execution.network import PassResult
from evenkeel.jobs.models.batches import NO_KEYS, Batch
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.monitor import Health
from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.retries import exists
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import read_record, write_record
from evenkeel.monitor.distributed.communicator import from_rank_zero

INJECTED_FORMAT = 1

_SURGE_FACTOR, _SURGE_STEPS = 10_000, 20
_DRIFT = 1e-3
_SLOW_SECONDS, _SLOW_STEPS = 0.2, 25
_NEED_ROWS = ("nan-prediction", "nan-gradient", "inf-gradient")


def trainer_factory(injections: Sequence[Injection], folder: RunFolder) -> Callable[..., Trainer]:
    """Return the constructor of a trainer that injects these faults, or of a plain one if there are none."""
    return partial(FaultInjectingTrainer, injections, folder.injected) if injections else Trainer


class FaultInjectingTrainer(Trainer):
    def __init__(
        self, injections: Sequence[Injection], record: Path, *arguments: Any, **options: Any
    ) -> None:
        """Build a `Trainer`. The file `record` lists the injections that have fired, so that each fires once."""
        super().__init__(*arguments, **options)
        self._record = record
        self._fired: list[str] = from_rank_zero(self.comm, lambda: _read_fired(record))
        # A rank may have gone with its host.
        possible = [
            injection for injection in dict.fromkeys(injections) if injection.rank < self.comm.world_size
        ]
        self._waiting = [injection for injection in possible if str(injection) not in self._fired]
        self._pending_values: set[str] = set()
        self._surge = range(0)
        self._slow_steps = 0
        self._is_wrong = False

    def compute(self, step: int, rows: Rows, quarantined: Array = NO_KEYS) -> Health:
        for injection in self._take_due(step, len(rows)):
            if injection.kind == "lr-surge":
                self._surge = range(step, step + _SURGE_STEPS)
            elif injection.rank == self.comm.rank:
                self._inject(injection.kind)
        if self._slow_steps:
            self._slow_steps -= 1
            time.sleep(_SLOW_SECONDS)
        return super().compute(step, rows, quarantined)

    def forward_backward(self, step: int, batch: Batch, rank: int | None = None) -> PassResult:
        result = super().forward_backward(step, batch, rank)
        if not (self._is_wrong or self._pending_values):
            return result
        result = PassResult(*map(np.array, result))
        if self._is_wrong:
            # The loss and the gradient's norm stay right, so only another rank can tell.
            for values in (result.dense_grads, result.embedding_grads):
                values *= -1
        gradients = result.dense_grads if len(result.dense_grads) else result.embedding_grads[0]
        while self._pending_values:
            kind = self._pending_values.pop()
            (result.outputs if kind == "nan-prediction" else gradients)[0] = (
                np.inf if kind == "inf-gradient" else np.nan
            )
        return result

    def update(self, step: int, learning_rate: float) -> None:
        super().update(step, learning_rate * _SURGE_FACTOR if step in self._surge else learning_rate)

    def restore(self, arrays: Arrays, notes: Notes) -> None:
        self._surge = range(0)
        super().restore(arrays, notes)

    def reset(self, *, new_ids_are_unknown: bool = False) -> None:
        self._surge = range(0)
        super().reset(new_ids_are_unknown=new_ids_are_unknown)

    def _inject(self, kind: str) -> None:
        if kind in _NEED_ROWS:
            self._pending_values.add(kind)
        elif kind == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind == "hang":
            while True:
                time.sleep(1)
        elif kind == "wrong-rank":
            self._is_wrong = True
        elif kind == "slow":
            self._slow_steps = _SLOW_STEPS
        else:
            # The last row that this rank holds of its largest table.
            tables = [table.weights for table in self.embeddings.tables if len(table.weights)]
            in_table = "embedding" in kind and tables
            weight = max(tables, key=len)[-1, :1] if in_table else self.weights.dense[:1]
            weight += np.nan if kind.startswith("nan") else _DRIFT * (1 + abs(weight))

    def _take_due(self, step: int, rows: int) -> list[Injection]:
        """Return the injections that fire now. One that needs rows waits for a step in which its rank has some."""
        if all(injection.step > step for injection in self._waiting):
            return []
        rows_by_rank = self.comm.all_gather_object(rows)
        due = [
            i for i in self._waiting if i.step <= step and (rows_by_rank[i.rank] or i.kind not in _NEED_ROWS)
        ]
        self._waiting = [injection for injection in self._waiting if injection not in due]
        self._fired += map(str, due)
        from_rank_zero(self.comm, lambda: write_record(self._record, INJECTED_FORMAT, {"fired": self._fired}))
        return due


def _read_fired(record: Path) -> list[str]:
    return (
        list(read_record(record, INJECTED_FORMAT, "Remove it, and the faults are injected again.")["fired"])
        if exists(record)
        else []
    )
