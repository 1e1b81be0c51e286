"""Turns all ranks' health numbers into one verdict. Every rank has the same numbers, so the same verdict."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.settings import DetectorSettings
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.distributed.table import Table
from evenkeel.monitor.health.detectors import Detectors
from evenkeel.monitor.health.faults import Fault, drift_fault, numerical_fault
from evenkeel.monitor.health.state_check import check_state
from evenkeel.monitor.health.step_stats import Health, Slot, StepStats, healths_of
from evenkeel.monitor.health.table_check import check_table
from evenkeel.monitor.journal.events import Notice, Publish

_HISTORY_STEPS = 50
_FEW_STEPS, _FALLEN = 4, 0.6
_STEPS_BETWEEN_WARNINGS = 500
# Ranks that round differently do so in every step, and copying the whole state each time would be slow.
_STEPS_BETWEEN_RESYNCS = 1000


class HealthChecker:
    def __init__(
        self,
        settings: DetectorSettings,
        publish: Publish,
        resync: Callable[[], float | None],
        tables: Sequence[Table] = (),
        tasks: Sequence[str] = (),
    ) -> None:
        """`resync` makes the ranks' weights equal if they differ only by rounding, and returns by how much."""
        self._tables, self.tasks = tables, tasks
        self._resync, self._resyncs, self._next_drift_check = resync, 0, 0
        self.detectors = Detectors(settings, tasks)
        self.history: deque[tuple[int, Array]] = deque(maxlen=_HISTORY_STEPS)
        self._publish = publish
        self._step = 0
        self.healths: list[Health] = []
        self.stats = StepStats.of([])
        """The statistics of the step that was checked last."""
        self._warned_at: dict[str | None, int] = {}

    def verdict(self, step: int, slots: Array, *, is_final: bool = False) -> Fault | None:
        """Return the step's fault, if it has one that needs recovery."""
        self.history.append((step, slots))
        self.healths = healths_of(slots, self.tasks)
        self._step, self.stats = step, StepStats.of(self.healths)
        if fault := numerical_fault(self.healths):
            return fault
        drift = drift_fault(self.healths)
        if drift and drift.may_be_rounding and step < self._next_drift_check:
            drift = None
        final = self.detectors.inspect_final(self.stats) if is_final else None
        for fault in (drift, *self.detectors.inspect(self.stats), final):
            if fault and not self.is_tolerated(fault):
                return fault
        return None

    def learn(self) -> None:
        """Update the detectors with the last step, once it has been applied."""
        self.detectors.learn(self.stats)

    def check_rerun(self, healths: list[Health]) -> Fault | None:
        """Return the fault of some rerun rows. Only faults of a single step count, and nothing is recorded."""
        if fault := numerical_fault(healths):
            return fault
        found = self.detectors.inspect(StepStats.of(healths))
        return next((f for f in found if f.kind == "spike" and self.detectors.mode(f) == "recover"), None)

    def accept(self, fault: Fault, *, is_new_level: bool = False) -> None:
        """Let the last step through when it is run again, and others like it. A new level holds for all detectors."""
        self.detectors.accept(fault, self.stats, is_new_level=is_new_level)

    def is_loss_falling(self) -> bool:
        """Return whether the loss of the last few steps is well below that of a few steps before them."""
        totals = np.array([slots[:, [Slot.LOSS, Slot.WEIGHT]].sum(axis=0) for _, slots in self.history])
        losses = [loss / weight for loss, weight in totals.tolist() if weight and math.isfinite(loss)]
        means = [
            statistics.fmean(losses[end - _FEW_STEPS : end]) for end in range(_FEW_STEPS, len(losses) + 1)
        ]
        return bool(means) and means[-1] < _FALLEN * max(means)

    def check_weights(self, arrays: Arrays, comm: Communicator) -> Fault | None:
        """Check that every value of the state is finite, and that the ranks agree on it. Collective."""
        fault = check_state(arrays, [check_table(table) for table in self._tables if table.is_tracked]).fault(
            comm
        )
        return fault if fault and not self.is_tolerated(fault) else None

    def check_tables(self, comm: Communicator) -> Fault | None:
        """Check every row of the embedding tables. A fault names the first bad one. Collective."""
        fault = check_state({}, [check_table(table) for table in self._tables]).fault(comm)
        return fault if fault and not fault.may_be_rounding and not self.is_tolerated(fault) else None

    def is_tolerated(self, fault: Fault) -> bool:
        """Return whether the fault needs no recovery: it was only rounding, or its detector only warns or is off."""
        mode = self.detectors.mode(fault)
        if fault.may_be_rounding and mode == "recover" and (difference := self._resync()) is not None:
            self._note_resync(difference)
            return True
        last_warning = self._warned_at.get(fault.detector)
        if mode == "warn" and (last_warning is None or self._step - last_warning >= _STEPS_BETWEEN_WARNINGS):
            self._warned_at[fault.detector] = self._step
            who = f"rank {fault.ranks[0]} " if fault.ranks else ""
            message = f"step {self._step}: {who}{fault.what}. The {fault.detector} detector only warns."
            self._publish(Notice(message=message, detector=fault.detector))
        return mode != "recover"

    def _note_resync(self, difference: float) -> None:
        self._resyncs, self._next_drift_check = self._resyncs + 1, self._step + _STEPS_BETWEEN_RESYNCS
        if self._resyncs.bit_count() == 1:
            message = (
                f"step {self._step}: the ranks' weights differed in their last bits, by at most {difference:.1g} of "
                f"their size, and were re-synchronised from rank 0 ({counted(self._resyncs, 'time')} so far)."
            )
            self._publish(Notice(message=message, detector="drift"))
