"""A stack of layers over joined features, such as a tower, forward and backward on NumPy."""

from typing import Any

import numpy as np

from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.models.numpy_layers.layers import Buffer, Stack, Views
from evenkeel.monitor.common.arrays import Array


class TowerPass:
    """Runs a Keras layer's `sequence` on some rows of a batch, and keeps what the backward pass needs."""

    def __init__(self, tower: Any, layout: Layout, views: Views, bias: Any = None) -> None:
        """`bias` is a dense layer that gives each row one more number, from the joined features."""
        self._stack, self._width = Stack(tower.sequence, views), sum(tower.encoders.widths)
        self._bias = [view(bias.kernel)[:, 0] for view in (views.weight, views.gradient)] if bias else None
        looked_up = layout.embedded
        self._spans = [
            (name in looked_up, (layout.columns | looked_up)[name]) for name in tower.encoders.names
        ]
        self._joined_buffer, self._copy_buffer = Buffer(), Buffer()

    def forward(
        self, embedded: Array, numbers: Array, rows: Array | slice, noise: Array | None
    ) -> tuple[Array, Array]:
        """Return the vector and the bias of each of these distinct rows."""
        columns = [(embedded if is_embedded else numbers)[rows, span] for is_embedded, span in self._spans]
        shape = len(columns[0]), self._width
        inputs = np.concatenate(columns, axis=1, out=self._joined_buffer.matrix(*shape))
        self._rows, self._joined = rows, inputs
        biases = inputs @ self._bias[0] if self._bias else np.zeros(len(inputs), np.float32)
        if self._bias and self._stack.overwrites_inputs:
            inputs = np.positive(inputs, out=self._copy_buffer.matrix(*shape))
        return self._stack.forward(inputs, noise), biases

    def backward(self, vector_grads: Array, bias_grads: Array, embedding_grads: Array) -> None:
        """Write the gradients of the tower's weights, and add those of its rows to `embedding_grads`."""
        grads = self._stack.backward(vector_grads)
        if self._bias:
            np.matmul(bias_grads, self._joined, out=self._bias[1])
            grads += bias_grads[:, None] * self._bias[0]
        start = 0
        for is_embedded, span in self._spans:
            stop = start + span.stop - span.start
            if is_embedded:
                embedding_grads[self._rows, span] += grads[:, start:stop]
            start = stop
