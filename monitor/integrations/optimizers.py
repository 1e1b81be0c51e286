"""Finds a script's optimizers and their variables, for Keras 3, Keras 2 and Keras 2's legacy optimizers."""

import gc
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.integrations.keras_api import (
    distinct_variables,
    is_keras_3,
    is_variable,
    loaded_keras_modules,
    tf_variable,
)


def refuse_unsupported_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, _base_classes()):
        raise InputError(
            f"The guard cannot restore an optimizer of type {type(optimizer).__name__}. Use one from keras.optimizers."
        )


def live_optimizers() -> list[Any]:
    """Return every Keras optimizer in this process. A script may keep one anywhere, such as in a global variable."""
    classes: set[type] = set()
    waiting = list(_base_classes())
    while waiting:
        classes.add(waiting[-1])
        waiting += waiting.pop().__subclasses__()
    return [thing for thing in gc.get_objects() if type(thing) in classes]


def other_optimizers_of(variables: Sequence[Any], known: Sequence[Any]) -> list[Any]:
    """Return the optimizers besides the known ones that were built for some of these variables, oldest first."""

    def search() -> list[Any]:
        keys = {tf_variable(variable)._unique_id for variable in variables}
        found = [own for own in live_optimizers() if keys & _keys_of_weights(own)]
        taken = {id(own) for optimizer in known for own in (optimizer, *inner_optimizers(optimizer))}
        taken |= {id(own) for wrapper in found for own in inner_optimizers(wrapper) if own is not wrapper}
        return [own for own in found if id(own) not in taken]

    if not search():
        return []
    # An optimizer that the script has dropped must not count in one launch and be gone in the next.
    gc.collect()
    return sorted(search(), key=lambda own: int(optimizer_variables(own)[0]._unique_id.rpartition("_")[2]))


def inner_optimizers(optimizer: Any) -> list[Any]:
    """Return the optimizers that make the updates: those inside a wrapper, or else the optimizer itself."""
    if scales_loss(optimizer):
        return inner_optimizers(optimizer.inner_optimizer)
    inside = getattr(optimizer, "optimizers", None)
    return [own for member in inside for own in inner_optimizers(member)] if inside else [optimizer]


def scales_loss(optimizer: Any) -> bool:
    """Return whether this is a `LossScaleOptimizer`."""
    return hasattr(optimizer, "inner_optimizer")


def learning_rate_setting(optimizer: Any) -> Any:
    """Return the variable, the schedule or the function that an inner optimizer takes its learning rate from."""
    if not is_legacy(optimizer):
        return optimizer._learning_rate
    with tf.init_scope():
        optimizer._create_hypers()
    return optimizer._hyper["learning_rate"]


def optimizer_variables(optimizer: Any) -> list[tf.Variable]:
    """Return the slots, the counters, the loss scale, and the learning rate if that is a number."""
    if is_keras_3(optimizer):
        found = list(optimizer._variables)
    else:
        found = list(optimizer.variables())
        if scales_loss(optimizer) and optimizer.dynamic:
            found += [optimizer._loss_scale.current_loss_scale, optimizer.dynamic_counter]
    if inner_optimizers(optimizer) == [optimizer]:
        found += filter(is_variable, [learning_rate_setting(optimizer)])
    else:
        inside = [optimizer.inner_optimizer] if scales_loss(optimizer) else optimizer.optimizers
        found += [own for member in inside for own in optimizer_variables(member)]
    return list(map(tf_variable, distinct_variables(found)))


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    """Make the slots now, unless there are some, so that the first checkpoint holds them."""
    if is_keras_3(optimizer):
        if not optimizer.built:
            optimizer.build(list(variables))
        return
    for own in inner_optimizers(optimizer):
        if not _keys_of_weights(own):
            own._create_all_weights(list(variables)) if is_legacy(own) else own.build(list(variables))


def count_updates(optimizer: Any) -> int:
    """Return how many times gradients were applied. A wrapper for loss scaling may not count a skipped step."""
    own = optimizer.inner_optimizer if scales_loss(optimizer) else optimizer
    return int(own._iterations if is_keras_3(own) else own.iterations)


def is_legacy(optimizer: Any) -> bool:
    """Return whether this is one of `tf_keras.optimizers.legacy`."""
    return "_hyper" in vars(optimizer)


def _keys_of_weights(optimizer: Any) -> set[str]:
    """Return TensorFlow's unique names of the variables that an optimizer was built for."""
    attributes = vars(optimizer)
    names = ("_trainable_variables_indices", "_index_dict", "_slots")
    return {key for name in names for key in attributes.get(name, ())}


def _base_classes() -> tuple[type, ...]:
    found = []
    for keras in loaded_keras_modules():
        found.append(keras.optimizers.Optimizer)
        if keras.__name__ == "tf_keras":
            found.append(keras.optimizers.legacy.Optimizer)
    return tuple(found)
