"""A Keras model's weights as two flat NumPy arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.monitor.common.arrays import Array, Arrays, aligned


class Weights:
    """`dense` holds the trainable ones, matrices first, and `state` all others but the random state."""

    def __init__(self, model: Any) -> None:
        self.trainable = sorted(model.trainable_variables, key=lambda variable: len(variable.shape) < 2)
        self.fixed = [v for v in model.non_trainable_variables if not _is_random_state(v)]
        self._random = [(n, v) for n, v in enumerate(model.non_trainable_variables) if _is_random_state(v)]
        self.dense, self.state = _flat(self.trainable), _flat(self.fixed)
        self.decaying = sum(math.prod(v.shape) for v in self.trainable if len(v.shape) >= 2)

    def reset(self) -> None:
        """Restore the initial weights. Training never writes to the Keras variables, so they hold them."""
        self.dense[:], self.state[:] = _flat(self.trainable), _flat(self.fixed)

    def arrays(self) -> Arrays:
        """Return views of the weights, under the names that checkpoints use."""
        named: Arrays = {}
        for kind, flat, variables in (
            ("dense", self.dense, self.trainable),
            ("state", self.state, self.fixed),
        ):
            view = views(flat, variables)
            for variable in variables:
                name = f"weights/{kind}/{variable.path}"
                named[f"{name}#{len(named)}" if name in named else name] = view(variable)
        return named

    def positions_in_state(self, numbers: list[int]) -> Array:
        """Return the positions in `state` of these variables of `fixed`."""
        starts = np.cumsum([0] + [math.prod(variable.shape) for variable in self.fixed])
        return np.concatenate(
            [np.empty(0, np.int64), *(np.arange(starts[n], starts[n + 1]) for n in numbers)]
        )

    def unpacked(self, dense: Any, state: Any, seed: Any) -> list[tuple[Any, Any]]:
        """Pair each variable with its tensor: first `trainable`, then `fixed`, then the random state."""
        values = _split(dense, self.trainable) + _split(state, self.fixed)
        seeds = [(v, tf.cast(tf.stack([seed[0], n << 16]), v.dtype)) for n, v in self._random]
        return [*zip(self.trainable + self.fixed, values, strict=True), *seeds]


def views(flat: Array, variables: list[Any]) -> Callable[[Any], Array]:
    parts = np.split(flat, np.cumsum([math.prod(variable.shape) for variable in variables], dtype=int))
    by_id = {
        id(variable): part.reshape(variable.shape) for variable, part in zip(variables, parts, strict=False)
    }
    return lambda variable: by_id[id(variable)]


def joined(tensors: list[Any]) -> Any:
    flat = [tf.reshape(tf.cast(tf.convert_to_tensor(tensor), tf.float32), [-1]) for tensor in tensors]
    return tf.concat(flat, axis=0) if flat else tf.zeros([0])


def _is_random_state(variable: Any) -> bool:
    return bool(variable.name == "seed_generator_state")


def _flat(variables: list[Any]) -> Array:
    parts = [np.empty(0, np.float32), *(np.ravel(v.numpy()).astype(np.float32) for v in variables)]
    return np.concatenate(parts, out=aligned(sum(map(len, parts))))


def _split(flat: Any, variables: list[Any]) -> list[Any]:
    parts = tf.split(flat, [math.prod(variable.shape) for variable in variables]) if variables else []
    return [tf.cast(tf.reshape(part, v.shape), v.dtype) for part, v in zip(parts, variables, strict=True)]
