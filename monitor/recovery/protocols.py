"""What the guard asks of the loop that it guards."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.health.step_stats import Health


class TrainState(Protocol):
    """The state of training, equal on all ranks."""

    def arrays(self) -> Arrays:
        """Weights, optimizer slots and non-trainable state, by name. The guard only reads them."""

    def notes(self) -> Notes:
        """Whatever else a checkpoint must hold, as JSON values."""

    def restore(self, arrays: Arrays, notes: Notes) -> None:
        """Copy a checkpoint in."""

    def reset(self) -> None:
        """Go back to the state before the first step."""

    def learning_rate(self, step: int) -> float:
        """By the schedule, before recovery's cuts."""

    def rows_in(self, steps: range) -> int:
        """How many rows these steps hold, over all ranks."""


class TrialSteps(Protocol):
    """The run's first steps, off the record. A loop that cannot read its first rows again offers none."""

    def reset(self) -> None: ...

    def measure(self, step: int, left_out: Array) -> Array:
        """Collective. Returns the slots of all ranks."""

    def apply(self, step: int, rate: float) -> None:
        """Collective."""


@dataclass(frozen=True)
class BadRow:
    """A row that makes a step fail. `key` is the same wherever and whenever the row turns up."""

    key: int
    file: str
    line: int
    column: str | None = None
    value: str | None = None
    told: str | None = None
    """How to name the row in words, if it has no file and line."""


class ReplayableStep(Protocol):
    """One rank's share of one step. Used only after a fault; no method is collective or changes any state."""

    @property
    def size(self) -> int:
        """The number of rows. Methods name them by position."""

    def measure(self, rows: Array, beside: Array) -> Health:
        """Run forward and backward on `rows`, with the healthy rows `beside` filling the batch at weight zero."""

    def name(self, rows: Array, healthy: Array, fails: "Test") -> list[BadRow]:
        """Say where guilty rows come from. `healthy` rows and `fails` help to single out a column."""

    def locate(self, rows: Array, beside: Array) -> str | None:
        """The first layer or op whose output or gradient is not finite on these rows."""

    def exhibits(self) -> dict[str, Arrays]:
        """What it takes to run this again elsewhere: `batch`, and `weights` if they can be had."""


@runtime_checkable
class Coupled(Protocol):
    """An attempt whose rows read other ranks' rows. Its `measure` then reads only the rows that it is given."""

    def repeat(self) -> Health:
        """Run the step again just as it ran."""


class Test(Protocol):
    def __call__(self, health: Health, /) -> bool: ...
