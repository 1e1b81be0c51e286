"""The update ratio of a layer or table: the norm of one update over the norm of the weights that it changed."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from evenkeel.monitor.common.arrays import Array

# Weights that start at zero, such as a bias, are measured against this size instead.
_MIN_WEIGHT = 1e-2


def update_ratios(changes: Iterable[tuple[str, Array, Array]]) -> dict[str, float]:
    """Return each layer's ratio, from the values of its variables before and after. It is infinite after a NaN."""
    sums: dict[str, Array] = defaultdict(lambda: np.zeros(2))
    with np.errstate(all="ignore"):
        for layer, before, after in changes:
            update = after - before
            sums[layer] += np.vdot(update, update), np.vdot(before, before) + before.size * _MIN_WEIGHT**2
        ratios = {layer: math.sqrt(update / size) for layer, (update, size) in sums.items() if size}
    return {layer: math.inf if math.isnan(ratio) else ratio for layer, ratio in ratios.items()}


def layer_of(path: str) -> str:
    """Return the layer in a Keras variable's path. A variable of the model itself keeps its whole path."""
    layer, _, name = path.rpartition("/")
    return (
        layer
        if layer and name in ("kernel", "recurrent_kernel", "bias", "gamma", "beta", "embeddings")
        else path
    )
