"""The DSSM's forward and backward pass on NumPy's BLAS.

TensorFlow's wheel multiplies matrices with AVX2, in XLA too, and NumPy's with the widest instructions that the
processor has. NumPy also needs no fixed shapes, so an item that many rows share passes its tower once. The Keras
model stays the definition: it is exported, runs on GPUs, and a test checks that the two agree.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from evenkeel.jobs import kernels
from evenkeel.jobs.data.catalogue import hash_features
from evenkeel.jobs.data.features import Layout, Rows
from evenkeel.jobs.models.batches import Batch
from evenkeel.monitor.common.arrays import Array

# Maps a Keras variable to its part of a flat array.
View = Callable[[Any], Array]


class _TowerPass:
    """Runs a tower on the `selected` rows, and keeps their activations for the backward pass."""

    def __init__(self, tower: Any, layout: Layout, weight_view: View, grad_view: View, rows: int) -> None:
        self.tower = tower
        self._layers = [
            [view(v) for view in (weight_view, grad_view) for v in layer.weights] for layer in tower.stack
        ]
        self._bias = (
            [view(tower.bias.kernel)[:, 0] for view in (weight_view, grad_view)] if tower.bias else None
        )
        looked_up = layout.embedded
        self._spans = [
            (name in looked_up, (layout.columns | looked_up)[name]) for name in tower.encoders.names
        ]
        widths = [self._layers[0][0].shape[0], *(layer.units for layer in tower.stack)]
        self._buffers = [[kernels.aligned(rows, width) for width in widths] for _ in ("values", "gradients")]

    def forward(self, embedded: Array, numbers: Array, selected: Array | slice) -> tuple[Array, Array]:
        columns = [
            (embedded if is_embedded else numbers)[selected, span] for is_embedded, span in self._spans
        ]
        values = self._values = [buffer[: len(columns[0])] for buffer in self._buffers[0]]
        np.concatenate(columns, axis=1, out=values[0])
        for n, (kernel, bias, _, _) in enumerate(self._layers, 1):
            np.matmul(values[n - 1], kernel, out=values[n])
            kernels.add_bias(values[n], bias, n < len(self._layers))
        if self.tower.is_cosine:
            squared_norms = np.vecdot(values[-1], values[-1]) + self.tower.norm_epsilon
            self._inverse_norm = squared_norms[:, None] ** -0.5
            values[-1] *= self._inverse_norm
        return values[-1], values[0] @ self._bias[0] if self._bias else np.zeros(len(values[0]), np.float32)

    def backward(
        self, vector_grads: Array, bias_grads: Array, embedding_grads: Array, selected: Array | slice
    ) -> None:
        values = self._values
        gradients = [*(buffer[: len(values[0])] for buffer in self._buffers[1][:-1]), vector_grads]
        if self.tower.is_cosine:
            vector_grads -= np.vecdot(vector_grads, values[-1])[:, None] * values[-1]
            vector_grads *= self._inverse_norm
        for n, (kernel, _, kernel_grad, layer_bias_grad) in reversed(list(enumerate(self._layers, 1))):
            kernels.bias_backward(gradients[n], values[n], layer_bias_grad, n < len(self._layers))
            np.matmul(values[n - 1].T, gradients[n], out=kernel_grad)
            np.matmul(gradients[n], kernel.T, out=gradients[n - 1])
        if self._bias:
            np.matmul(bias_grads, values[0], out=self._bias[1])
            gradients[0] += bias_grads[:, None] * self._bias[0]
        start = 0
        for is_embedded, span in self._spans:
            stop = start + span.stop - span.start
            if is_embedded:
                embedding_grads[selected, span] += gradients[0][:, start:stop]
            start = stop


class DssmPass:
    """Runs batches of `rows` rows, and writes the dense gradients through `grad_view`."""

    def __init__(self, model: Any, layout: Layout, weight_view: View, grad_view: View, rows: int) -> None:
        self._layout = layout
        self._user, self._item = (
            _TowerPass(tower, layout, weight_view, grad_view, rows) for tower in (model.user, model.item)
        )
        self._scale, self._offset = weight_view(model.scale), weight_view(model.offset)
        self._scale_grad, self._offset_grad = grad_view(model.scale), grad_view(model.offset)

    def forward(self, embedded: Array, rows: Rows | Batch) -> tuple[Array, Array]:
        """Return each row's logit and loss."""
        items = hash_features(rows, self._layout, self._item.tower.encoders.names)
        _, self._first_rows, self._item_of_row = np.unique(items, return_index=True, return_inverse=True)
        user, user_bias = self._user.forward(embedded, rows.numbers, slice(None))
        item, item_bias = (
            array[self._item_of_row] for array in self._item.forward(embedded, rows.numbers, self._first_rows)
        )
        self._vectors, self._similarity = (user, item), np.vecdot(user, item)
        logits = self._scale * self._similarity + user_bias + item_bias + self._offset
        self._exp_neg_abs = np.exp(-np.abs(logits))
        return logits, np.maximum(logits, 0) - rows.labels * logits + np.log1p(self._exp_neg_abs)

    def __call__(self, embedded: Array, batch: Batch) -> tuple[Array, Array, Array]:
        """Return the logits, the weighted sum of losses, and its gradient with respect to `embedded`.

        An item's whole gradient goes to the first row that holds it, since all of them look up the same ids.
        """
        logits, losses = self.forward(embedded, batch)
        (user, item), exp_neg_abs, embedding_grads = self._vectors, self._exp_neg_abs, np.zeros_like(embedded)
        logit_grads = batch.weights * (
            np.where(logits < 0, exp_neg_abs, 1) / (1 + exp_neg_abs) - batch.labels
        )
        self._scale_grad[...], self._offset_grad[...] = logit_grads @ self._similarity, logit_grads.sum()
        similarity_grads, count = self._scale * logit_grads, len(self._first_rows)
        item_grads = kernels.sum_by_group(user, similarity_grads, self._item_of_row, count)
        item_bias_grads = np.bincount(self._item_of_row, logit_grads, count).astype(np.float32)
        item *= similarity_grads[:, None]
        self._user.backward(item, logit_grads, embedding_grads, slice(None))
        self._item.backward(item_grads, item_bias_grads, embedding_grads, self._first_rows)
        return logits, batch.weights @ losses, embedding_grads
