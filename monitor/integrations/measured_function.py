"""Runs a script's step function so that it can be undone, and takes its health numbers in the same graph."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.health.step_stats import MIN_ROWS_FOR_SPREAD, VARIANCE_EPSILON, Health
from evenkeel.monitor.integrations import graphs
from evenkeel.monitor.integrations.direct_call import DirectCall
from evenkeel.monitor.integrations.keras_api import (
    assign_all,
    distinct_variables,
    metric_variables,
    other_variables,
    tf_variable,
    trainable_variables,
)
from evenkeel.monitor.integrations.learning_rates import LearningRates
from evenkeel.monitor.integrations.optimizers import optimizer_variables
from evenkeel.monitor.integrations.recording import Recording, Update
from evenkeel.monitor.recovery.protocols import Fingerprint
from evenkeel.monitor.recovery.spot_checks import fingerprint_of

# The spread of a step that shows no predictions.
_NO_SPREAD = -1.0
# A logit below this is masked out, as with minus infinity or the lowest float32. Its square would overflow.
_MASKED_BELOW = -1e15


class Observed(NamedTuple):
    """What a step function gave, as tensors."""

    result: Any
    loss: Any
    predictions: Any
    gradients: list[tuple[list[Any], Any]]
    """Groups of this rank's own gradients, each with the loss scale that it carries, or None."""


@dataclass(slots=True)
class Measurement:
    """One run of a step function."""

    result: Any
    numbers: list[float]
    rates: list[float]
    """The learning rate of each inner optimizer, with its cuts."""
    controls: list[float]
    """The values of the function's `controls`."""
    written: list[tf.Variable]
    before: list[Any]

    def health(self, rows: int) -> Health:
        """The loss is taken to be a mean over the rows."""
        loss, gradient_norm, spread, loss_scale, state, growth = self.numbers
        if loss_scale > 1 and not math.isfinite(gradient_norm) and math.isfinite(loss + spread + state):
            # Loss scaling overflows on purpose, skips the step and halves its scale. At a scale of 1 it is a fault.
            return Health(rows=rows)
        return Health(
            loss=loss * rows,
            weight=rows,
            rows=rows,
            gradient_norm=gradient_norm * rows,
            nonfinite_predictions=not math.isfinite(spread),
            nonfinite_state=not math.isfinite(state),
            prediction_spread=spread if rows >= MIN_ROWS_FOR_SPREAD and spread != _NO_SPREAD else math.inf,
            statistics_growth=growth,
        )

    def undo(self) -> None:
        """Put back every variable that the run changed."""
        assign_all(self.written, self.before)


