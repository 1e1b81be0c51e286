"""What the experiments after an alarm have shown. The policy decides from this alone."""

from dataclasses import dataclass

from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.journal.events import Cause
from evenkeel.monitor.recovery.protocols import BadRange, BadRow, DataShift


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    step: int
    fault: Fault
    cause: Cause | None
    """None if the experiments found nothing wrong."""
    evidence: tuple[str, ...] = ()
    """One sentence for each experiment, with its numbers."""
    rows_in_step: int = 0
    origin: str | None = None
    """The first layer or op that is not finite."""
    restore_up_to: int | None = None
    """The last step whose weights can be trusted, if the present ones cannot."""

    bad_rows: tuple[BadRow, ...] = ()
    bad_range: BadRange | None = None
    is_provisional: bool = False
    """Whether the bad rows are healthy on earlier weights, and are blamed only for their extreme values."""
    is_recurring: bool = False
    """Whether so many rows are like these that the provisional ones cannot be outliers either."""
    shift: DataShift | None = None

    is_few_rows: bool = False
    """Whether the weights fail for a few rows only."""
    severity: float | None = None
    """How many times the loss has grown, if it is finite."""
    tested_cut: float | None = None
    """The cut of the learning rate that did best in trials."""
    trials: int = 0
    """How many learning rates were tried. With no `tested_cut`, none of them helped."""

    @property
    def named_rows(self) -> list[BadRow]:
        """The first row of the bad range, if there is one, and then the bad rows."""
        return [*([self.bad_range.first_bad_row] if self.bad_range else []), *self.bad_rows]

    @property
    def task(self) -> str | None:
        """The task that shows the fault, or else the one whose label is bad."""
        rows = self.named_rows
        return self.fault.task or next(filter(None, (row.task for row in rows)), None)

    @property
    def rank(self) -> int | None:
        return self.fault.ranks[0] if self.fault.ranks else None
