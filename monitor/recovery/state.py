"""The state of recovery. It is stored outside checkpoints, so neither a rollback nor a restart forgets it."""

import math
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.retries import exists
from evenkeel.monitor.common.storage import read_record, write_record
from evenkeel.monitor.journal.events import Cause, Record

RECOVERY_FORMAT = 2
_IF_DAMAGED = (
    "Restore it from a backup, or remove it. Without it the run resumes, but forgets which rows were quarantined "
    "or excluded and how the learning rate was cut, so it may meet those faults and recover from them again."
)


class LearningRateCut(Record):
    from_step: int
    factor: float
    is_for_few_rows: bool = False
    """Whether it answers an overflow in a few rows, and not a loss that rose for most."""


class StepRange(Record):
    first: int
    last: int

    @property
    def steps(self) -> range:
        return range(self.first, self.last + 1)


class ExcludedRange(Record):
    """Consecutive rows that are excluded from a step on."""

    first_key: int
    last_key: int
    from_step: int

    @property
    def keys(self) -> range:
        return range(self.first_key, self.last_key + 1)


class LastRollback(Record):
    """The latest fault that led to a rollback, to tell whether the next one is its return."""

    step: int
    cause: Cause
    restored_step: int
    repeats: int = 0
    severity: float | None = None
    """How many times the loss had grown, if it was finite."""
    useless_cuts: int = 0
    """How many cuts in a row have neither delayed this fault nor made it milder."""
    cuts_before: int = 0
    """How many cuts there were before the first of those."""


class RecoveryState(Record):
    quarantined: dict[int, int] = {}
    """For each row's key, the step from which it is quarantined. Earlier steps replay as they first ran."""
    provisional: list[int] = []
    """The quarantined rows that are healthy on fresh weights. They are released if the weights prove at fault."""
    excluded: list[ExcludedRange] = []
    cuts: list[LearningRateCut] = []
    cuts_failed: bool = False
    """Whether cuts have been withdrawn because rows went on overflowing at any learning rate."""
    skipped: list[StepRange] = []
    trouble: LastRollback | None = None
    rollbacks_spent: int = 0
    retries_spent: int = 0
    refilled_at: int = 0
    reported: dict[str, list[int]] = {}
    """By validation set, the keys of the rows that an incident has named."""
    noticed: list[str] = []
    """What has had a notice, so that a later epoch or a replay does not repeat it."""
    transients_by_host: dict[str, int] = {}
    hardware_restarts: list[int] = []
    """The checkpoint that each restart after a wrong rank went back to."""

    def rate_factor(self, step: int) -> float:
        return math.prod(cut.factor for cut in self.cuts if cut.from_step <= step)

    def is_skipped(self, step: int) -> bool:
        return any(steps.first <= step <= steps.last for steps in self.skipped)

    def note_progress(self, step: int, refill_steps: int) -> bool:
        """Refill the budgets if the run is further than ever before. Return whether that changed them."""
        refills = (step - self.refilled_at) // refill_steps
        if refills <= 0:
            return False
        self.refilled_at += refills * refill_steps
        was_spent = bool(self.rollbacks_spent or self.retries_spent)
        self.rollbacks_spent = max(0, self.rollbacks_spent - refills)
        self.retries_spent = max(0, self.retries_spent - refills)
        return was_spent

    def save(self, path: Path) -> None:
        write_record(path, RECOVERY_FORMAT, self.model_dump(mode="json"), keeps_copy=True)

    @classmethod
    def load(cls, path: Path) -> "RecoveryState":
        if not exists(path):
            return cls()
        try:
            return cls.model_validate(read_record(path, RECOVERY_FORMAT, _IF_DAMAGED))
        except ValidationError as error:
            raise InputError(f"{path} cannot be read: {error.errors()[0]['msg']}. {_IF_DAMAGED}") from None


class LeftOutRows:
    """The quarantined and excluded rows of a state, as the sorted keys that each step must not train on."""

    def __init__(self, state: RecoveryState) -> None:
        self._state = state
        self._starts = np.unique([*state.quarantined.values(), *(rows.from_step for rows in state.excluded)])
        self._steps, self._keys = range(0), np.empty(0, np.int64)

    def at(self, step: int) -> Array:
        if step not in self._steps:
            state, starts = self._state, [-1, *self._starts.tolist(), 1 << 62]
            place = int(np.searchsorted(starts, step, side="right"))
            single = np.array([key for key, start in state.quarantined.items() if start <= step], np.int64)
            ranges = [
                np.arange(own.first_key, own.last_key + 1) for own in state.excluded if own.from_step <= step
            ]
            self._steps = range(starts[place - 1], starts[place])
            self._keys = np.unique(np.concatenate([single, *ranges]))
        return self._keys
