"""Keras' `fit`, with its step cut in two so that the guard comes before the update and the metrics."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.integrations.keras_state import KerasState
from evenkeel.monitor.journal.events import Notice, Publish


def fit(
    guarded_step: Callable[..., Any],
    state: KerasState,
    comm: Communicator,
    publish: Publish,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    model = state.model
    _refuse_unsupported(model, state.optimizer)
    steps = _Steps(guarded_step, model, comm)

    def count_epoch(epoch: int, logs: Any) -> None:
        state.epochs_done = epoch + 1

    counter = keras.callbacks.LambdaCallback(on_epoch_end=count_epoch)
    options = {
        "initial_epoch": state.epochs_done,
        **options,
        "callbacks": [counter, *(options.get("callbacks") or ())],
    }
    model.train_function, model.test_function = steps.train, steps.test
    try:
        return model.fit(*arguments, **options)
    finally:
        model.train_function = model.test_function = None
        if steps.unscored_rows:
            publish(
                Notice(
                    message=f"Validation left out {steps.unscored_rows:,} rows whose predictions are not finite."
                )
            )
        # A second call of fit starts at its own first epoch.
        if state.epochs_done >= options.get("epochs", 1):
            state.epochs_done = 0


class _Steps:
    """Replaces the model's `train_function` and `test_function`."""

    def __init__(self, guarded_step: Callable[..., Any], model: Any, comm: Communicator) -> None:
        self._guarded_step, self._model, self._comm = guarded_step, model, comm
        self._logs: dict[str, Any] = {}
        self._test_logs: dict[str, Any] = {}
        self.unscored_rows = 0

        def compiled(function: Any) -> Any:
            if model.run_eagerly:
                return function
            return tf.function(function, jit_compile=bool(model.jit_compile), reduce_retracing=True)

        self._forward_backward = compiled(self._forward_backward_pass)
        self._apply, self._predict, self._count = map(
            compiled, (self._update, self._forward, self._count_test_rows)
        )

    def train(self, iterator: Any) -> dict[str, Any]:
        batch = keras.utils.unpack_x_y_sample_weight(next(iterator))
        if step := self._guarded_step(self._forward_backward, *batch):
            self._logs = self._apply(step.loss, step.predictions, self._averaged(step.gradients), *step.batch)
        return self._logs

    def test(self, iterator: Any) -> dict[str, Any]:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(next(iterator))
        predictions = self._predict(x)
        outputs = [np.asarray(output) for output in tf.nest.flatten(predictions)]
        is_finite = np.all(
            [np.isfinite(output).reshape(len(output), -1).all(axis=1) for output in outputs], axis=0
        )
        batch = x, y, predictions, weights
        if not is_finite.all():
            self.unscored_rows += int((~is_finite).sum())
            kept = np.flatnonzero(is_finite)
            batch = tf.nest.map_structure(lambda part: part if part is None else tf.gather(part, kept), batch)
        if is_finite.any():
            self._test_logs = self._count(*batch)
        return self._test_logs

    def _forward(self, x: Any) -> Any:
        return self._model(x, training=False)

    def _forward_backward_pass(self, x: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
        with tf.GradientTape() as tape:
            predictions = self._model(x, training=True)
            loss = self._model.compute_loss(x=x, y=y, y_pred=predictions, sample_weight=weights)
        return loss, predictions, tape.gradient(loss, self._model.trainable_variables)

    def _update(self, loss: Any, predictions: Any, gradients: Any, x: Any, y: Any, weights: Any) -> Any:
        self._model.optimizer.apply_gradients(zip(gradients, self._model.trainable_variables, strict=True))
        return self._metrics_after(loss, x, y, predictions, weights)

    def _count_test_rows(self, x: Any, y: Any, predictions: Any, weights: Any) -> Any:
        loss = self._model.compute_loss(x=x, y=y, y_pred=predictions, sample_weight=weights)
        return self._metrics_after(loss, x, y, predictions, weights)

    def _metrics_after(self, loss: Any, x: Any, y: Any, predictions: Any, weights: Any) -> Any:
        tracker = next(metric for metric in self._model.metrics if metric.name == "loss")
        tracker.update_state(loss, sample_weight=tf.shape(tf.nest.flatten(predictions)[0])[0])
        return self._model.compute_metrics(x, y, predictions, sample_weight=weights)

    def _averaged(self, gradients: list[Any]) -> list[Any]:
        """Average the gradients over the ranks in one all-reduce. A sparse gradient becomes dense."""
        if self._comm.world_size == 1:
            return gradients
        dense = [np.asarray(tf.convert_to_tensor(gradient)) for gradient in gradients if gradient is not None]
        flat = np.concatenate([gradient.reshape(-1) for gradient in dense], dtype=np.float32)
        self._comm.all_reduce(flat)
        parts = np.split(flat / self._comm.world_size, np.cumsum([gradient.size for gradient in dense])[:-1])
        means = (part.reshape(own.shape).astype(own.dtype) for part, own in zip(parts, dense, strict=True))
        return [None if gradient is None else next(means) for gradient in gradients]


def _refuse_unsupported(model: Any, optimizer: Any) -> None:
    if not getattr(model, "compiled", False) or model.optimizer is not optimizer:
        raise InputError("guard.fit needs the model compiled, with the optimizer that the guard was given.")
    for method in ("train_step", "test_step"):
        if getattr(type(model), method) is not getattr(keras.Model, method):
            raise InputError(
                f"guard.fit would bypass the model's own {method}. Call guard.step in a loop instead."
            )
    if model.steps_per_execution != 1:
        raise InputError("guard.fit checks every step, so it needs steps_per_execution=1.")
