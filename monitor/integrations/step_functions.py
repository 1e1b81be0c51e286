"""The three kinds of step function: the one given to `guard.step`, and a model's `train_step` and `test_step`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.distributed.communicator import Communicator, SingleProcess
from evenkeel.monitor.integrations import graphs
from evenkeel.monitor.integrations.direct_call import call_with_tensors
from evenkeel.monitor.integrations.gradient_exchange import GradientExchange
from evenkeel.monitor.integrations.keras_api import (
    distinct_variables,
    is_keras_3,
    metric_variables,
    tf_variable,
    trainable_variables,
)
from evenkeel.monitor.integrations.learning_rates import LearningRates
from evenkeel.monitor.integrations.measured_function import MeasuredFunction, Measurement, Observed
from evenkeel.monitor.integrations.optimizers import (
    inner_optimizers,
    live_optimizers,
    optimizer_variables,
)
from evenkeel.monitor.integrations.recording import Update
from evenkeel.monitor.integrations.tensors import as_tensor

ForwardBackward = Callable[..., tuple[Any, Any, Any]]


class ScriptStep(MeasuredFunction):
    """A function that returns its loss, predictions and gradients, and leaves the update to the script."""

    def __init__(
        self,
        function: ForwardBackward,
        models: Sequence[Any],
        optimizers: Sequence[Any],
        rates: LearningRates,
    ) -> None:
        super().__init__(*_unwrap(function), models, optimizers, rates)

    def _observe(self, returned: Any) -> Observed:
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            raise InputError("The function given to guard.step must return (loss, predictions, gradients).")
        loss, predictions, gradients = returned
        for name, nest in (("gradients", gradients), ("predictions", predictions)):
            if all(own is None for own in tf.nest.flatten(nest)):
                raise InputError(f"The function given to guard.step returned no {name}.")
        recording = self._recording
        if recording.gradients and (recording.is_reduced or recording.is_scaled):
            return Observed(tuple(returned), recording.losses, predictions, recording.gradients)
        return Observed(tuple(returned), loss, predictions, [(tf.nest.flatten(gradients), None)])

    def _gradients_in(self, result: Any) -> list[Any]:
        return list(tf.nest.flatten(result[2]))


class TrainStep(MeasuredFunction):
    """A model's `train_step`, whose updates wait for the verdict.

    They are taken out of the graph, and `apply` makes them. That is not possible if the step goes on to use what
    it has updated, as a GAN does, or updates under a condition, or runs eagerly. Then they are made in place, and
    undoing the step puts the weights and the optimizers' slots back too.
    """

    def __init__(self, model: Any, signature: Any, rates: LearningRates, comm: Communicator) -> None:
        function, options = _unwrap_method(model, model.train_step)
        if options is not None and not is_keras_3(model):
            # Keras 2 traces once for all batches, and each trace has a stream of random numbers of its own.
            options["input_signature"] = [signature]
        self._comm, self._candidates = comm, live_optimizers()
        self.is_deferred = options is not None
        self._updates: list[tuple[Update, int | None]] = []
        self.updated: list[tf.Variable] = []
        """The variables that the step gives to an optimizer, whether the model lists them or not."""
        self.outside_state: list[tf.Variable] = []
        """What else the step changes that no model, optimizer or metric lists, such as a recurrent layer's state."""
        super().__init__(function, options, [model], [], rates)

    @property
    def is_adversarial(self) -> bool:
        """Whether the step minimizes several losses, whose sum then need not fall."""
        return self._loss_count > 1

    def prepare(self, batch: tuple[Any, ...]) -> None:
        super().prepare(batch)
        if not self.optimizers:
            raise InputError(
                "The model's train_step applied no gradients with a Keras optimizer, so there is nothing to guard."
            )
        if self._options is None:
            return
        self.is_deferred = self._can_defer
        traces = []
        if self.is_deferred:
            traces.append(self._trace_updates())
            self._apply = call_with_tensors(traces[0])
        elif self._comm.world_size > 1:
            # XLA cannot compile the exchange of gradients.
            self._options["jit_compile"] = False
        # A loss scale is a constant until its optimizer is built.
        if not self.is_deferred or self._recording.is_scaled:
            self._forget_traces()
            super().prepare(batch)
        self._find_variables([self._trace(batch, is_local=False), *traces])

    def logs_of(self, measurement: Measurement) -> dict[str, Any]:
        return dict(measurement.result[0])

    def apply(self, measurement: Measurement) -> None:
        """Make the updates that have waited. Collective."""
        if self.is_deferred:
            means = self._exchange.average(measurement.result[1])
            # On several ranks they come back as NumPy arrays.
            self._apply([own if isinstance(own, tf.Tensor) else as_tensor(own) for own in means])

    def _find_variables(self, traces: list[Any]) -> None:
        """Set `outside_state` and `controls` from what the step and its updates write and read."""
        known = [*self._known_variables(), *self.updated]
        splits = [graphs.split_variables(trace.graph, known) for trace in traces]
        written, read = (
            [own for split in splits for own in split[side] if _holds_numbers(own)] for side in (0, 1)
        )
        self.outside_state = distinct_variables(written, without=known)
        not_controls = [
            *written,
            *self.updated,
            *trainable_variables(self.models),
            *metric_variables(self.models),
            *(own for optimizer in self.optimizers for own in optimizer_variables(optimizer)),
            *(rate.cut_variable for rate in self._rates.of(self.optimizers)),
        ]
        self.controls = distinct_variables((own for own in read if own.shape == ()), without=not_controls)

    def _reaches_other_ranks(self) -> bool:
        return super()._reaches_other_ranks() or (not self.is_deferred and self._comm.world_size > 1)

    def _watched_optimizers(self) -> Sequence[Any]:
        return self._candidates

    def _changed_by_eager_run(self) -> list[Any]:
        slots = [
            own for optimizer in self.optimizers or self._candidates for own in optimizer_variables(optimizer)
        ]
        return [*self._known_variables(), *slots, *self.updated]

    def _gradients_in(self, result: Any) -> list[Any]:
        return list(result[1])

    def _begin_run(self) -> None:
        super()._begin_run()
        self._updates = []

    def _on_update(self, update: Update) -> None:
        if not any(update.optimizer is own for own in self.optimizers):
            self.optimizers.append(update.optimizer)
        self._rates.of([update.optimizer])
        new = list(map(tf_variable, distinct_variables(update.variables, without=self.updated)))
        self.updated += new
        if self._options is None:
            self._found_in_run += [(own, own.read_value()) for own in new]
        is_at_top_level = self._recording.is_at_top_level
        if self.is_deferred and is_at_top_level:
            self._updates.append((update, len(tf.compat.v1.get_default_graph().get_operations())))
            return
        self._updates.append((update, 0 if is_at_top_level else None))
        update.run(self._average_in_graph(update))

    def _average_in_graph(self, update: Update) -> list[Any]:
        if self._comm.world_size == 1 or self._recording.is_reduced:
            return update.gradients
        exchange = GradientExchange(update.gradients, update.variables, self._comm)

        is_scaled = self._recording.is_scaled

        def average(*arrays: Any) -> Sequence[Any]:
            if self._is_local:
                return arrays
            # One rank's NaN would make the rest of the step fail on all, and hide whose rows cause it. Only under
            # loss scaling must it travel, so that all ranks skip the update.
            return exchange.average(
                arrays if is_scaled else [np.nan_to_num(own, posinf=0, neginf=0) for own in arrays]
            )

        specs = exchange.signature
        means = tf.numpy_function(average, exchange.pack(update.gradients), [spec.dtype for spec in specs])
        pairs = zip(tf.nest.flatten(means), specs, strict=True)
        return exchange.unpack([tf.ensure_shape(mean, spec.shape) for mean, spec in pairs])

    def _observe(self, returned: Any) -> Observed:
        recording, model = self._recording, self.models[0]
        if not recording.losses and self._updates:
            raise InputError(
                "The model's train_step takes its gradients inside a tf.function or a tf.while_loop of its own, "
                "where the guard cannot see its loss. Remove that decorator: train_step is compiled as a whole."
            )
        self._loss_count = len(recording.losses)
        is_flat = all(position is not None for _, position in self._updates)
        updates = [update for update, _ in self._updates]
        gradients = [own for update in updates for own in update.gradients]
        packed = []
        if self.is_deferred:
            self._can_defer = is_flat and not any(map(self._is_used_later, self._updates))
        if self.is_deferred and self._can_defer:
            variables = [own for update in updates for own in update.variables]
            comm = SingleProcess() if recording.is_reduced else self._comm
            self._exchange = GradientExchange(gradients, variables, comm)
            packed = self._exchange.pack(gradients)
        if hasattr(model, "_train_counter"):
            # Keras 2's TensorBoard callback numbers its summaries by it.
            model._train_counter.assign_add(1)
        # The step may have clipped or cleaned its gradients, so those that it applies count where they are its own.
        is_own = is_flat and not recording.is_reduced and not recording.is_scaled
        checked = [(gradients, None)] if is_own else recording.gradients
        return Observed((returned or {}, packed), recording.losses, recording.predictions, checked)

    def _is_used_later(self, entry: tuple[Update, int | None]) -> bool:
        update, op_count = entry
        slots = [own for one in inner_optimizers(update.optimizer) for own in optimizer_variables(one)]
        graph = tf.compat.v1.get_default_graph()
        return graphs.is_used_after(graph, op_count or 0, [*update.variables, *slots])

    def _trace_updates(self) -> Any:
        exchange, updates = self._exchange, [update for update, _ in self._updates]

        def apply(*tensors: tf.Tensor) -> None:
            gradients = iter(exchange.unpack(tensors))
            for update in updates:
                update.run([next(gradients) for _ in update.variables])

        jit_compile = (self._options or {}).get("jit_compile")
        function = tf.function(apply, autograph=False, jit_compile=jit_compile)
        return function.get_concrete_function(*exchange.signature)


