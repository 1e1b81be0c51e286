"""Runs the user's forward and backward pass, and takes its health numbers in the same graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.health.step_stats import MIN_ROWS_FOR_SPREAD, VARIANCE_EPSILON, Health
from evenkeel.monitor.integrations.keras_state import KerasState
from evenkeel.monitor.recovery.protocols import Fingerprint
from evenkeel.monitor.recovery.spot_checks import fingerprint_of

ForwardBackward = Callable[..., tuple[Any, Any, Any]]


@dataclass(slots=True)
class Measurement:
    loss: Any
    predictions: Any
    gradients: Any
    numbers: list[float]
    moving: list[Any]
    before: list[Any]

    def health(self, rows: int) -> Health:
        """The loss is taken to be a mean over the rows."""
        loss, gradient_norm, spread, state, growth = self.numbers[:5]
        return Health(
            loss=loss * rows,
            weight=rows,
            rows=rows,
            gradient_norm=gradient_norm * rows,
            nonfinite_predictions=not math.isfinite(spread),
            nonfinite_state=not math.isfinite(state),
            prediction_spread=spread if rows >= MIN_ROWS_FOR_SPREAD else math.inf,
            statistics_growth=growth,
        )

    def fingerprint(self) -> Fingerprint:
        gradients = [np.asarray(tf.cast(own, tf.float32)) for own in _values(tf.nest.flatten(self.gradients))]
        return fingerprint_of(self.numbers[0] if math.isfinite(self.numbers[2]) else math.nan, gradients)

    def undo(self) -> None:
        """Put back what the forward pass changed."""
        _assign(self.moving, self.before)


class MeasuredFunction:
    def __init__(self, function: ForwardBackward, state: KerasState, example: tuple[Any, ...]) -> None:
        self.function = function
        self._state = state
        if isinstance(function, tf.types.experimental.PolymorphicFunction):
            # Traced first, because a compiled model makes its metrics' variables on first use.
            function.get_concrete_function(*example)
            self._run = tf.function(self._measure, input_signature=function.input_signature, autograph=False)
        else:
            self._run = self._measure
        self._moving = state.moving()

    def __call__(self, batch: tuple[Any, ...]) -> Measurement:
        loss, predictions, gradients, numbers, before = self._run(*batch)
        numbers = numbers.numpy().tolist()
        self._state.rate = numbers[-1]
        return Measurement(loss, predictions, gradients, numbers, self._moving, before)

    def moving_values(self) -> list[Any]:
        return [variable.value.read_value() for variable in self._moving]

    def fingerprint_from(self, values: list[Any], batch: tuple[Any, ...]) -> Fingerprint:
        """Run a batch from another rank's random state and moving statistics, and put this rank's back."""
        own = self.moving_values()
        try:
            _assign(self._moving, values)
            return self(batch).fingerprint()
        finally:
            _assign(self._moving, own)

    def _measure(self, *batch: Any) -> tuple[Any, ...]:
        before = self.moving_values()
        result = self.function(*batch)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise InputError("The function given to guard.step must return (loss, predictions, gradients).")
        loss, predictions, gradients = result
        present = [gradient for gradient in tf.nest.flatten(gradients) if gradient is not None]
        outputs = [
            tf.cast(output, tf.float32) for output in tf.nest.flatten(predictions) if output is not None
        ]
        if not present or not outputs:
            raise InputError(
                f"The function given to guard.step returned no {'predictions' if present else 'gradients'}."
            )
        statistics = [v.value.read_value() for v in self._moving if tf.as_dtype(v.dtype).is_floating]
        growths = [
            tf.cast(tf.reduce_max((own.value.read_value() - old) / (old + VARIANCE_EPSILON)), tf.float32)
            for own, old in zip(self._moving, before, strict=True)
            if "variance" in own.name
        ]
        numbers = [
            tf.reduce_mean(tf.cast(loss, tf.float32)),
            tf.sqrt(2 * _half_squares(present)),
            # Sums keep a NaN, which a maximum can lose.
            tf.add_n([tf.math.reduce_std(output) for output in outputs]),
            _half_squares(statistics),
            tf.reduce_max([0.0, *growths]),
            tf.cast(self._state.optimizer.learning_rate, tf.float32),
        ]
        return loss, predictions, gradients, tf.stack(numbers), before


def _assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _values(tensors: list[Any]) -> list[Any]:
    return [own.values if isinstance(own, tf.IndexedSlices) else own for own in tensors if own is not None]


def _half_squares(tensors: list[Any]) -> Any:
    values = _values(tensors)
    return tf.add_n([tf.nn.l2_loss(tf.cast(value, tf.float32)) for value in values] or [tf.zeros(())])
