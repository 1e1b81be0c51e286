"""The one seam at which injected faults enter. Nothing in detection or recovery knows of it."""

import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.debug.injections import Injection
from evenkeel.jobs.execution.network import Pass
from evenkeel.jobs.models.batches import NO_KEYS, Batch
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.monitor import Health
from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.storage import read_record, write_record
from evenkeel.monitor.distributed.communicator import from_rank_zero

INJECTED_FORMAT = 1

_SURGE_FACTOR, _SURGE_STEPS = 10_000, 20
_DRIFT = 1e-3
_SLOW_SECONDS, _SLOW_STEPS = 0.2, 25
_NEED_ROWS = ("nan-prediction", "nan-gradient", "inf-gradient")


class FaultInjectingTrainer(Trainer):
    def arm(self, injections: Sequence[Injection], record: Path) -> None:
        """Collective. `record` lists those that have fired, so that each fires once in a run."""
        self._record = record
        self._fired: list[str] = from_rank_zero(self.comm, lambda: _read_fired(record))
        # A rank may have gone with its host.
        possible = [
            injection for injection in dict.fromkeys(injections) if injection.rank < self.comm.world_size
        ]
        self._waiting = [injection for injection in possible if str(injection) not in self._fired]
        self._striking: set[str] = set()
        self._surge = range(0)
        self._slow_steps = 0

    def compute(self, step: int, rows: Rows, left_out: Array = NO_KEYS) -> Health:
        for injection in self._take_due(step, len(rows)):
            if injection.kind == "lr-surge":
                self._surge = range(step, step + _SURGE_STEPS)
            elif injection.rank == self.comm.rank:
                self._strike(injection.kind)
        if self._slow_steps:
            self._slow_steps -= 1
            time.sleep(_SLOW_SECONDS)
        return super().compute(step, rows, left_out)

    def forward_backward(self, step: int, batch: Batch) -> Pass:
        result = super().forward_backward(step, batch)
        gradients = result.dense_grads if len(result.dense_grads) else result.embedding_grads[0]
        while self._striking:
            kind = self._striking.pop()
            (result.outputs if kind == "nan-prediction" else gradients)[0] = (
                np.inf if kind == "inf-gradient" else np.nan
            )
        return result

    def update(self, step: int, rate: float) -> None:
        super().update(step, rate * _SURGE_FACTOR if step in self._surge else rate)

    def restore(self, arrays: Arrays, notes: Notes) -> None:
        self._surge = range(0)
        super().restore(arrays, notes)

    def reset(self) -> None:
        self._surge = range(0)
        super().reset()

    def _strike(self, kind: str) -> None:
        if kind in _NEED_ROWS:
            self._striking.add(kind)
        elif kind == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind == "hang":
            while True:
                time.sleep(1)
        elif kind == "slow":
            self._slow_steps = _SLOW_STEPS
        else:
            weight = self.weights.dense[:1]
            weight += np.nan if kind == "nan-weight" else _DRIFT * (1 + abs(weight))

    def _take_due(self, step: int, rows: int) -> list[Injection]:
        """One that needs rows waits for a step in which its rank has some."""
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
    return list(read_record(record, INJECTED_FORMAT)["fired"]) if record.exists() else []
