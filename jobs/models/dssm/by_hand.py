"""The DSSM's forward and backward pass on NumPy's BLAS.

TensorFlow's wheel multiplies matrices with AVX2, in XLA too, and NumPy's with the widest instructions that the
processor has. The Keras model stays the definition: it is exported, runs on GPUs, and a test holds this to it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from evenkeel.jobs.training import kernels
from evenkeel.monitor.collectives import Array

# From a Keras variable to its part of a flat array.
View = Callable[[Any], Array]


class _TowerPass:
    def __init__(self, tower: Any, weight_of: View, gradient_of: View, rows: int) -> None:
        self._tower = tower
        self._layers = [
            [view(v) for view in (weight_of, gradient_of) for v in layer.weights] for layer in tower.stack
        ]
        self._bias = (
            [view(tower.bias.kernel)[:, 0] for view in (weight_of, gradient_of)] if tower.bias else None
        )
        widths = [self._layers[0][0].shape[0], *(layer.units for layer in tower.stack)]
        self._values = [kernels.aligned(rows, width) for width in widths]
        self._gradients = [kernels.aligned(rows, width) for width in widths]

    def forward(self, inputs: Mapping[str, Array]) -> tuple[Array, Array | float]:
        values = self._values
        np.concatenate([inputs[name] for name in self._tower.encoders.names], axis=1, out=values[0])
        for n, (kernel, bias, _, _) in enumerate(self._layers, 1):
            np.matmul(values[n - 1], kernel, out=values[n])
            kernels.add_bias(values[n], bias, n < len(self._layers))
        if self._tower.is_cosine:
            self._inverse_norm = (np.vecdot(values[-1], values[-1]) + self._tower.softening)[:, None] ** -0.5
            values[-1] *= self._inverse_norm
        return values[-1], values[0] @ self._bias[0] if self._bias else 0.0

    def backward(self, other: Array, similarity: Array, of_similarity: Array, of_logits: Array) -> Array:
        """Returns the gradient of the tower's joined inputs."""
        values, gradients = self._values, self._gradients
        if self._tower.is_cosine:
            other = other - similarity[:, None] * values[-1]
            of_similarity = of_similarity * self._inverse_norm[:, 0]
        np.multiply(other, of_similarity[:, None], out=gradients[-1])
        for n, (kernel, _, of_kernel, of_bias) in reversed(list(enumerate(self._layers, 1))):
            kernels.back_through_bias(gradients[n], values[n], of_bias, n < len(self._layers))
            np.matmul(values[n - 1].T, gradients[n], out=of_kernel)
            np.matmul(gradients[n], kernel.T, out=gradients[n - 1])
        if self._bias:
            np.matmul(of_logits, values[0], out=self._bias[1])
            gradients[0] += of_logits[:, None] * self._bias[0]
        return gradients[0]


class DssmPass:
    """For batches of `rows` rows. Writes the dense gradients through `gradient_of`."""

    def __init__(self, model: Any, weight_of: View, gradient_of: View, rows: int) -> None:
        self._names = [model.user.encoders.names, model.item.encoders.names]
        self._towers = [_TowerPass(tower, weight_of, gradient_of, rows) for tower in (model.user, model.item)]
        self._scale, self._offset = weight_of(model.scale), weight_of(model.offset)
        self._of_scale, self._of_offset = gradient_of(model.scale), gradient_of(model.offset)

    def forward(self, inputs: Mapping[str, Array], labels: Array) -> tuple[Array, Array]:
        """Inputs are [rows, width]. Returns each row's logit and loss."""
        (user, user_bias), (item, item_bias) = (tower.forward(inputs) for tower in self._towers)
        self._vectors, self._similarity = (user, item), np.vecdot(user, item)
        logits = self._scale * self._similarity + user_bias + item_bias + self._offset
        self._odds = np.exp(-np.abs(logits))
        return logits, np.maximum(logits, 0) - labels * logits + np.log1p(self._odds)

    def __call__(
        self, inputs: Mapping[str, Array], of_inputs: Mapping[str, Array], labels: Array, weights: Array
    ) -> tuple[Array, Array]:
        """Adds to the gradients in `of_inputs`, and returns the logits and the weighted sum of losses."""
        logits, losses = self.forward(inputs, labels)
        (user, item), similarity, odds = self._vectors, self._similarity, self._odds
        of_logits = weights * (np.where(logits < 0, odds, 1) / (1 + odds) - labels)
        self._of_scale[...], self._of_offset[...] = of_logits @ similarity, of_logits.sum()
        for tower, names, other in zip(self._towers, self._names, (item, user), strict=True):
            joined, start = tower.backward(other, similarity, self._scale * of_logits, of_logits), 0
            for name in names:
                stop = start + inputs[name].shape[1]
                if name in of_inputs:
                    of_inputs[name][:] += joined[:, start:stop]
                start = stop
        return logits, weights @ losses
