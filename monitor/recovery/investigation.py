"""One alarm under investigation: what the experiments may use, and the evidence that they have gathered."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.checker import HealthChecker
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.health.step_stats import Health
from evenkeel.monitor.journal.events import Cause
from evenkeel.monitor.recovery import policy
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.protocols import ReplayableStep, TrainState
from evenkeel.monitor.recovery.state import RecoveryState
from evenkeel.monitor.recovery.trials import Trials, step_losses
from evenkeel.monitor.recovery.weight_loader import WeightLoader

REFERENCE_STEPS = 32
_MAX_STEPS_FROM_FRESH, _MAX_SCRIPT_STEPS_FROM_FRESH = 5000, 250


@dataclass(kw_only=True)
class Investigation:
    """The inputs of one diagnosis, and its evidence. They are equal on all ranks, apart from each rank's rows."""

    step: int
    updates: int
    """How many steps the present weights have had. It is `step - 1`, but for the check after the last update."""
    fault: Fault
    recent: list[ReplayableStep]
    """The latest steps that trained well, for a loop that cannot reread its rows."""
    older: list[ReplayableStep]
    """A sample of the last hundred steps, for a loop that cannot reread its rows."""
    good_steps: list[int]
    """The steps of the good checkpoints in rising order, with 0 for fresh weights."""
    train_state: TrainState
    weights: WeightLoader
    trials: Trials | None
    checker: HealthChecker
    state: RecoveryState
    settings: RecoverySettings
    size: policy.RunSize
    comm: Communicator
    proven_faults: dict[tuple[str | None, str | None], int]
    """How often rows have failed at each op for each column, of those that experiments have proven to be bad data."""
    evidence: list[str] = field(default_factory=list)

    def conclude(self, cause: Cause | None, **found: Any) -> Diagnosis:
        found.setdefault("fault", self.fault)
        return Diagnosis(step=self.step, cause=cause, evidence=tuple(self.evidence), **found)

    def is_faulty(self, health: Health) -> bool:
        return self.checker.check_rerun([health]) is not None

    @property
    def task(self) -> str | None:
        """The task whose loss the experiments compare. A recovery action is still judged by the whole loss."""
        return None if self.fault.is_fatal else self.fault.task

    def step_losses(self, steps: Iterable[ReplayableStep]) -> Array:
        return step_losses(steps, self.comm, self.task)

    @property
    def checkpoints(self) -> list[int]:
        """The good checkpoints that a rollback could go to, from the likeliest back to fresh weights."""
        limit = policy.rollback_limit(self.step, self.fault, self.state, self.settings)
        earlier = [step for step in reversed(self.good_steps) if step <= limit]
        return self.good_steps[1:2] + earlier if earlier == [0] and not self.can_start_afresh else earlier

    @property
    def is_script(self) -> bool:
        """Whether the steps are a script's. It does not know all its rows, and its model need not be pure."""
        return self.trials is None or self.size.rows is None

    @property
    def can_start_afresh(self) -> bool:
        """Whether the run is young enough to go back to fresh weights. A script loses the batches that it has read."""
        return self.step <= (_MAX_STEPS_FROM_FRESH if self.trials else _MAX_SCRIPT_STEPS_FROM_FRESH)

    @cached_property
    def reference(self) -> list[ReplayableStep]:
        """The steps just before the alarm, whose rows trained well."""
        return self.steps_before(REFERENCE_STEPS)

    @cached_property
    def sample_numbers(self) -> Array:
        """The numeric inputs of ordinary rows."""
        if self.trials:
            return self.trials.steps.sample_numbers()
        matrices = [step.numbers() for step in (*self.older, *self.recent)]
        # Sequences of another length have other columns.
        alike = [own for own in matrices if own.shape[1] == matrices[-1].shape[1]]
        return np.concatenate(alike) if alike else np.empty((0, 0))

    def steps_before(self, count: int) -> list[ReplayableStep]:
        if not self.trials:
            return self.recent
        steps = range(max(1, self.step - count), self.step)
        return [self.trials.step(step) for step in steps if not self.state.is_skipped(step)]


def checkpoint_name(step: int) -> str:
    return f"checkpoint {step}" if step else "fresh weights"


def loss_in_words(loss: float) -> str:
    return f"a loss of {loss:.4g}" if math.isfinite(loss) else "NaN or infinity"


def result_in_words(healths: list[Health]) -> str:
    """Describe the mean loss and the gradient of rows on all ranks."""
    weight = sum(health.weight for health in healths) or 1.0
    loss = sum(health.loss for health in healths) / weight
    norm = math.hypot(*(health.gradient_norm for health in healths)) / weight
    if not math.isfinite(loss + norm) or any(
        own.nonfinite_predictions or own.nonfinite_state for own in healths
    ):
        return "NaN or infinity"
    growth = max(health.statistics_growth for health in healths)
    also = f", growing a moving variance {1 + growth:.3g} times" if growth > 1 else ""
    return f"a loss of {loss:.4g} and a gradient norm of {norm:.3g}{also}"
