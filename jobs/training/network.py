"""Forward and backward, as a pure function of flat weights and a batch."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.models.batches import Batch
from evenkeel.jobs.models.blueprint import Blueprint
from evenkeel.jobs.models.inputs import model_inputs
from evenkeel.jobs.models.user_errors import blamed_on, raise_unless_about_nan
from evenkeel.jobs.training.compiled import Compiled
from evenkeel.jobs.training.weights import Weights, joined, views
from evenkeel.monitor.collectives import Array


class Pass(NamedTuple):
    """What forward and backward give. The loss and its gradients are sums over weighted rows."""

    outputs: Array
    loss: Array
    of_dense: Array
    of_embedded: Array
    moved: Array
    """The new values of the moving statistics."""


class Network:
    """For batches shaped like the example."""

    def __init__(self, blueprint: Blueprint, weights: Weights, layout: Layout, example: Batch) -> None:
        self.blueprint, self.weights = blueprint, weights
        self.is_log_loss = blueprint.is_log_loss
        self._layout, self._spans = layout, layout.embedded
        self._moving: list[int] = []
        self._of_dense = np.empty_like(weights.dense)
        self._by_hand = pass_by_hand(blueprint, weights, layout, self._of_dense, len(example))
        if not self._by_hand:
            embedded = np.ones((len(example.ids), layout.embedded_width), np.float32)
            with blamed_on(blueprint.source_file):
                self._compiled = Compiled(self.forward_backward, self.arguments(embedded, example, 0))
        self.moving = weights.positions_in_state(self._moving)
        """The positions in the weights' `state` that a step changes."""

    @property
    def runs_as_graph(self) -> bool:
        """Because XLA cannot compile it."""
        return not self._by_hand and not self._compiled.uses_xla

    def arguments(self, embedded: Array, batch: Batch, seed: int) -> list[Array]:
        own = batch.ids, batch.numbers, batch.labels, batch.weights, batch.context
        return [self.weights.dense, self.weights.state, np.array([seed], np.int32), embedded, *own]

    def gradients(self, embedded: Array, batch: Batch, seed: int) -> Pass:
        """Valid until the next call."""
        if self._by_hand:
            return self._gradients_by_hand(embedded, batch)
        try:
            return Pass(*self._compiled(*self.arguments(embedded, batch, seed)))
        except tf.errors.OpError as error:
            raise_unless_about_nan(error, self.blueprint.source_file)
            shapes = (len(batch),), (), self._of_dense.shape, embedded.shape, self.moving.shape
            return Pass(*(np.full(shape, np.nan, np.float32) for shape in shapes))

    def forward_backward(self, dense: Any, state: Any, seed: Any, embedded: Any, *batch: Any) -> list[Any]:
        """Takes `arguments` as tensors, and gives a `Pass` of tensors. Runs eagerly too."""
        ids, numbers, labels, row_weights, context = batch
        values = self.weights.unpacked(dense, state, seed)
        trainable = [value for _, value in values[: len(self.weights.trainable)]]
        inputs = model_inputs(self._layout, embedded, ids, numbers)
        looked_up = [inputs[name] for name in self._spans]
        with tf.GradientTape() as tape, keras.StatelessScope(values, collect_losses=True) as scope:
            before = [scope.get_current_value(variable) for variable in self.weights.fixed]
            tape.watch([*trainable, *looked_up])
            outputs, losses = self.blueprint.objective.train(inputs, labels, context)
            loss = tf.reduce_sum(row_weights * losses)
            if penalties := self.blueprint.model.losses:
                self.is_log_loss = False
                loss += tf.reduce_sum(row_weights) * tf.reduce_sum(joined(penalties))
        of_trainable, of_looked_up = tape.gradient(loss, (trainable, looked_up), unconnected_gradients="zero")
        after = [scope.get_current_value(variable) for variable in self.weights.fixed]
        self._moving = [n for n, (old, new) in enumerate(zip(before, after, strict=True)) if new is not old]
        of_embedded = [tf.reshape(gradient, (embedded.shape[0], -1)) for gradient in of_looked_up]
        return [
            outputs,
            loss,
            joined(of_trainable),
            tf.concat(of_embedded, axis=1) if of_embedded else tf.zeros_like(embedded),
            joined([after[n] for n in self._moving]),
        ]

    def _gradients_by_hand(self, embedded: Array, batch: Batch) -> Pass:
        with np.errstate(all="ignore"):
            outputs, loss, of_embedded = self._by_hand(embedded, batch)
        return Pass(outputs, loss, self._of_dense, of_embedded, self.weights.state[:0])


def pass_by_hand(blueprint: Blueprint, weights: Weights, layout: Layout, of_dense: Array, rows: int) -> Any:
    """None if the model has none, or a GPU is faster."""
    if blueprint.by_hand is None or tf.config.list_physical_devices("GPU"):
        return None
    return blueprint.by_hand(
        blueprint.model, layout, *(views(f, weights.trainable) for f in (weights.dense, of_dense)), rows
    )
