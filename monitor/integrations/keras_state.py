"""A Keras model and its optimizer, as the state that the guard saves and restores."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.state_check import LOCAL_PREFIX
from evenkeel.monitor.health.update_ratio import layer_of, update_ratios

# Larger state that is not trained is frozen weights, which no step changes.
_MAX_MOVING_VALUES = 1 << 16
_MAX_WATCHED_VALUES = 1 << 18
_Schedule = keras.optimizers.schedules.LearningRateSchedule


class _CutSchedule(_Schedule):  # type: ignore[misc, valid-type]
    def __init__(self, schedule: Any) -> None:
        self.schedule = schedule
        self.factor = tf.Variable(1.0, trainable=False)

    def __call__(self, step: Any) -> Any:
        return self.factor * tf.cast(self.schedule(step), tf.float32)


class KerasState:
    def __init__(self, model: Any, optimizer: Any, comm: Communicator) -> None:
        _refuse_unsupported(model, optimizer)
        if not optimizer.built:
            optimizer.build(model.trainable_variables)
        self.model, self.optimizer = model, optimizer
        self._comm = comm
        self._variables = self._named()
        schedule = getattr(optimizer, "_learning_rate", None)
        self._schedule = _CutSchedule(schedule) if isinstance(schedule, _Schedule) else None
        if self._schedule:
            optimizer._learning_rate = self._schedule
        self._first = self.arrays()
        self._first_rate = self.rate = float(optimizer.learning_rate)
        """The optimizer's learning rate, as last read."""
        self._factor, self._cut_rate = 1.0, self.rate
        self.rows_a_step = self.epochs_done = self.restores = 0

    def moving(self) -> list[Any]:
        """Return the variables that a forward pass may change: moving statistics, random state and metrics."""
        others = [*self.model.non_trainable_variables, *self.model.metrics_variables]
        return [variable for variable in others if np.prod(variable.shape) <= _MAX_MOVING_VALUES]

    def set_learning_rate_factor(self, factor: float) -> None:
        """Apply recovery's cuts. A schedule or a callback that also sets the learning rate keeps working."""
        if factor == self._factor == 1:
            return
        # A callback that raises the learning rate has set it afresh, without the cuts.
        if not self._schedule and float(self.optimizer.learning_rate) > self._cut_rate * (1 + 1e-6):
            self._factor = 1.0
        if self._schedule:
            self._schedule.factor.assign(factor)
        elif factor != self._factor:
            self.optimizer.learning_rate = float(self.optimizer.learning_rate) * factor / self._factor
        self._factor = factor
        self._cut_rate = self.rate = float(self.optimizer.learning_rate)

    def refuse_late_variables(self) -> None:
        known = set(map(id, self._variables.values()))
        if late := [variable.path for variable in self._named().values() if id(variable) not in known]:
            raise InputError(
                f"The variable {late[0]} was made after the guard, which therefore cannot restore it. "
                "Build the whole model before you make the guard."
            )

    def restore_schedule(self) -> None:
        """Give the optimizer the user's own schedule back, so that the optimizer can be saved."""
        if self._schedule:
            self.optimizer._learning_rate = self._schedule.schedule

    def arrays(self) -> Arrays:
        self.refuse_late_variables()
        return {
            name: np.require(variable.numpy(), requirements="W") for name, variable in self._variables.items()
        }

    def notes(self) -> Notes:
        return {"factor": self._factor, "first_rate": self._first_rate, "epochs_done": self.epochs_done}

    def restore(self, arrays: Arrays, notes: Notes) -> None:
        for name, variable in self._variables.items():
            variable.assign(arrays[name])
        self._factor, self.epochs_done = notes["factor"], max(self.epochs_done, notes["epochs_done"])
        if self._schedule:
            self._schedule.factor.assign(self._factor)
        elif notes["first_rate"] not in (0, self._first_rate):
            # The script has been given a new learning rate since this checkpoint.
            self.optimizer.learning_rate = (
                float(self.optimizer.learning_rate) * self._first_rate / notes["first_rate"]
            )
        self._cut_rate = self.rate = float(self.optimizer.learning_rate)
        self.restores += 1

    def reset(self) -> None:
        for array in self._first.values():
            self._comm.broadcast(array)
        self.restore(self._first, {"factor": 1.0, "first_rate": self._first_rate, "epochs_done": 0})

    def learning_rate(self, step: int) -> float:
        return self.rate / self._factor

    def rows_in(self, steps: range) -> int:
        return self.rows_a_step * len(steps)

    def watch_update(self) -> Callable[[], dict[str, float]]:
        def sample(variable: Any) -> Array:
            return np.asarray(
                tf.cast(tf.reshape(variable.value, [-1])[:_MAX_WATCHED_VALUES], tf.float32)
            ).copy()

        before = [(variable, sample(variable)) for variable in self.model.trainable_variables]
        return lambda: update_ratios((layer_of(own.path), old, sample(own)) for own, old in before)

    def _named(self) -> dict[str, Any]:
        """Name the variables by position, since Keras numbers its layers anew in each process."""
        groups = {
            "weights": self.model.trainable_variables,
            f"{LOCAL_PREFIX}state": self.model.non_trainable_variables,
            "optimizer": self.optimizer.variables,
        }
        return {
            f"{group}/{number}": variable
            for group, variables in groups.items()
            for number, variable in enumerate(variables)
        }


def _refuse_unsupported(model: Any, optimizer: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise InputError(
            f"The guard needs a Keras model, not {type(model).__name__}. Make your layers attributes of one."
        )
    if not model.trainable_variables:
        raise InputError(
            "The model has no weights yet. Build it, or call it once, before you make the guard."
        )
    if optimizer is None:
        raise InputError("The guard needs the optimizer. Pass it, or compile the model first.")
    if not isinstance(optimizer, keras.Optimizer):
        raise InputError(
            f"The guard cannot restore an optimizer of type {type(optimizer).__name__}. Use one from keras.optimizers."
        )
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise InputError(
            "A LossScaleOptimizer overflows on purpose, which the guard would take for a fault. Use bfloat16."
        )
    if not isinstance(getattr(optimizer, "_learning_rate", None), keras.Variable | _Schedule):
        raise InputError(
            "The guard cannot cut a learning rate that is a function. Use a number or a schedule."
        )
