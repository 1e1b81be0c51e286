"""Applies recovery's cuts to a script's optimizers, while schedules and callbacks go on setting the learning rate."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from evenkeel.monitor.integrations.keras_api import is_keras_3, is_variable, patched, tf_variable
from evenkeel.monitor.integrations.optimizers import inner_optimizers, is_legacy, learning_rate_setting

# A function that was traced under one guard goes on reading the same variable under the next.
_FACTOR_VARIABLES: WeakKeyDictionary[Any, tf.Variable] = WeakKeyDictionary()


class LearningRate:
    """The learning rate of one inner optimizer: what the script asks for, times `factor`.

    A rate that is a number is cut in the optimizer's own variable. A schedule or a function stays in place, so
    that the optimizer can be saved, and its result is multiplied.
    """

    def __init__(self, optimizer: Any, stack: ExitStack) -> None:
        self._optimizer = optimizer
        setting = learning_rate_setting(optimizer)
        self.variable = tf_variable(setting) if is_variable(setting) else None
        self.factor = self.earlier_factor = 1.0
        """`earlier_factor` is the part of the factor that comes from earlier stages."""
        with tf.init_scope():
            if self.variable is None:
                if optimizer not in _FACTOR_VARIABLES:
                    _FACTOR_VARIABLES[optimizer] = tf.Variable(1.0, trainable=False)
                self._factor_variable = _FACTOR_VARIABLES[optimizer]
                stack.callback(self._factor_variable.assign, 1.0)
                stack.enter_context(self._multiply_schedule())
            self.initial = self._asked = self._written = float(self.read())
            """`initial` is the rate that the stage began with."""

    @property
    def cut_variable(self) -> tf.Variable:
        """The variable that a cut changes."""
        return self._factor_variable if self.variable is None else self.variable

    def read(self) -> tf.Tensor:
        """Return the rate that the next update uses. It works in a graph too."""
        optimizer = self._optimizer
        if self.variable is not None:
            rate = self.variable
        elif is_keras_3(optimizer):
            rate = optimizer.learning_rate
        elif is_legacy(optimizer):
            rate = optimizer._decayed_lr(tf.float32)
        else:
            rate = self._multiplied(optimizer._learning_rate(optimizer.iterations))
        return tf.cast(rate, tf.float32)

    def asked(self) -> float:
        """Return the rate that the script asks for.

        If the script has lowered a cut rate, it is taken to have scaled it. If it has raised it, it is taken to have
        set it afresh. So only the guard ever withdraws a cut.
        """
        rate = float(self.read())
        if self.variable is None or self.factor == 1 or rate < self._written:
            return rate / self.factor
        return self._asked if rate == self._written else rate

    def set(self, factor: float, asked: float | None = None) -> None:
        if asked is None and factor == self.factor == 1:
            return
        if self.variable is None:
            self._factor_variable.assign(factor)
        else:
            self._asked = self.asked() if asked is None else asked
            self._written = float(self.variable.assign(self._asked * factor))
        self.factor = factor

    def note_restored(self, factor: float, initial: float) -> None:
        """Take over the rate of a checkpoint. If the script now begins with another rate, scale it by as much."""
        self.factor, self._written = factor, float(self.read())
        self._asked = self._written / factor
        if self.variable is None:
            self._factor_variable.assign(factor)
        elif initial not in (0, self.initial):
            self.set(factor, self._asked * self.initial / initial)

    def _multiplied(self, rate: Any) -> tf.Tensor:
        rate = tf.convert_to_tensor(rate, dtype_hint=tf.float32)
        return rate * tf.cast(self._factor_variable, rate.dtype)

    def _multiply_schedule(self) -> Any:
        optimizer, unconverted = self._optimizer, tf.autograph.experimental.do_not_convert
        if is_keras_3(optimizer) or is_legacy(optimizer):
            name = "_decayed_lr" if is_legacy(optimizer) else "_get_current_learning_rate"
            uncut = getattr(optimizer, name)
            return patched(optimizer, name, unconverted(lambda *given: self._multiplied(uncut(*given))))

        def compute() -> None:
            rate = self._multiplied(optimizer._learning_rate(optimizer.iterations))
            optimizer._current_learning_rate.assign(rate)

        return patched(optimizer, "_compute_current_learning_rate", unconverted(compute))


class LearningRates:
    """The learning rates of all optimizers that one guard has met. Closing it gives schedules back uncut."""

    def __init__(self) -> None:
        self._rates: dict[int, LearningRate] = {}
        self._stack = ExitStack()

    def of(self, optimizers: Sequence[Any]) -> list[LearningRate]:
        inner = [own for optimizer in optimizers for own in inner_optimizers(optimizer)]
        for own in inner:
            if id(own) not in self._rates:
                self._rates[id(own)] = LearningRate(own, self._stack)
        return [self._rates[id(own)] for own in inner]

    def begin_stage(self) -> None:
        """Let an optimizer that goes on training keep its cuts."""
        for rate in self._rates.values():
            rate.earlier_factor, rate.initial = rate.factor, float(rate.read())

    def close(self) -> None:
        self._stack.close()
