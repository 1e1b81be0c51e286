"""SGD, Adagrad and Adam, on the rows that a step touched."""

import math

import numpy as np

from evenkeel.jobs import kernels
from evenkeel.jobs.spec.train import OptimizerSpec
from evenkeel.monitor.common.arrays import Array

_RULES = {"sgd": (kernels.sgd, 0), "adagrad": (kernels.adagrad, 1), "adam": (kernels.adam, 2)}
_ONLY_ROW = np.zeros(1, np.int32)


class Optimizer:
    def __init__(self, spec: OptimizerSpec) -> None:
        self._spec = spec
        self._rule, self._slot_count = _RULES[spec.kind]
        self._numbers = np.array([0, 0, 1, spec.epsilon, spec.beta_1, spec.beta_2], np.float32)
        self._kept = 1.0

    def slots_for(self, weights: Array) -> Array:
        return kernels.aligned(self._slot_count, *weights.shape)

    def reset(self, slots: Array) -> None:
        slots.fill(self._spec.initial_accumulator if self._spec.kind == "adagrad" else 0)

    def begin(self, step: int, learning_rate: float, weight: float, gradients: list[Array]) -> None:
        """Set up one step's updates. `gradients` are all of its merged sums, and `weight` is what they sum over."""
        spec, scale = self._spec, 1 / weight
        if spec.clip_norm:
            norm = scale * math.sqrt(sum(kernels.sum_of_squares(part.reshape(-1)) for part in gradients))
            scale *= spec.clip_norm / max(norm, spec.clip_norm)
        self._kept = 1 - learning_rate * spec.weight_decay
        if spec.kind == "adam":
            learning_rate *= math.sqrt(1 - spec.beta_2**step) / (1 - spec.beta_1**step)
        self._numbers[:2] = scale, learning_rate

    def update(
        self, weights: Array, slots: Array, gradients: Array, rows: Array = _ONLY_ROW, *, decays: bool
    ) -> int:
        """Update the rows, and return how many values are not finite afterwards."""
        self._numbers[2] = self._kept if decays else 1
        return self._rule(weights, slots, rows, gradients, self._numbers)
