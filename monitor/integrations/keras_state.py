"""Keras models and their optimizers, as the state that the guard saves and restores."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.common.arrays import Array, Arrays, checksum
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.state_check import LOCAL_PREFIX, UNCHECKED_PREFIX
from evenkeel.monitor.health.update_ratio import layer_of, update_ratios
from evenkeel.monitor.integrations.keras_api import (
    distinct_variables,
    other_variables,
    path_of,
    tf_variable,
    trainable_variables,
)
from evenkeel.monitor.integrations.learning_rates import LearningRates
from evenkeel.monitor.integrations.measured_function import Measurement
from evenkeel.monitor.integrations.optimizers import optimizer_variables

_MAX_WATCHED_VALUES = 1 << 18
_OUTSIDE_STATE = f"{UNCHECKED_PREFIX}outside"


class KerasState:
    """Implements `TrainState`. All variables must exist when it is made, which is collective.

    `updated` are the variables that the optimizers train, of which the models need not list all, and `outside_state`
    is what else the step changes outside the models.
    """

    def __init__(
        self,
        models: Sequence[Any],
        optimizers: Sequence[Any],
        rates: LearningRates,
        comm: Communicator,
        *,
        updated: Sequence[tf.Variable] = (),
        outside_state: Sequence[tf.Variable] = (),
    ) -> None:
        self.models, self.optimizers, self.rates = models, optimizers, rates.of(optimizers)
        self.rate = self.rates[0].asked()
        """The learning rate that the script asks of its first optimizer, as last read."""
        self.rows_a_step = self.restores = 0
        self.get_fit_notes: Callable[[], Notes] | None = None
        self.on_restore: Callable[[Notes | None], None] = lambda notes: None
        """A callback that gets what `get_fit_notes` returned when the restored state was saved."""
        self.pending: Measurement | None = None
        """The run that waits for its verdict."""
        self._comm = comm
        self._variables = self._named(updated, outside_state)
        self._first, self._first_notes = self.arrays(), self._notes_on_rates()
        self.bytes = sum(array.nbytes for array in self._first.values())
        self._of_this_rank = self._find_state_of_this_rank()

    def set_learning_rate_factor(self, factor: float) -> None:
        """Apply recovery's cuts. A schedule or a callback that also sets the learning rate keeps working."""
        for rate in self.rates:
            rate.set(rate.earlier_factor * factor)

    def refuse_late_variables(self) -> None:
        present = [*trainable_variables(self.models), *other_variables(self.models)]
        late = distinct_variables(present, without=self._variables.values())
        if late := [own for own in late if tf.as_dtype(own.dtype) != tf.string]:
            raise InputError(
                f"The variable {path_of(late[0])} was made after the guard's first step, so the guard cannot restore "
                "it. Build the whole model first, or go on with another guard."
            )

    def weight_norms(self, *, without: Sequence[tf.Variable] = ()) -> Array:
        """Return a number for each of the model's checked variables that shows a change or a NaN. It copies none."""
        groups = ("weights/", "outside_weights/", f"{LOCAL_PREFIX}state/")
        found = (
            own for name, own in self._variables.items() if name.startswith(groups) and own.dtype.is_floating
        )
        return np.array(
            [tf.nn.l2_loss(own.read_value()) for own in distinct_variables(found, without=without)], float
        )

    def arrays(self) -> Arrays:
        return {
            name: np.require(variable.numpy(), requirements="W") for name, variable in self._variables.items()
        }

    def notes(self) -> Notes:
        if self.get_fit_notes:
            return self._notes_on_rates() | {"fit": self.get_fit_notes()}
        self.refuse_late_variables()
        return self._notes_on_rates()

    def restore(self, arrays: Arrays, notes: Notes) -> None:
        for name, variable in self._variables.items():
            if name not in self._of_this_rank:
                variable.assign(arrays[name])
        # Release 0.2.0 had one optimizer.
        stored = notes.get("rates") or [[notes["factor"], notes["first_rate"]]]
        for rate, (factor, initial) in zip(self.rates, stored, strict=True):
            rate.note_restored(factor, initial)
        self.rate = self.rates[0].asked()
        self.restores += 1
        self.on_restore(notes.get("fit"))

    def reset(self) -> None:
        for array in self._first.values():
            self._comm.broadcast(array)
        self.restore(self._first, self._first_notes)

    def learning_rate(self, step: int) -> float:
        return self.rate * self.rates[0].earlier_factor

    def rows_in(self, steps: range) -> int:
        return self.rows_a_step * len(steps)

    def watch_update(self) -> Callable[[], dict[str, float]]:
        def sample(value: Any) -> Array:
            # An ordinary read copies the whole of a variable that has had a sparse update.
            value = value.read_value_no_copy() if isinstance(value, tf.Variable) else value
            return np.array(tf.cast(tf.reshape(value, [-1])[:_MAX_WATCHED_VALUES], tf.float32))

        weights = [(layer_of(path_of(own)), tf_variable(own)) for own in trainable_variables(self.models)]
        # A step that updates in place has done so by now.
        measurement = self.pending
        earlier = (
            dict(zip(map(id, measurement.written), measurement.before, strict=True)) if measurement else {}
        )
        before = [(layer, own, sample(earlier.get(id(own), own))) for layer, own in weights]
        return lambda: update_ratios((layer, old, sample(own)) for layer, own, old in before)

    def _notes_on_rates(self) -> Notes:
        return {"rates": [[rate.factor, rate.initial] for rate in self.rates]}

    def _find_state_of_this_rank(self) -> set[str]:
        """Name the outside state and the model's seeds in which the ranks differ. A checkpoint has rank 0's."""
        mine = {
            name: checksum(own)
            for name, own in self._first.items()
            if name.startswith(_OUTSIDE_STATE) or (name.startswith(LOCAL_PREFIX) and own.dtype.kind in "iu")
        }
        by_rank = self._comm.all_gather_object(mine) if mine else []
        return {name for name in mine if any(other.get(name) != mine[name] for other in by_rank)}

    def _named(
        self, updated: Sequence[tf.Variable], outside_state: Sequence[tf.Variable]
    ) -> dict[str, tf.Variable]:
        """Name the variables by position, since Keras numbers its layers anew in each process."""
        of_optimizers = distinct_variables(own for one in self.optimizers for own in optimizer_variables(one))
        weights, others = trainable_variables(self.models), other_variables(self.models)
        masks = list(filter(_is_mask, others))
        groups = {
            "weights": weights,
            "outside_weights": distinct_variables(updated, without=[*weights, *others]),
            f"{LOCAL_PREFIX}state": distinct_variables(others, without=masks),
            f"{UNCHECKED_PREFIX}mask": masks,
            _OUTSIDE_STATE: outside_state,
            "optimizer": of_optimizers,
        }
        return {
            f"{group}/{number}": tf_variable(variable)
            for group, variables in groups.items()
            for number, variable in enumerate(variables)
            if tf.as_dtype(variable.dtype) != tf.string
        }


def _is_mask(variable: Any) -> bool:
    """A variable that is not trained may hold infinity on purpose, if it does so before the first step."""
    own = tf_variable(variable)
    return bool(own.dtype.is_floating and tf.reduce_any(tf.math.is_inf(own)))
