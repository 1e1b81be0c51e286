"""Lets Horovod's Keras callbacks run. They were written for Keras 2, and import their backend from Keras 3."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.integrations.keras_api import is_keras_3, patched


@contextmanager
def horovod_callbacks_adapted(model: Any, callbacks: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for callback in callbacks:
            bases = {base.__name__: base.__module__ for base in type(callback).__mro__}
            if "horovod._keras.elastic" in bases.values():
                raise InputError(
                    f"The guard does not support Elastic Horovod's {type(callback).__name__}. Remove it: "
                    "`evenkeel run` restarts the ranks, and the guard resumes."
                )
            if "horovod._keras.callbacks" not in bases.values():
                continue
            stack.enter_context(patched(callback, "backend", _BACKEND))
            if is_keras_3(model) and "BroadcastGlobalVariablesCallbackImpl" in bases:
                # It cannot read Keras 3's variables, and all ranks have rank 0's before the first step anyway.
                callback.broadcast_done = True
            if "LearningRateScheduleCallbackImpl" in bases:
                stack.enter_context(_schedule_adapted(model.optimizer, callback))
        yield


@contextmanager
def _schedule_adapted(optimizer: Any, callback: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if not hasattr(optimizer, "lr"):
            stack.enter_context(patched(optimizer, "lr", optimizer.learning_rate))
        if not hasattr(getattr(optimizer, "momentum", None), "assign"):
            # Only a legacy optimizer keeps its momentum in a variable, where a correction can reach it.
            stack.enter_context(patched(callback, "momentum_correction", False))
        yield


_BACKEND = SimpleNamespace(
    get_value=lambda variable: np.asarray(variable)[()],
    set_value=lambda variable, value: variable.assign(value),
    constant=lambda value, name=None: tf.constant(value, tf.float32, name=name),
)
