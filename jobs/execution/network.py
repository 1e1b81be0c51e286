"""Forward and backward, as a pure function of flat weights and a batch."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.execution.compiled import Compiled
from evenkeel.jobs.execution.weights import Weights, joined, views
from evenkeel.jobs.models.batches import Batch
from evenkeel.jobs.models.bundle import ModelBundle, NumpyPass
from evenkeel.jobs.models.inputs import model_inputs
from evenkeel.jobs.models.numpy_layers.layers import Views
from evenkeel.jobs.user_errors import reporting_user_errors
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.health.step_stats import VARIANCE_EPSILON
from evenkeel.monitor.journal.events import ModelBuilt


class PassResult(NamedTuple):
    """What forward and backward give. The loss and its gradients are sums over weighted rows."""

    outputs: Array
    loss: Array
    dense_grads: Array
    embedding_grads: Array
    moved: Array
    """The new values of the moving statistics."""
    tasks: Array = np.empty((3, 0, 0), np.float32)
    """The results of the model's tasks, as `Objective.train` defines them."""


class Network:
    """Computes gradients for batches that are shaped like the example."""

    def __init__(self, bundle: ModelBundle, weights: Weights, layout: Layout, example: Batch) -> None:
        self.bundle, self.weights = bundle, weights
        self.is_log_loss = bundle.is_log_loss
        self._layout, self._spans = layout, layout.embedded
        self._moving: list[int] = []
        self._dense_grads = np.empty_like(weights.dense)
        self._numpy_pass = build_numpy_pass(bundle, weights, layout, self._dense_grads)
        if not self._numpy_pass:
            embedded = np.ones((len(example.ids), layout.embedded_width), np.float32)
            with reporting_user_errors(bundle.source_file):
                self._compiled = Compiled(self.forward_backward, self.arguments(embedded, example, 0))
        self.moving = weights.positions_in_state(self._moving)
        """The positions in the weights' `state` that a step changes."""
        variances = [number for number in self._moving if "variance" in weights.fixed[number].name]
        self._variances = np.flatnonzero(np.isin(self.moving, weights.positions_in_state(variances)))

    @property
    def uses_numpy(self) -> bool:
        return self._numpy_pass is not None

    def describe_path(self) -> ModelBuilt:
        """Say what runs the model, and why."""
        if self._numpy_pass:
            message = "The model runs on the NumPy pass, which is faster than TensorFlow on a CPU."
            return ModelBuilt(path="numpy", message=message)
        if not self._compiled.uses_xla:
            message = "XLA cannot compile the model, so it runs as a graph. The rank logs say why."
            return ModelBuilt(path="graph", message=message)
        reason = "there is a GPU" if self.bundle.numpy_pass else self.bundle.why_no_numpy_pass
        return ModelBuilt(path="xla", message=f"The model runs on TensorFlow with XLA, because {reason}.")

    def variance_growth(self, moved: Array) -> float:
        """Return the most by which a pass would raise a moving variance, as a share of its present value."""
        if not len(self._variances):
            return 0.0
        old = self.weights.state[self.moving[self._variances]]
        with np.errstate(all="ignore"):
            return max(0.0, float(((moved[self._variances] - old) / (old + VARIANCE_EPSILON)).max()))

    def arguments(self, embedded: Array, batch: Batch, seed: int) -> list[Array]:
        own = batch.ids, batch.numbers, batch.labels, batch.weights, batch.context
        return [self.weights.dense, self.weights.state, np.array([seed], np.int32), embedded, *own]

    def gradients(self, embedded: Array, batch: Batch, seed: int) -> PassResult:
        """Run forward and backward. The result is valid until the next call."""
        if self._numpy_pass:
            with np.errstate(all="ignore"):
                outputs, loss, embedding_grads, *tasks = self._numpy_pass.train(embedded, batch, seed)
            return PassResult(
                outputs, loss, self._dense_grads, embedding_grads, self.weights.state[:0], *tasks
            )
        try:
            return PassResult(*self._compiled(*self.arguments(embedded, batch, seed)))
        except tf.errors.OpError as error:
            with reporting_user_errors(self.bundle.source_file):
                self._compiled.raise_unless_numerics_check(error)
            shapes = (len(batch),), (), self._dense_grads.shape, embedded.shape, self.moving.shape
            of_tasks = 3, len(self.bundle.tasks), len(batch)
            return PassResult(*(np.full(shape, np.nan, np.float32) for shape in (*shapes, of_tasks)))

    def forward_backward(self, dense: Any, state: Any, seed: Any, embedded: Any, *batch: Any) -> list[Any]:
        """Take `arguments` as tensors, and return a `PassResult` of tensors. Runs eagerly too."""
        ids, numbers, labels, row_weights, context = batch
        values = self.weights.unpacked(dense, state, seed)
        trainable = [value for _, value in values[: len(self.weights.trainable)]]
        inputs = model_inputs(self._layout, embedded, ids, numbers)
        looked_up = [inputs[name] for name in self._spans]
        with tf.GradientTape() as tape, keras.StatelessScope(values, collect_losses=True) as scope:
            before = [scope.get_current_value(variable) for variable in self.weights.fixed]
            tape.watch([*trainable, *looked_up])
            outputs, losses, *tasks = self.bundle.objective.train(inputs, labels, context)
            loss = tf.reduce_sum(row_weights * losses)
            if penalties := self.bundle.model.losses:
                self.is_log_loss = False
                loss += tf.reduce_sum(row_weights) * tf.reduce_sum(joined(penalties))
        trainable_grads, lookup_grads = tape.gradient(
            loss, (trainable, looked_up), unconnected_gradients="zero"
        )
        after = [scope.get_current_value(variable) for variable in self.weights.fixed]
        self._moving = [n for n, (old, new) in enumerate(zip(before, after, strict=True)) if new is not old]
        embedding_grads = [tf.reshape(gradient, (embedded.shape[0], -1)) for gradient in lookup_grads]
        return [
            outputs,
            loss,
            joined(trainable_grads),
            tf.concat(embedding_grads, axis=1) if embedding_grads else tf.zeros_like(embedded),
            joined([after[n] for n in self._moving]),
            *tasks,
        ]


def build_numpy_pass(
    bundle: ModelBundle, weights: Weights, layout: Layout, dense_grads: Array
) -> NumpyPass | None:
    """Return the model's NumPy pass, or None if it has none or a GPU is faster."""
    if bundle.numpy_pass is None or tf.config.list_physical_devices("GPU"):
        return None
    return bundle.numpy_pass(
        bundle.model,
        layout,
        Views(*(views(flat, weights.trainable) for flat in (weights.dense, dense_grads))),
    )
