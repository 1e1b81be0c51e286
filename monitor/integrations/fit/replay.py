"""Runs any step of a `fit` again as it first ran: to train the steps that a rollback lost, and for trials."""

import bisect
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator, all_gather_numbers
from evenkeel.monitor.health.faults import numerical_fault
from evenkeel.monitor.health.step_stats import Health, Slot, healths_of, pack_slot
from evenkeel.monitor.integrations.batches import ReplayableBatch
from evenkeel.monitor.integrations.fit.batch_log import BatchLog
from evenkeel.monitor.integrations.keras_state import KerasState
from evenkeel.monitor.integrations.measured_function import Measurement
from evenkeel.monitor.integrations.step_functions import TrainStep
from evenkeel.monitor.recovery.protocols import DataShift

_SAMPLE_ROWS, _MIN_SAMPLE_STEPS = 4096, 16
_SAVED_CHANGES = 256


class SettingsLog:
    """What callbacks had set for each step: the learning rates, and scalar variables that the step reads.

    Callbacks are called once for each epoch and batch, so a step that runs again takes its settings from here.
    """

    def __init__(self, state: KerasState, controls: list[tf.Variable]) -> None:
        self._state, self._controls = state, controls
        self._steps: list[int] = []
        self._values: list[list[float]] = []
        self._first: list[float | None] = [*self._read_controls()]
        """The value that each control began with, or None if an earlier launch changed it."""

    def record(self, step: int, measurement: Measurement) -> None:
        rates = zip(self._state.rates, measurement.rates, strict=True)
        values = [value / rate.factor for rate, value in rates if rate.variable is not None]
        values += measurement.controls
        if not self._values or values != self._values[-1]:
            self._steps.append(step)
            self._values.append(values)

    def apply(self, step: int) -> None:
        if place := bisect.bisect_right(self._steps, step):
            self.assign(self._values[place - 1])

    def read(self) -> list[float]:
        """Return the present settings, for `assign`."""
        rates = [rate.asked() for rate in self._state.rates if rate.variable is not None]
        return rates + self._read_controls()

    def assign(self, settings: list[float]) -> None:
        values = iter(settings)
        for rate in self._state.rates:
            if rate.variable is not None:
                rate.set(rate.factor, next(values))
        for variable, value in zip(self._controls, values, strict=False):
            _assign_number(variable, value)

    def changed_controls(self) -> list[float | None]:
        """Return the value of each control, or None if it is as it began. A resume leaves those to the script."""
        pairs = zip(self._read_controls(), self._first, strict=True)
        return [None if value == first else value for value, first in pairs]

    def restore_controls(self, changed: list[float | None]) -> None:
        for place, value in enumerate(changed if len(changed) == len(self._controls) else ()):
            if value is not None:
                _assign_number(self._controls[place], value)
                self._first[place] = None

    def saved(self, up_to: int) -> list[Any]:
        end = bisect.bisect_right(self._steps, up_to)
        start = max(0, end - _SAVED_CHANGES)
        return [self._steps[start:end], self._values[start:end]]

    def restore(self, saved: list[Any]) -> None:
        self._steps, self._values = saved

    def _read_controls(self) -> list[float]:
        return [float(variable.numpy()) for variable in self._controls]


def _assign_number(variable: tf.Variable, value: float) -> None:
    variable.assign(tf.cast(tf.constant(value, tf.float64), variable.dtype))


class FitTrials:
    """Implements `TrialSteps`."""

    def __init__(
        self,
        function: TrainStep,
        state: KerasState,
        batches: BatchLog,
        settings: SettingsLog,
        comm: Communicator,
        *,
        is_shuffled: bool,
    ) -> None:
        self._function, self._state, self._batches, self._settings = function, state, batches, settings
        self._comm, self.is_shuffled = comm, is_shuffled
        self._measured: ReplayableBatch | None = None

    @property
    def steps_per_epoch(self) -> int:
        """Only steps that are near enough to be read ahead count."""
        return min(self._batches.steps_per_epoch or _MIN_SAMPLE_STEPS, 4 * _MIN_SAMPLE_STEPS)

    def step(self, step: int, left_out: Array) -> ReplayableBatch:
        batch = self._batches.get(step)
        return ReplayableBatch(self._function, batch, self._comm.rank, batch.live_rows(left_out))

    def measure(self, step: int, left_out: Array) -> Array:
        self._settings.apply(step)
        trial = self.step(step, left_out)
        trial.measurement = measured = self._function(trial.parts)
        health = measured.health(trial.size) if trial.size else Health()
        slots = all_gather_numbers(self._comm, pack_slot(health))
        self._measured = (
            trial if slots[:, Slot.ROWS].all() and not numerical_fault(healths_of(slots)) else None
        )
        if self._measured is None or not self._function.is_deferred:
            measured.undo()
        return slots

    def apply(self, step: int, learning_rate: float) -> None:
        if self._measured is None or self._measured.measurement is None:
            return
        if scheduled := self._state.learning_rate(step):
            self._state.set_learning_rate_factor(learning_rate / scheduled)
        if self._function.is_deferred:
            self._function.apply(self._measured.measurement)
        else:
            # The step updates in place, and the learning rate was not known when it was measured.
            self._function(self._measured.parts)

    def sample_numbers(self) -> Array:
        """Rows that are not shuffled may be sorted. Then only those of the steps nearby say what is ordinary."""
        batches = self._batches
        count = max(
            _MIN_SAMPLE_STEPS, _SAMPLE_ROWS // batches.get(batches.handed).size if self.is_shuffled else 0
        )
        first = max(1, batches.handed - count)
        matrices = [batches.get(step).numbers() for step in range(first, first + count)]
        # Sequences of another length have other columns.
        width = batches.get(batches.handed).numbers().shape[1]
        return np.concatenate([np.empty((0, width)), *(own for own in matrices if own.shape[1] == width)])

    def find_bad_range(self, key: int, is_bad: Any) -> None:
        return None

    def describe_shift(self, step: int) -> DataShift:
        epoch, batch = self._batches.position_of(step)
        name = "the batches of fit"
        description = f"The change comes at batch {batch + 1} of epoch {epoch + 1}."
        return DataShift(file=name, line=batch + 1, column=None, description=description, previous_file=name)

    def files_of(self, step: int) -> list[str]:
        return []
