"""The state of recovery. It is stored outside checkpoints, so neither a rollback nor a restart forgets it."""

import math
from pathlib import Path

from pydantic import ValidationError

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.storage import read_record, write_record
from evenkeel.monitor.journal.events import Cause, Record

RECOVERY_FORMAT = 1


class LearningRateCut(Record):
    from_step: int
    factor: float


class StepRange(Record):
    first: int
    last: int

    @property
    def steps(self) -> range:
        return range(self.first, self.last + 1)


class LastRollback(Record):
    """The latest fault that led to a rollback, to tell whether the next one is its return."""

    step: int
    cause: Cause
    restored_step: int
    repeats: int = 0
    repeats_in_place: int = 0
    """How many times in a row the fault has returned at the very same step."""
    cuts_before: int = 0
    """How many cuts there were before the fault first came at this step."""


class RecoveryState(Record):
    quarantined: dict[int, int] = {}
    """For each row's key, the step from which it is left out. Earlier steps replay as they first ran."""
    cuts: list[LearningRateCut] = []
    skipped: list[StepRange] = []
    trouble: LastRollback | None = None
    rollbacks_spent: int = 0
    retries_spent: int = 0
    refilled_at: int = 0
    reported: dict[str, list[int]] = {}
    """By validation set, the keys of the rows that an incident has named."""
    transients_by_host: dict[str, int] = {}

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
        write_record(path, RECOVERY_FORMAT, self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path) -> "RecoveryState":
        try:
            return cls.model_validate(read_record(path, RECOVERY_FORMAT)) if path.exists() else cls()
        except ValidationError as error:
            raise InputError(f"{path} cannot be read: {error.errors()[0]['msg']}") from None
