"""SGD, Adagrad, row-wise Adagrad and Adam, on the rows that a step touched."""

import math
from collections.abc import Iterable

import numpy as np

from evenkeel.jobs.optim import kernels
from evenkeel.jobs.spec.train import TrainSpec, UpdateRuleSpec
from evenkeel.monitor.common.arrays import Array, aligned

RULES = {
    "sgd": kernels.sgd,
    "adagrad": kernels.adagrad,
    "rowwise_adagrad": kernels.rowwise_adagrad,
    "adam": kernels.adam,
}
_ONLY_ROW = np.zeros(1, np.int32)


class Optimizer:
    """One update rule. The slots of weights of shape (rows, dim) have the shape (slots, rows, dim or 1)."""

    def __init__(self, spec: UpdateRuleSpec) -> None:
        self._spec = spec
        self._rule = RULES[spec.kind]
        self._numbers = np.array([0, 0, 1, spec.epsilon, spec.beta_1, spec.beta_2], np.float32)
        self._kept = 1.0

    def slots_for(self, weights: Array) -> Array:
        return aligned(*self._spec.slots_shape(*weights.shape))

    def reset(self, slots: Array) -> None:
        is_adagrad = self._spec.kind in ("adagrad", "rowwise_adagrad")
        slots.fill(self._spec.initial_accumulator if is_adagrad else 0)

    def begin(self, step: int, learning_rate: float, scale: float) -> None:
        """Set up one step's updates. Each gradient will be multiplied by `scale`."""
        spec = self._spec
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


class Optimizers:
    """The optimizer of a job's dense weights, and that of its embedding tables."""

    def __init__(self, spec: TrainSpec) -> None:
        self.dense, self.tables = Optimizer(spec.optimizer), Optimizer(spec.table_optimizer)
        self._clip_norm = spec.optimizer.clip_norm
        self._rate_ratio = spec.table_optimizer.base_learning_rate / spec.optimizer.base_learning_rate

    def begin(self, step: int, learning_rate: float, weight: float, squares: Iterable[float]) -> None:
        """Set up one step's updates of both.

        `learning_rate` is that of the dense weights. The tables' learning rate keeps its ratio to it, so the
        warm-up, the schedule and recovery's cuts apply to both. The gradients are sums over rows of total
        `weight`. `squares` holds the sum of squares of each part of the gradient, and is read only for clipping.
        """
        scale = 1 / weight
        if self._clip_norm:
            norm = scale * math.sqrt(sum(squares))
            scale *= self._clip_norm / max(norm, self._clip_norm)
        self.dense.begin(step, learning_rate, scale)
        self.tables.begin(step, learning_rate * self._rate_ratio, scale)