class MeasuredFunction:
    """A step function of the script's. A subclass says what to take from it, and what to do with its updates.

    `options` are those of `tf.function`, or None to run it eagerly. A local run is one for diagnosis: it reaches no
    other rank, and leaves the random numbers of training alone.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: dict[str, Any] | None,
        models: Sequence[Any],
        optimizers: Sequence[Any],
        rates: LearningRates,
    ) -> None:
        self.models, self.optimizers = models, list(optimizers)
        self._function, self._options, self._rates = function, options, rates
        self.is_compiled = options is not None
        self._recording = Recording()
        self.controls: list[tf.Variable] = []
        """Scalar variables to read with each run, such as the weight of a loss that a callback anneals."""
        self._written_by_trace: list[list[tf.Variable]] = []
        self._found_in_run: list[tuple[tf.Variable, Any]] = []
        """The variables that an eager run made or was first seen to change, with their earlier values."""
        self._is_local = False
        self._forget_traces()

    def __call__(self, batch: tuple[Any, ...], *, is_local: bool = False) -> Measurement:
        self._is_local = is_local
        if self._options is None:
            with self._watching():
                result, numbers, before = self._run_eagerly(batch)
        else:
            result, numbers, before = self._outer[is_local and self._needs_local_trace](*batch)
        trace, *values = numbers.numpy().tolist()
        end, written = len(values) - len(self.controls), self._written_by_trace[int(trace)]
        return Measurement(result, values[:6], values[6:end], values[end:], written, before)

    def prepare(self, batch: tuple[Any, ...]) -> None:
        """Make every variable that the function needs, and change none."""
        if self._options is None:
            listed = {id(metric) for model in self.models for metric in model.metrics}
            self(batch, is_local=True).undo()
            # Keras 2 lists the metric of its loss only after the first run, so that was not undone.
            for metric in (own for model in self.models for own in model.metrics if id(own) not in listed):
                metric.reset_state()
        else:
            self._trace(batch, is_local=False)

    def fingerprint(self, measurement: Measurement, batch: tuple[Any, ...]) -> Fingerprint:
        """Return the fingerprint of a run of training. One that reached other ranks is repeated without them."""
        if self._needs_local_trace or self._reaches_other_ranks():
            return self.fingerprint_from(measurement.before, batch)
        return self._fingerprint(measurement)

    def moving_values(self) -> list[Any]:
        return [variable.read_value() for variable in self._written_by_trace[0]]

    def fingerprint_from(self, values: list[Any], batch: tuple[Any, ...]) -> Fingerprint:
        """Run a batch from another rank's random state and moving statistics, and put this rank's back."""
        written, own = self._written_by_trace[0], self.moving_values()
        try:
            assign_all(written, values)
            return self._fingerprint(self(batch, is_local=True))
        finally:
            assign_all(written, own)

    def _observe(self, returned: Any) -> Observed:
        """Say what the function's return value and the recording amount to. It runs in the function's graph."""
        raise NotImplementedError

    def _gradients_in(self, result: Any) -> list[Any]:
        return []

    def _reaches_other_ranks(self) -> bool:
        return self._recording.is_reduced

    def _watched_optimizers(self) -> Sequence[Any]:
        return self.optimizers

    def _begin_run(self) -> None:
        self._recording.begin()

    _on_update: Callable[[Update], None] | None = None

    def _changed_by_eager_run(self) -> list[Any]:
        """Without a graph to read, this errs on the side of too many."""
        return [*other_variables(self.models), *metric_variables(self.models)]

    def _fingerprint(self, measurement: Measurement) -> Fingerprint:
        loss, gradient_norm, spread = measurement.numbers[:3]
        tensors = floats_in(self._gradients_in(measurement.result))
        gradients = [np.asarray(own) for own in tensors] or [np.array([gradient_norm], np.float32)]
        return fingerprint_of(loss if math.isfinite(spread) else math.nan, gradients)

    def _forget_traces(self) -> None:
        self._needs_local_trace = False
        if self._options is not None:
            self._inner = [self._make_inner(), self._make_inner()]
            self._outer = [self._make_outer(is_local=False), self._make_outer(is_local=True)]

    def _make_inner(self) -> Any:
        unconverted, function = tf.autograph.experimental.do_not_convert, self._function
        begin, copy, summarize = map(unconverted, (self._begin_run, _copy_containers, self._summarize))

        def step(*batch: Any) -> Any:
            begin()
            return summarize(function(*copy(batch)))

        return tf.function(step, **(self._options or {}))

    def _make_outer(self, *, is_local: bool) -> Any:
        """The outer function stays outside XLA, so that keeping a variable's old value copies nothing."""

        def measure(*batch: Any) -> Any:
            concrete = self._trace(batch, is_local=is_local)
            written, _ = graphs.split_variables(concrete.graph, self._known_variables())
            return self._measure(written, lambda: concrete(*batch))

        options = {name: (self._options or {}).get(name) for name in ("input_signature", "reduce_retracing")}
        return DirectCall(tf.function(measure, autograph=False, **options))

    def _trace(self, batch: tuple[Any, ...], *, is_local: bool) -> Any:
        with self._watching(is_local):
            concrete = self._inner[is_local].get_concrete_function(*batch)
        types = graphs.op_types(concrete.graph)
        collective = graphs.find_collective(types)
        if is_local and collective:
            raise InputError(
                f"The step runs {collective} apart from reducing gradients, or inside a tf.function of its own, so "
                "one rank cannot run it alone to check it. Move that call out of the step."
            )
        self._needs_local_trace |= bool(collective) or graphs.draws_random_numbers(types)
        return concrete

    @contextmanager
    def _watching(self, is_local: bool | None = None) -> Iterator[None]:
        is_local = self._is_local if is_local is None else is_local
        with self._recording.watch(
            self.models, self._watched_optimizers(), is_local=is_local, on_update=self._on_update
        ):
            yield

    def _run_eagerly(self, batch: tuple[Any, ...]) -> tuple[Any, tf.Tensor, list[Any]]:
        self._found_in_run = []

        def create(next_creator: Any, **options: Any) -> tf.Variable:
            variable = next_creator(**options)
            self._found_in_run.append((variable, variable.read_value()))
            return variable

        def run() -> Any:
            self._begin_run()
            with tf.variable_creator_scope(create):
                return self._summarize(self._function(*_copy_containers(batch)))

        written = list(map(tf_variable, distinct_variables(self._changed_by_eager_run())))
        self._written_by_trace.clear()
        result, numbers, before = self._measure(written, run)
        for variable, initial in self._found_in_run:
            if not any(variable is own for own in written):
                written.append(variable)
                before.append(initial)
        return result, numbers, before

    def _measure(
        self, written: list[tf.Variable], run: Callable[[], Any]
    ) -> tuple[Any, tf.Tensor, list[Any]]:
        rates = [rate.read() for rate in self._rates.of(self.optimizers)]
        controls = [tf.cast(own.read_value(), tf.float64) for own in self.controls]
        before = [variable.read_value() for variable in written]
        result, numbers = run()

        of_model = {id(tf_variable(variable)) for variable in other_variables(self.models)}
        statistics = [
            (variable.name, tf.cast(old, tf.float32), tf.cast(variable.read_value(), tf.float32))
            for variable, old in zip(written, before, strict=True)
            if id(variable) in of_model and variable.dtype.is_floating and _is_statistic(variable)
        ]
        growths = [
            tf.reduce_max((new - old) / (old + VARIANCE_EPSILON))
            for name, old, new in statistics
            if "variance" in name
        ]
        trace = float(len(self._written_by_trace))
        self._written_by_trace.append(written)
        state = _half_squares([new for _, _, new in statistics])
        numbers = tf.stack([trace, *numbers, state, tf.reduce_max([0.0, *growths]), *rates])
        if controls:
            # A control may be an integer or a double, which float32 would round.
            numbers = tf.concat([tf.cast(numbers, tf.float64), tf.stack(controls)], 0)
        return result, numbers, before

    def _summarize(self, returned: Any) -> tuple[Any, list[tf.Tensor]]:
        result, loss, predictions, gradients = self._observe(returned)
        # Sums keep a NaN, which a maximum can lose.
        spreads = [
            tf.math.reduce_std(tf.where(own < _MASKED_BELOW, 0.0, own)) for own in floats_in(predictions)
        ]
        squares = [
            _half_squares(floats_in(group))
            if scale is None
            else _half_squares([own / scale for own in floats_in(group)])
            for group, scale in gradients
        ]
        loss_scale = self._recording.loss_scale
        return result, [
            _sum([tf.reduce_mean(tf.cast(own, tf.float32)) for own in tf.nest.flatten(loss)]),
            tf.sqrt(2 * _sum(squares)),
            _sum(spreads) if spreads else tf.constant(_NO_SPREAD),
            tf.ones(()) if loss_scale is None else loss_scale,
        ]

    def _known_variables(self) -> list[Any]:
        slots = [own for optimizer in self.optimizers for own in optimizer_variables(optimizer)]
        return [
            *trainable_variables(self.models),
            *other_variables(self.models),
            *slots,
            *metric_variables(self.models),
        ]


def floats_in(nest: Any) -> list[tf.Tensor]:
    """Return the floating-point values in a nest as float32, with those of ragged tensors and sparse gradients."""
    leaves = [own for own in tf.nest.flatten(nest, expand_composites=True) if own is not None]
    return [tf.cast(own, tf.float32) for own in map(tf.convert_to_tensor, leaves) if own.dtype.is_floating]


def _copy_containers(batch: tuple[Any, ...]) -> Any:
    """A step may take its label out of a dictionary with `pop`, and the batch must stay whole to be run again."""
    return tf.nest.map_structure(lambda leaf: leaf, batch)


def _is_statistic(variable: tf.Variable) -> bool:
    """An eager run counts all frozen weights as written, and summing large ones in each step would be slow."""
    return not tf.executing_eagerly() or variable.shape.num_elements() <= 1 << 16


def _sum(tensors: list[Any]) -> tf.Tensor:
    return tf.add_n(tensors) if tensors else tf.zeros(())


def _half_squares(tensors: list[Any]) -> tf.Tensor:
    return _sum([tf.nn.l2_loss(own) for own in tensors])
