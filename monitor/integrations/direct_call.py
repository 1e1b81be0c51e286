"""Calls a traced function without `tf.function`'s search for the trace, which costs as much as the guard's checks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_MAX_KNOWN_TYPES = 64
_CONSTANTS = (type(None), bool, int, float, str)


class DirectCall:
    """Stands in for a `tf.function` in eager code. From the third batch of the same types on, it goes to the trace."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._seen: set[Any] = set()
        self._known: dict[Any, tuple[Any, Callable[[Sequence[Any]], Any]] | None] = {}

    def __call__(self, *batch: Any) -> Any:
        types, tensors = [], []
        for leaf in tf.nest.flatten(batch):
            if isinstance(leaf, _CONSTANTS):
                types.append((type(leaf), leaf))
            elif isinstance(leaf, tf.Tensor | np.ndarray):
                tensors.append(leaf if isinstance(leaf, tf.Tensor) else tf.convert_to_tensor(leaf))
                types.append((tensors[-1].dtype, tensors[-1]._shape_tuple()))
            else:
                return self._function(*batch)
        key = tuple(types)
        known = self._known.get(key)
        if known and _have_same_structure(known[0], batch):
            return known[1](tensors)
        result = self._function(*batch)
        if key in self._seen and key not in self._known:
            self._known[key] = self._look_up(batch, tensors)
        elif len(self._seen) < _MAX_KNOWN_TYPES:
            self._seen.add(key)
        return result

    def _look_up(self, batch: tuple[Any, ...], tensors: list[Any]) -> Any:
        """Return None if the trace would not take these very tensors in this order, as after a cast."""
        if any(isinstance(leaf, np.ndarray) for leaf in tf.nest.flatten(batch)):
            given = iter(tensors)
            batch = tf.nest.map_structure(
                lambda own: own if isinstance(own, _CONSTANTS) else next(given), batch
            )
        signature = tf.nest.flatten(self._function.input_signature or ())
        if signature and [spec.dtype for spec in signature if spec is not None] != [
            own.dtype for own in tensors
        ]:
            return None
        concrete = self._function.get_concrete_function(*batch)
        taken = concrete.function_type.unpack_inputs(concrete.function_type.bind(*batch))
        if list(map(id, taken)) != list(map(id, tensors)):
            return None
        return tf.nest.map_structure(lambda leaf: None, batch), call_with_tensors(concrete)


def call_with_tensors(concrete: Any) -> Callable[[Sequence[Any]], Any]:
    """Return a function that runs a trace on the flat list of its tensors."""
    function, captured = concrete.inference_fn, concrete.captured_inputs
    return lambda tensors: function.call_preflattened([*tensors, *captured])


def _have_same_structure(first: Any, second: Any) -> bool:
    try:
        tf.nest.assert_same_structure(first, second)
    except (ValueError, TypeError):
        return False
    return True
