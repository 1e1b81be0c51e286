"""What the guard needs of a model, in the same terms for Keras 3 and for Keras 2 (`tf-keras`)."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import tensorflow as tf

from evenkeel.monitor.common.errors import InputError

_ABSENT = object()


def loaded_keras_modules() -> list[ModuleType]:
    """Return the versions of Keras that the script has imported."""
    return [sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules]


def is_keras_3(thing: Any) -> bool:
    """Return whether a layer, an optimizer or a callback belongs to Keras 3."""
    return any(base.__module__.startswith("keras.") for base in type(thing).__mro__)


def keras_of(model: Any) -> Any:
    return sys.modules["keras" if is_keras_3(model) else "tf_keras"]


def tf_variable(variable: Any) -> tf.Variable:
    """Return the TensorFlow variable inside a Keras 3 variable, or inside one that casts for mixed precision."""
    return getattr(variable, "_variable", variable) if isinstance(variable, tf.Variable) else variable.value


def is_variable(thing: Any) -> bool:
    return isinstance(thing, tf.Variable) or isinstance(getattr(thing, "_value", None), tf.Variable)


def distinct_variables(variables: Iterable[Any], *, without: Iterable[Any] = ()) -> list[Any]:
    """Return each variable once, in the order given."""
    unwanted = {id(tf_variable(variable)) for variable in without}
    by_identity = {id(tf_variable(variable)): variable for variable in variables}
    return [variable for identity, variable in by_identity.items() if identity not in unwanted]


def trainable_variables(models: Sequence[Any]) -> list[Any]:
    return distinct_variables(
        own for model in models if _has_weights(model) for own in model.trainable_variables
    )


def other_variables(models: Sequence[Any]) -> list[Any]:
    """Return frozen weights, moving statistics and random state. The state of metrics is not among them."""
    found = (own for model in models if _has_weights(model) for own in model.non_trainable_variables)
    # Keras 2 lists the table of a lookup layer among the variables.
    variables = filter(is_variable, found)
    return distinct_variables(variables, without=[*metric_variables(models), *trainable_variables(models)])


def metric_variables(models: Sequence[Any]) -> list[tf.Variable]:
    found = (own for model in models for metric in model.metrics for own in metric.variables)
    return list(map(tf_variable, distinct_variables(found)))


def compilation_of(model: Any) -> Any:
    """Return an object that each call of `compile` makes anew."""
    return model._loss_tracker if is_keras_3(model) else model.compiled_loss


def steps_per_execution(model: Any) -> int:
    """Keras 2 lowers the number for the last execution of an epoch."""
    return int(model.steps_per_execution if is_keras_3(model) else model._steps_per_execution.numpy())


def path_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name.removesuffix(":0"))


def assign_all(variables: Iterable[tf.Variable], values: Iterable[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object, a class or a module another attribute during the block, unseen by Keras' tracking."""
    before = vars(owner).get(name, _ABSENT)
    _set_untracked(owner, name, value)
    try:
        yield
    finally:
        _set_untracked(owner, name, before)


def refuse_unsupported_model(model: Any) -> None:
    if not any(isinstance(model, keras.layers.Layer) for keras in loaded_keras_modules()):
        raise InputError(
            f"The guard needs a Keras model, not {type(model).__name__}. Make your layers attributes of one."
        )
    if is_keras_3(model) and (backend := keras_of(model).backend.backend()) != "tensorflow":
        raise InputError(
            f"The guard does not support Keras' {backend} backend. Set KERAS_BACKEND=tensorflow."
        )
    if not tf.executing_eagerly():
        raise InputError(
            "The guard does not support TensorFlow 1's graph mode. Remove the call of disable_eager_execution, and "
            "make the guard outside any tf.function."
        )
    if any(type(layer).__module__.startswith("horovod.") for layer in model._flatten_layers()):
        raise InputError(
            "The guard does not support Horovod's SyncBatchNormalization, since one rank could not run a step alone "
            "to check it. Use BatchNormalization."
        )
    strategy = getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()
    if strategy.num_replicas_in_sync > 1 or not type(strategy).__name__.startswith(("_Default", "OneDevice")):
        raise InputError(
            f"The guard does not support tf.distribute's {type(strategy).__name__}. Remove the strategy, and start "
            "one rank for each device: evenkeel run -n RANKS -- python SCRIPT"
        )


def _has_weights(model: Any) -> bool:
    """Keras 2 raises an error when a `Sequential` model that is not built is asked for its weights."""
    return is_keras_3(model) or model.built or not isinstance(model, keras_of(model).Sequential)


def _set_untracked(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        setattr(owner, name, value)
    elif value is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = value
