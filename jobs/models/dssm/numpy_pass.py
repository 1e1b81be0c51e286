"""The DSSM's forward and backward pass on NumPy's BLAS.

TensorFlow's wheel multiplies matrices with AVX2, in XLA too, and NumPy's with the widest instructions that the
processor has. NumPy also needs no fixed shapes, so an item that many rows share passes its tower once. The Keras
model stays the definition: it is exported, runs on GPUs, and a test holds this to it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from evenkeel.jobs import kernels
from evenkeel.jobs.data.catalogue import identities
from evenkeel.jobs.data.features import Layout, Rows
from evenkeel.jobs.models.batches import Batch
from evenkeel.monitor.common.arrays import Array

# From a Keras variable to its part of a flat array.
View = Callable[[Any], Array]


class _TowerPass:
    """Runs on the rows `chosen`, whose values it keeps for the way back."""

    def __init__(self, tower: Any, layout: Layout, weight_of: View, gradient_of: View, rows: int) -> None:
        self.tower = tower
        self._layers = [
            [view(v) for view in (weight_of, gradient_of) for v in layer.weights] for layer in tower.stack
        ]
        self._bias = (
            [view(tower.bias.kernel)[:, 0] for view in (weight_of, gradient_of)] if tower.bias else None
        )
        looked_up = layout.embedded
        self._spans = [
            (name in looked_up, (layout.columns | looked_up)[name]) for name in tower.encoders.names
        ]
        widths = [self._layers[0][0].shape[0], *(layer.units for layer in tower.stack)]
        self._buffers = [[kernels.aligned(rows, width) for width in widths] for _ in ("values", "gradients")]

    def forward(self, embedded: Array, numbers: Array, chosen: Array | slice) -> tuple[Array, Array]:
        columns = [(embedded if is_embedded else numbers)[chosen, span] for is_embedded, span in self._spans]
        values = self._values = [buffer[: len(columns[0])] for buffer in self._buffers[0]]
        np.concatenate(columns, axis=1, out=values[0])
        for n, (kernel, bias, _, _) in enumerate(self._layers, 1):
            np.matmul(values[n - 1], kernel, out=values[n])
            kernels.add_bias(values[n], bias, n < len(self._layers))
        if self.tower.is_cosine:
            self._inverse_norm = (np.vecdot(values[-1], values[-1]) + self.tower.softening)[:, None] ** -0.5
            values[-1] *= self._inverse_norm
        return values[-1], values[0] @ self._bias[0] if self._bias else np.zeros(len(values[0]), np.float32)

    def backward(
        self, of_vectors: Array, of_biases: Array, embedding_grads: Array, chosen: Array | slice
    ) -> None:
        values = self._values
        gradients = [*(buffer[: len(values[0])] for buffer in self._buffers[1][:-1]), of_vectors]
        if self.tower.is_cosine:
            of_vectors -= np.vecdot(of_vectors, values[-1])[:, None] * values[-1]
            of_vectors *= self._inverse_norm
        for n, (kernel, _, of_kernel, bias_grads) in reversed(list(enumerate(self._layers, 1))):
            kernels.bias_backward(gradients[n], values[n], bias_grads, n < len(self._layers))
            np.matmul(values[n - 1].T, gradients[n], out=of_kernel)
            np.matmul(gradients[n], kernel.T, out=gradients[n - 1])
        if self._bias:
            np.matmul(of_biases, values[0], out=self._bias[1])
            gradients[0] += of_biases[:, None] * self._bias[0]
        start = 0
        for is_embedded, span in self._spans:
            stop = start + span.stop - span.start
            if is_embedded:
                embedding_grads[chosen, span] += gradients[0][:, start:stop]
            start = stop


class DssmPass:
    """For batches of `rows` rows. Writes the dense gradients through `gradient_of`."""

    def __init__(self, model: Any, layout: Layout, weight_of: View, gradient_of: View, rows: int) -> None:
        self._layout = layout
        self._user, self._item = (
            _TowerPass(tower, layout, weight_of, gradient_of, rows) for tower in (model.user, model.item)
        )
        self._scale, self._offset = weight_of(model.scale), weight_of(model.offset)
        self._of_scale, self._of_offset = gradient_of(model.scale), gradient_of(model.offset)

    def forward(self, embedded: Array, rows: Rows | Batch) -> tuple[Array, Array]:
        """Each row's logit and loss."""
        items = identities(rows, self._layout, self._item.tower.encoders.names)
        _, self._firsts, self._which = np.unique(items, return_index=True, return_inverse=True)
        user, user_bias = self._user.forward(embedded, rows.numbers, slice(None))
        item, item_bias = (
            own[self._which] for own in self._item.forward(embedded, rows.numbers, self._firsts)
        )
        self._vectors, self._similarity = (user, item), np.vecdot(user, item)
        logits = self._scale * self._similarity + user_bias + item_bias + self._offset
        self._odds = np.exp(-np.abs(logits))
        return logits, np.maximum(logits, 0) - rows.labels * logits + np.log1p(self._odds)

    def __call__(self, embedded: Array, batch: Batch) -> tuple[Array, Array, Array]:
        """The logits, the weighted sum of losses, and its gradient by `embedded`.

        An item's whole gradient goes to the first row that holds it, since all of them look up the same ids.
        """
        logits, losses = self.forward(embedded, batch)
        (user, item), odds, embedding_grads = self._vectors, self._odds, np.zeros_like(embedded)
        of_logits = batch.weights * (np.where(logits < 0, odds, 1) / (1 + odds) - batch.labels)
        self._of_scale[...], self._of_offset[...] = of_logits @ self._similarity, of_logits.sum()
        of_similarity, count = self._scale * of_logits, len(self._firsts)
        of_items = kernels.sum_by_group(user, of_similarity, self._which, count)
        of_item_biases = np.bincount(self._which, of_logits, count).astype(np.float32)
        item *= of_similarity[:, None]
        self._user.backward(item, of_logits, embedding_grads, slice(None))
        self._item.backward(of_items, of_item_biases, embedding_grads, self._firsts)
        return logits, batch.weights @ losses, embedding_grads
