"""Turns all ranks' health numbers into one verdict. Every rank has the same numbers, so the same verdict."""

import math
from collections import deque

from evenkeel.monitor.checkpoints import format as checkpoint_format
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.settings import DetectorSettings
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.detectors import Detectors
from evenkeel.monitor.health.faults import Fault, drift_fault, numerical_fault, state_fault
from evenkeel.monitor.health.step_stats import Health, Reading, healths_of
from evenkeel.monitor.journal.events import Notice, Publish

_HISTORY_STEPS = 50
_STEPS_BETWEEN_WARNINGS = 500


class HealthChecker:
    def __init__(self, settings: DetectorSettings, publish: Publish) -> None:
        self.detectors = Detectors(settings)
        self.history: deque[tuple[int, Array]] = deque(maxlen=_HISTORY_STEPS)
        self._publish = publish
        self._step = 0
        self._spreads: deque[float] = deque(maxlen=_HISTORY_STEPS)
        self.reading = Reading.of([])
        """Of the last verdict's step."""
        self._warned_at: dict[str | None, int] = {}

    def verdict(self, step: int, slots: Array) -> Fault | None:
        """The fault of a step that needs recovery, if it has one."""
        self.history.append((step, slots))
        healths = healths_of(slots)
        self._step, self.reading = step, Reading.of(healths)
        if fault := numerical_fault(healths):
            return fault
        for fault in (drift_fault(healths), *self.detectors.inspect(self.reading)):
            if fault and not self.tolerates(fault):
                return fault
        return None

    def learn(self) -> None:
        """The step of the last verdict was applied."""
        self.detectors.learn(self.reading)
        if math.isfinite(self.reading.prediction_spread):
            self._spreads.append(self.reading.prediction_spread)

    def judge(self, healths: list[Health]) -> Fault | None:
        """Like `verdict`, for a replay of some rows: only faults of a single step count, and nothing is noted."""
        if fault := numerical_fault(healths):
            return fault
        found = self.detectors.inspect(Reading.of(healths))
        return next((f for f in found if f.kind == "spike" and self.detectors.mode(f) == "recover"), None)

    def looks_usual(self, healths: list[Health]) -> bool:
        """Whether these rows' predictions vary about as much as those of recent steps.

        Weights that have blown up can be right about all rows but a few, and those few are innocent.
        """
        spreads = [health.prediction_spread for health in healths if math.isfinite(health.prediction_spread)]
        if not spreads or not self._spreads:
            return True
        return min(self._spreads) / 100 <= max(spreads) <= 3 * max(self._spreads) + 1

    def scan(self, arrays: Arrays, comm: Communicator) -> Fault | None:
        """Collective. Check every value of the state, and that the ranks agree on it."""
        inspection = checkpoint_format.inspect(arrays)
        fault = state_fault(comm.all_gather_object((inspection.digest, inspection.nonfinite)))
        return fault if fault and not self.tolerates(fault) else None

    def tolerates(self, fault: Fault) -> bool:
        """Whether the fault's detector is set not to recover. If it is set to warn, it does so here."""
        mode = self.detectors.mode(fault)
        last_warning = self._warned_at.get(fault.detector)
        if mode == "warn" and (last_warning is None or self._step - last_warning >= _STEPS_BETWEEN_WARNINGS):
            self._warned_at[fault.detector] = self._step
            who = f"rank {fault.ranks[0]} " if fault.ranks else ""
            message = f"step {self._step}: {who}{fault.what}. The {fault.detector} detector only warns."
            self._publish(Notice(message=message, detector=fault.detector))
        return mode != "recover"
