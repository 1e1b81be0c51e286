"""Watches one run of a script's own step function, to learn its losses, gradients, predictions and updates.

The function runs as it is written. While it is traced, or runs eagerly, a few methods of TensorFlow, Keras and
Horovod are replaced by ones that take note of their arguments.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from evenkeel.monitor.integrations.keras_api import is_keras_3, is_variable, keras_of, patched
from evenkeel.monitor.integrations.optimizers import inner_optimizers, scales_loss

_unconverted = tf.autograph.experimental.do_not_convert


@dataclass
class Update:
    """One call of an optimizer's `apply` or `apply_gradients`."""

    optimizer: Any
    gradients: list[Any]
    variables: list[Any]
    run: Callable[[list[Any]], Any]
    """Makes the same call with these gradients."""


class Recording:
    """What one run did. Tensors of a nested graph, such as a branch of `tf.cond`, cannot be used and are not kept."""

    def __init__(self) -> None:
        self.losses: list[Any] = []
        """What the gradients were taken of, before any loss scaling."""
        self.gradients: list[tuple[list[Any], Any]] = []
        """This rank's own gradients of each call of the tape, with the loss scale that they carry, or None."""
        self.predictions: Any = None
        self.loss_scale: Any = None
        """The scale of a `LossScaleOptimizer` that skips a step whose gradients overflow."""
        self.is_reduced = False
        """Whether Horovod has reduced the gradients."""
        self._graph = _current_graph()
        self._scaled: dict[int, tuple[Any, Any, Any]] = {}
        self._is_updating = False

    @property
    def is_at_top_level(self) -> bool:
        return _current_graph() is self._graph

    @property
    def is_scaled(self) -> bool:
        return bool(self._scaled)

    def begin(self) -> None:
        """Forget the last run. `tf.function` traces a second time if the first made variables."""
        self.__init__()  # type: ignore[misc]

    @contextmanager
    def watch(
        self,
        models: Sequence[Any],
        optimizers: Sequence[Any],
        *,
        is_local: bool,
        on_update: Callable[[Update], None] | None,
    ) -> Iterator[None]:
        """Record during the block. `is_local` turns Horovod's reductions off, and `on_update` takes updates over."""
        with ExitStack() as stack:
            for owner, name, replace in self._replacements(models, optimizers, is_local, on_update):
                if hasattr(owner, name):
                    stack.enter_context(patched(owner, name, _unconverted(replace(getattr(owner, name)))))
            yield

    def _replacements(
        self,
        models: Sequence[Any],
        optimizers: Sequence[Any],
        is_local: bool,
        on_update: Callable[[Update], None] | None,
    ) -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
        """Yield each attribute to replace, with a function from the original to its replacement."""

        def reducer(original: Any) -> Any:
            def reduce(gradients: Any, *arguments: Any, **options: Any) -> Any:
                self.is_reduced = True
                return gradients if is_local else original(gradients, *arguments, **options)

            return _unconverted(reduce)

        yield tf.GradientTape, "gradient", self._watch_tape
        for model in models:
            yield model, "compute_metrics", self._watch_predictions
        metrics = sys.modules[keras_of(models[0]).metrics.AUC.__module__].metrics_utils
        yield metrics, "update_confusion_matrix_variables", _tolerate_nan
        for optimizer in optimizers:
            name = "scale_loss" if is_keras_3(optimizer) else "get_scaled_loss"
            yield optimizer, name, partial(self._watch_scaling, optimizer)
            if on_update:
                for name in ("apply", "apply_gradients"):
                    yield optimizer, name, self._take_over(optimizer, name, on_update)
        if horovod := sys.modules.get("horovod.tensorflow"):
            yield horovod, "_make_allreduce_grads_fn", lambda make: lambda *given: reducer(make(*given))
            for own in {id(own): own for one in optimizers for own in inner_optimizers(one)}.values():
                yield own, "_allreduce_grads", reducer
                yield getattr(own, "_agg_helper", None), "allreduce_grads", reducer
            for name in ("allreduce", "grouped_allreduce") if is_local else ():
                yield horovod, name, lambda original: lambda tensor, *arguments, **options: tensor

    def _watch_tape(self, original: Any) -> Any:
        def gradient(tape: Any, target: Any, sources: Any, *arguments: Any, **options: Any) -> Any:
            gradients = original(tape, target, sources, *arguments, **options)
            # A gradient with respect to the inputs, as in a gradient penalty, is a part of the loss.
            if self.is_at_top_level and any(map(is_variable, tf.nest.flatten(sources))):
                _, loss, scale = self._scaled.get(id(target), (None, target, None))
                if not any(loss is own for own in self.losses):
                    self.losses.append(loss)
                self.gradients.append((tf.nest.flatten(gradients), scale))
            return gradients

        return gradient

    def _watch_scaling(self, optimizer: Any, original: Any) -> Any:
        def scale_loss(loss: Any) -> Any:
            scaled = original(loss)
            if scaled is not loss and tf.is_tensor(scaled) and self.is_at_top_level:
                scale = tf.cast(original(tf.constant(1.0)), tf.float32)
                self._scaled[id(scaled)] = scaled, loss, scale
                if scales_loss(optimizer) and getattr(optimizer, "dynamic", True):
                    self.loss_scale = scale
            return scaled

        return scale_loss

    def _watch_predictions(self, original: Any) -> Any:
        def compute_metrics(x: Any, y: Any, y_pred: Any, *arguments: Any, **options: Any) -> Any:
            if self.is_at_top_level:
                self.predictions = y_pred
            return _converted(original)(x, y, y_pred, *arguments, **options)

        return compute_metrics

    def _take_over(
        self, optimizer: Any, name: str, on_update: Callable[[Update], None]
    ) -> Callable[[Any], Any]:
        def replace(original: Any) -> Any:
            def apply(grads: Any, trainable_variables: Any = None) -> None:
                given = optimizer._trainable_variables if trainable_variables is None else trainable_variables
                hand_over(grads, given, lambda own: _converted(original)(own, trainable_variables))

            def apply_gradients(grads_and_vars: Any, *arguments: Any, **options: Any) -> None:
                pairs = list(grads_and_vars)
                variables = [variable for _, variable in pairs]

                def run(own: list[Any]) -> None:
                    _converted(original)(list(zip(own, variables, strict=True)), *arguments, **options)

                hand_over([gradient for gradient, _ in pairs], variables, run)

            return apply if name == "apply" else apply_gradients

        def hand_over(gradients: Any, variables: Any, run: Callable[[list[Any]], Any]) -> None:
            if self._is_updating:
                # A wrapper is calling the optimizer inside it.
                run(list(gradients))
                return
            self._is_updating = True
            try:
                on_update(Update(optimizer, list(gradients), list(variables), run))
            finally:
                self._is_updating = False

        return replace


def _converted(method: Any) -> Any:
    """Keras 2 runs a script's own methods through AutoGraph, which a replaced method would otherwise interrupt."""
    if tf.executing_eagerly() or is_keras_3(getattr(method, "__self__", None)):
        return method
    from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status

    return tf.__internal__.autograph.tf_convert(method, ControlStatusCtx(Status.ENABLED))


def _tolerate_nan(original: Any) -> Any:
    """AUC, precision and recall can raise an error for NaN. The step must end, so that it can be judged and undone."""

    def update(variables_to_update: Any, y_true: Any, y_pred: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(y_pred, tf.Tensor) and y_pred.dtype.is_floating:
            y_pred = tf.where(tf.math.is_finite(y_pred), y_pred, tf.zeros_like(y_pred))
        return original(variables_to_update, y_true, y_pred, *arguments, **options)

    return update


def _current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
