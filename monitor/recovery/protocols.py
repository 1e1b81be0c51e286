"""The interfaces that a training loop implements so that the guard can save, restore and diagnose it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.health.step_stats import Health

IsFaulty = Callable[[Health], bool]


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
    task: str | None = None
    """The task whose label the column is, if it is one."""


@dataclass(frozen=True)
class BadRange:
    """Consecutive rows of one file, many of which make a step fail."""

    keys: range
    first_bad_row: BadRow
    lines: tuple[int, int]
    is_whole_file: bool
    evidence: str


@dataclass(frozen=True)
class DataShift:
    """Where the training data changes, and in which column, if one shows it."""

    file: str
    line: int
    column: str | None
    description: str
    previous_file: str
    """The file of the rows one step before. It is `file` unless the data changes between two files."""


class Fingerprint(NamedTuple):
    """A few numbers of one forward and backward pass, which two ranks must agree on."""

    loss: float
    gradient_norm: float
    projection: float
    """The gradient's product with a fixed vector of signs, which shows errors that keep the norm."""

    @property
    def size(self) -> float:
        return abs(self.loss) + self.gradient_norm if math.isfinite(sum(self)) else math.inf


class TrainState(Protocol):
    """The state of training, which is equal on all ranks."""

    def arrays(self) -> Arrays:
        """Return the weights, optimizer slots and non-trainable state by name, as views or as copies."""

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

    def watch_update(self) -> Callable[[], dict[str, float]]:
        """Copy the weights that the coming update changes. The result then returns each layer's update ratio.

        With sharded tables, both calls are collective.
        """


class ReplayableStep(Protocol):
    """One rank's share of one step, which runs on whatever weights are loaded.

    No method is collective or changes any state. The methods name rows by their position.
    """

    @property
    def size(self) -> int:
        """The number of rows."""

    def rerun(self) -> Health:
        """Run the step again exactly as it ran."""

    def measure(self, rows: Array, filler: Array) -> Health:
        """Run forward and backward on `rows`, in a batch that is filled up with the healthy rows `filler`."""

    def numbers(self) -> Array:
        """Return the numeric inputs as a matrix, with a row for each row."""

    def describe_rows(self, rows: Array, healthy: Array, is_faulty: IsFaulty) -> list[BadRow]:
        """Return the file and line of bad rows. `healthy` and `is_faulty` serve to find the column at fault."""

    def find_nonfinite_op(self, rows: Array, filler: Array) -> str | None:
        """Return the first layer or op whose output or gradient is not finite on these rows."""

    def replay_tensors(self) -> dict[str, Arrays]:
        """Return what it takes to run the step in another process: `batch`, and `weights` if possible."""

    def fingerprint(self) -> Fingerprint:
        """Return the fingerprint of the pass that training made. Call it before anything else is computed."""

    def share(self) -> Any:
        """Return what another rank needs to compute this share, as a value that can be pickled."""

    def compute_share(self, share: Any) -> Fingerprint:
        """Compute any rank's share here. The gradients that wait for the update stay as they are."""


@runtime_checkable
class DivisibleStep(Protocol):
    """A `ReplayableStep` whose pass in training may have used results of other ranks.

    Its `rerun` computes those itself. That gives the same loss, and another share of the job's gradient.
    """

    @property
    def is_divided(self) -> bool:
        """Whether it used them. All ranks give the same answer."""

    def rerun_divided(self) -> Health:
        """Run the step again as training did. Collective."""


class TrialSteps(Protocol):
    """Runs any step of the run without saving or journaling it. Only a loop that can reread its rows offers it."""

    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def is_shuffled(self) -> bool:
        """Whether every step is a random sample of all rows, so that the data cannot shift."""

    def step(self, step: int, left_out: Array) -> ReplayableStep:
        """Return this rank's share of a step, without the rows `left_out`."""

    def measure(self, step: int, left_out: Array) -> Array:
        """Run forward and backward without the rows `left_out`, and return all ranks' slots. Collective."""

    def apply(self, step: int, learning_rate: float) -> None:
        """Update the weights with the gradients of the last `measure`. Collective."""

    def sample_numbers(self) -> Array:
        """Return the numeric inputs of rows from all over the training data, in the order of the files."""

    def find_bad_range(self, key: int, is_bad: Callable[[ReplayableStep], bool]) -> BadRange | None:
        """Return the range of bad rows around a bad row, or None if its neighbours are healthy."""

    def files_of(self, step: int) -> list[str]:
        """Return the files that a step's rows come from, over all ranks."""

    def describe_shift(self, step: int) -> DataShift:
        """Compare the rows before a step with those from it on."""
