"""The interfaces that a training loop implements so that the guard can save, restore and diagnose it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.health.step_stats import Health

IsFaulty = Callable[[Health], bool]


class TrainState(Protocol):
    """The state of training, which is equal on all ranks."""

    def arrays(self) -> Arrays:
        """Return the weights, optimizer slots and non-trainable state by name. The guard only reads them."""

    def notes(self) -> Notes:
        """Return whatever else a checkpoint must hold, as JSON values."""

    def restore(self, arrays: Arrays, notes: Notes) -> None:
        """Copy a checkpoint into the state."""

    def reset(self) -> None:
        """Go back to the state before the first step. Collective."""

    def learning_rate(self, step: int) -> float:
        """Return the scheduled learning rate, before recovery's cuts."""

    def rows_in(self, steps: range) -> int:
        """Return how many rows these steps hold, over all ranks."""


class TrialSteps(Protocol):
    """Runs training steps without saving or journaling them. Only a loop that can reread its rows offers it."""

    def reset(self) -> None:
        """Go back to the state before the first step. Collective."""

    def measure(self, step: int, left_out: Array) -> Array:
        """Run forward and backward without the rows `left_out`, and return all ranks' slots. Collective."""

    def apply(self, step: int, learning_rate: float) -> None:
        """Update the weights with the gradients of the last `measure`. Collective."""


@dataclass(frozen=True)
class BadRow:
    """A row that makes a step fail. Its `key` is the same on every rank and in every epoch."""

    key: int
    file: str
    line: int
    column: str | None = None
    value: str | None = None
    description: str | None = None
    """How to name the row in words, if it has no file and line."""


class ReplayableStep(Protocol):
    """One rank's share of one step, which diagnosis reruns. No method is collective or changes any state."""

    @property
    def size(self) -> int:
        """The number of rows. The methods name rows by their position."""

    def measure(self, rows: Array, filler: Array) -> Health:
        """Run forward and backward on `rows`, in a batch that is filled up with the healthy rows `filler`."""

    def describe_rows(self, rows: Array, healthy: Array, is_faulty: IsFaulty) -> list[BadRow]:
        """Return the file and line of bad rows. `healthy` and `is_faulty` serve to find the column at fault."""

    def find_nonfinite_op(self, rows: Array, filler: Array) -> str | None:
        """Return the first layer or op whose output or gradient is not finite on these rows."""

    def replay_tensors(self) -> dict[str, Arrays]:
        """Return what it takes to run the step in another process: `batch`, and `weights` if possible."""


@runtime_checkable
class CoupledStep(Protocol):
    """A step whose rows read other ranks' rows. Its `measure` reads only the rows that it is given."""

    def rerun(self) -> Health:
        """Run the step again exactly as it ran."""