class EvaluationStep(MeasuredFunction):
    """A model's `test_step`. Its loss is what its logs call so."""

    def __init__(self, model: Any, rates: LearningRates) -> None:
        super().__init__(*_unwrap_method(model, model.test_step), [model], [], rates)

    def _observe(self, returned: Any) -> Observed:
        logs = returned or {}
        losses = [logs["loss"]] if "loss" in logs else [logs[name] for name in logs if name.endswith("loss")]
        if hasattr(self.models[0], "_test_counter"):
            self.models[0]._test_counter.assign_add(1)
        return Observed(logs, losses, self._recording.predictions, [])


def _holds_numbers(variable: tf.Variable) -> bool:
    """Return whether a variable is a real or boolean array of a fixed shape, which a checkpoint can hold."""
    dtype = variable.dtype
    return bool(
        variable.shape.is_fully_defined() and (dtype.is_floating or dtype.is_integer or dtype.is_bool)
    )


def _unwrap(function: Any) -> tuple[Any, dict[str, Any] | None]:
    """Return the Python function inside a `tf.function` with its options, or a plain function with None."""
    if (
        not isinstance(function, tf.types.experimental.PolymorphicFunction)
        or tf.config.functions_run_eagerly()
    ):
        return function, None
    return function.python_function, {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }


def _unwrap_method(model: Any, method: Any) -> tuple[Any, dict[str, Any] | None]:
    """Return a step method with the options that Keras would compile it with."""
    function, own = _unwrap(method)
    if own is None and (model.run_eagerly or tf.config.functions_run_eagerly()):
        return function, None
    return function, {
        "autograph": own["autograph"] if own else not is_keras_3(model),
        "jit_compile": True if model.jit_compile or (own and own["jit_compile"]) else None,
        "reduce_retracing": True,
    }
