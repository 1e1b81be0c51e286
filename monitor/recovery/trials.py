"""Trains for a few steps without saving or journaling them, to see what a recovery action would do."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.faults import numerical_fault
from evenkeel.monitor.health.step_stats import healths_of
from evenkeel.monitor.recovery.protocols import ReplayableStep, TrainState, TrialSteps
from evenkeel.monitor.recovery.state import LeftOutRows, RecoveryState

# Fewer steps in a row that are not finite may be bad rows, which the run itself would quarantine.
_MAX_FAILED_STEPS = 3


@dataclass(frozen=True)
class TrialUpdate:
    step: int
    update_ratios: dict[str, float]


class Trials:
    """Trains from whatever weights are loaded, with a recovery state's cuts, and without its bad rows."""

    def __init__(self, steps: TrialSteps, train_state: TrainState, state: RecoveryState) -> None:
        self.steps, self.state = steps, state
        self._train_state, self._left_out = train_state, LeftOutRows(state)

    def with_state(self, state: RecoveryState) -> "Trials":
        return Trials(self.steps, self._train_state, state)

    def step(self, step: int) -> ReplayableStep:
        return self.steps.step(step, self._left_out.at(step))

    def train(self, steps: range, factor: float | None = None, *, must_pass: int | None = None) -> bool:
        """Return whether training got through the steps, with step `must_pass` finite. Collective."""
        applied = {update.step for update in self.updates(steps, factor)}
        wanted = [step for step in steps if not self.state.is_skipped(step)]
        has_ended = bool(applied.intersection(wanted[-_MAX_FAILED_STEPS:])) or not wanted
        return has_ended and (must_pass not in wanted or must_pass in applied)

    def updates(
        self, steps: range, factor: float | None = None, *, watch: bool = False
    ) -> Iterator[TrialUpdate]:
        """Apply the finite steps, and yield after each. `factor` replaces the state's cuts. Collective."""
        failed = 0
        for step in (step for step in steps if not self.state.is_skipped(step)):
            if numerical_fault(healths_of(self.steps.measure(step, self._left_out.at(step)))):
                failed += 1
                if failed == _MAX_FAILED_STEPS:
                    return
                continue
            failed, ratios = 0, self._train_state.watch_update() if watch else dict
            cut = self.state.rate_factor(step) if factor is None else factor
            self.steps.apply(step, cut * self._train_state.learning_rate(step))
            yield TrialUpdate(step, ratios())


def step_losses(steps: Iterable[ReplayableStep], comm: Communicator, task: str | None = None) -> Array:
    """Return each step's mean loss on the loaded weights: infinite after a fault, and NaN without rows.

    With a `task`, that is its loss alone. Collective.
    """
    losses = []
    for healths in zip(*comm.all_gather_object([step.rerun() for step in steps]), strict=True):
        weight = sum(health.of_task(task).weight for health in healths)
        loss = sum(health.of_task(task).loss for health in healths) / weight if weight else math.nan
        losses.append(math.inf if numerical_fault(list(healths)) else loss)
    return np.array(losses)
