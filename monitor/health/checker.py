"""Turns all ranks' health numbers into one verdict. Every rank has the same numbers, so the same verdict."""

import math
from collections import deque

from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.settings import DetectorSettings
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.detectors import Detectors
from evenkeel.monitor.health.faults import Fault, drift_fault, numerical_fault
from evenkeel.monitor.health.state_check import check_state
from evenkeel.monitor.health.step_stats import Health, StepStats, healths_of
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
        self.stats = StepStats.of([])
        """The statistics of the step that was checked last."""
        self._warned_at: dict[str | None, int] = {}

    def verdict(self, step: int, slots: Array) -> Fault | None:
        """Return the step's fault, if it has one that needs recovery."""
        self.history.append((step, slots))
        healths = healths_of(slots)
        self._step, self.stats = step, StepStats.of(healths)
        if fault := numerical_fault(healths):
            return fault
        for fault in (drift_fault(healths), *self.detectors.inspect(self.stats)):
            if fault and not self.is_tolerated(fault):
                return fault
        return None

    def learn(self) -> None:
        """Update the detectors with the last step, once it has been applied."""
        self.detectors.learn(self.stats)
        if math.isfinite(self.stats.prediction_spread):
            self._spreads.append(self.stats.prediction_spread)

    def check_rerun(self, healths: list[Health]) -> Fault | None:
        """Return the fault of some rerun rows. Only faults of a single step count, and nothing is recorded."""
        if fault := numerical_fault(healths):
            return fault
        found = self.detectors.inspect(StepStats.of(healths))
        return next((f for f in found if f.kind == "spike" and self.detectors.mode(f) == "recover"), None)

    def has_usual_spread(self, healths: list[Health]) -> bool:
        """Return whether these rows' predictions vary about as much as those of recent steps.

        Weights that have blown up can be right about all rows but a few, and those few are innocent.
        """
        spreads = [health.prediction_spread for health in healths if math.isfinite(health.prediction_spread)]
        if not spreads or not self._spreads:
            return True
        return min(self._spreads) / 100 <= max(spreads) <= 3 * max(self._spreads) + 1

    def check_weights(self, arrays: Arrays, comm: Communicator) -> Fault | None:
        """Check that every value of the state is finite, and that the ranks agree on it. Collective."""
        fault = check_state(arrays).fault(comm)
        return fault if fault and not self.is_tolerated(fault) else None

    def is_tolerated(self, fault: Fault) -> bool:
        """Return whether the fault's detector is set not to recover. If it is set to warn, it does so here."""
        mode = self.detectors.mode(fault)
        last_warning = self._warned_at.get(fault.detector)
        if mode == "warn" and (last_warning is None or self._step - last_warning >= _STEPS_BETWEEN_WARNINGS):
            self._warned_at[fault.detector] = self._step
            who = f"rank {fault.ranks[0]} " if fault.ranks else ""
            message = f"step {self._step}: {who}{fault.what}. The {fault.detector} detector only warns."
            self._publish(Notice(message=message, detector=fault.detector))
        return mode != "recover"
