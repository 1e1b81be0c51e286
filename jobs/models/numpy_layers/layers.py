"""The layers, and the stack that runs a list of Keras layers with them.

A layer may overwrite the array that it is given, and what it returns is valid until its next call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import keras
import numpy as np

from evenkeel.jobs.data.order import hash_integers, scramble
from evenkeel.jobs.matmul import matmul
from evenkeel.jobs.models import layers as keras_layers
from evenkeel.jobs.models.numpy_layers import kernels
from evenkeel.monitor.common.arrays import Array, aligned


@dataclass(frozen=True)
class Views:
    """Maps a Keras variable to its part of the flat weights, and of their flat gradient."""

    weight: Callable[[Any], Array]
    gradient: Callable[[Any], Array]


def row_noise(identities: Array, seed: int) -> Array:
    """Return 64 random bits for each row, which follow from its identity and not from its place in a batch."""
    return scramble(identities.astype(np.uint64) ^ scramble(np.array([seed], np.uint64)))


class Buffer:
    """Memory that is reused from step to step, since a fresh array costs a page fault every 4 KB."""

    def __init__(self) -> None:
        self._memory = aligned(0)

    def matrix(self, rows: int, columns: int) -> Array:
        if len(self._memory) < rows * columns:
            self._memory = aligned(rows * columns * 5 // 4)
        return self._memory[: rows * columns].reshape(rows, columns)


class Layer:
    def __init__(self, layer: Any, views: Views, *, then_relu: bool, number: int) -> None:
        """`then_relu` adds the ReLU that follows a dense layer or a layer norm. `number` is its place in the stack."""
        self._layer, self._then_relu, self._number = layer, then_relu, number
        self._weights = [views.weight(variable) for variable in layer.trainable_weights]
        self._grads = [views.gradient(variable) for variable in layer.trainable_weights]
        self._forward_buffer, self._backward_buffer = Buffer(), Buffer()

    def forward(self, values: Array, noise: Array | None) -> Array:
        """`noise` holds 64 random bits for each row in training, and is None in inference."""
        raise NotImplementedError

    def backward(self, gradients: Array) -> Array:
        """Write the gradients of the weights, and return those of the last `forward`'s inputs."""
        raise NotImplementedError


class Dense(Layer):
    def forward(self, values: Array, noise: Array | None) -> Array:
        kernel, bias = self._weights
        self._inputs = values
        self._outputs = matmul(values, kernel, self._forward_buffer.matrix(len(values), len(bias)))
        kernels.add_bias(self._outputs, bias, self._then_relu)
        return self._outputs

    def backward(self, gradients: Array) -> Array:
        kernel_grads, bias_grads = self._grads
        kernels.bias_backward(gradients, self._outputs, bias_grads, self._then_relu)
        matmul(self._inputs.T, gradients, kernel_grads)
        return matmul(gradients, self._weights[0].T, self._backward_buffer.matrix(*self._inputs.shape))


class LayerNorm(Layer):
    def forward(self, values: Array, noise: Array | None) -> Array:
        gamma, beta = self._weights
        inverses, outputs = np.empty(len(values), np.float32), self._forward_buffer.matrix(*values.shape)
        kernels.layer_norm(values, gamma, beta, self._layer.epsilon, self._then_relu, inverses, outputs)
        self._saved = values, inverses, outputs
        return outputs

    def backward(self, gradients: Array) -> Array:
        kernels.layer_norm_backward(gradients, *self._saved, self._then_relu, self._weights[0], *self._grads)
        return gradients


class Dropout(Layer):
    """A row's mask follows from its noise alone, so it is the same in any batch and on any rank.

    It overwrites the outputs of a ReLU before it. That ReLU's gradient stays right, since a dropped value has none.
    """

    _column_bits: Array | None = None

    def forward(self, values: Array, noise: Array | None) -> Array:
        if noise is None:
            return values
        if self._column_bits is None:
            self._column_bits = hash_integers(np.arange(values.shape[1]), self._number).astype(np.uint32)
        self._bits = noise.astype(np.uint32), self._column_bits
        return self.backward(values)

    def backward(self, gradients: Array) -> Array:
        kernels.drop(gradients, *self._bits, self._layer.rate)
        return gradients


class UnitNorm(Layer):
    def forward(self, values: Array, noise: Array | None) -> Array:
        self._saved = values, np.empty(len(values), np.float32)
        kernels.unit_norm(values, self._layer.epsilon, self._saved[1])
        return values

    def backward(self, gradients: Array) -> Array:
        kernels.unit_norm_backward(gradients, *self._saved)
        return gradients


class SumFeatures(Layer):
    def forward(self, values: Array, noise: Array | None) -> Array:
        count = self._layer.count
        return np.asarray(values.reshape(len(values), count, values.shape[1] // count).sum(axis=1))

    def backward(self, gradients: Array) -> Array:
        return np.tile(gradients, self._layer.count)


class CrossNetwork(Layer):
    def __init__(self, layer: Any, views: Views, *, then_relu: bool, number: int) -> None:
        super().__init__(layer, views, then_relu=then_relu, number=number)
        self._stack = [(Dense(own, views, then_relu=False, number=number), Buffer()) for own in layer.stack]

    def forward(self, values: Array, noise: Array | None) -> Array:
        self._inputs, self._mapped = values, []
        for layer, buffer in self._stack:
            self._mapped.append(layer.forward(values, None))
            crossed = buffer.matrix(*values.shape)
            kernels.cross(self._inputs, self._mapped[-1], values, crossed)
            values = crossed
        return values

    def backward(self, gradients: Array) -> Array:
        if not self._stack:
            return gradients
        input_grads = self._backward_buffer.matrix(*gradients.shape)
        input_grads[:] = 0
        for (layer, _), mapped in zip(reversed(self._stack), reversed(self._mapped), strict=True):
            kernels.cross_backward(gradients, self._inputs, mapped, input_grads)
            gradients += layer.backward(mapped)
        gradients += input_grads
        return gradients


class MixtureOfExperts(Layer):
    def __init__(self, layer: Any, views: Views, *, then_relu: bool, number: int) -> None:
        super().__init__(layer, views, then_relu=then_relu, number=number)
        # Each dropout layer needs a number of its own, or the experts would drop the same units.
        stacks = [
            Stack(own.sequence, views, (n + 1) << 16) for n, own in enumerate([*layer.experts, *layer.heads])
        ]
        self._experts, self._heads = stacks[: len(layer.experts)], stacks[len(layer.experts) :]
        self._gates = [Dense(gate, views, then_relu=False, number=number) for gate in layer.gates]
        self._mixed = [Buffer() for _ in self._gates]

    def forward(self, values: Array, noise: Array | None) -> Array:
        self._outputs = [expert.forward(values, noise) for expert in self._experts]
        self._shares = [gate.forward(values, None) for gate in self._gates]
        mixed = [buffer.matrix(*self._outputs[0].shape) for buffer in self._mixed]
        for shares, own in zip(self._shares, mixed, strict=True):
            kernels.softmax(shares)
            for number, output in enumerate(self._outputs):
                kernels.add_share(output, shares, number, number > 0, own)
        inputs = mixed or self._outputs * len(self._heads)
        return np.hstack([head.forward(own, noise) for head, own in zip(self._heads, inputs, strict=True)])

    def backward(self, gradients: Array) -> Array:
        mixed_grads = [head.backward(gradients[:, n, None].copy()) for n, head in enumerate(self._heads)]
        if not self._gates:
            return self._experts[0].backward(_sum_in_place(mixed_grads))
        share_grads, input_grads = [np.empty_like(shares) for shares in self._shares], []
        for number, (expert, output) in enumerate(zip(self._experts, self._outputs, strict=True)):
            output_grads = self._backward_buffer.matrix(*output.shape)
            for task, grads in enumerate(mixed_grads):
                kernels.add_share(grads, self._shares[task], number, task > 0, output_grads)
                share_grads[task][:, number] = np.vecdot(grads, output)
            input_grads.append(expert.backward(output_grads))
        for gate, shares, grads in zip(self._gates, self._shares, share_grads, strict=True):
            input_grads.append(gate.backward(shares * (grads - np.vecdot(grads, shares)[:, None])))
        return _sum_in_place(input_grads)


def _sum_in_place(arrays: Sequence[Array]) -> Array:
    total, *others = arrays
    for other in others:
        total += other
    return total


LAYERS: dict[type, type[Layer]] = {
    keras.layers.Dense: Dense,
    keras.layers.LayerNormalization: LayerNorm,
    keras.layers.Dropout: Dropout,
    keras_layers.UnitNorm: UnitNorm,
    keras_layers.SumFeatures: SumFeatures,
    keras_layers.CrossNetwork: CrossNetwork,
    keras_layers.MixtureOfExperts: MixtureOfExperts,
}


class Stack:
    """Runs built Keras layers one after the other. A ReLU must follow a dense layer or a layer norm."""

    def __init__(self, layers: Sequence[Any], views: Views, first_number: int = 0) -> None:
        self._layers = [
            LAYERS[type(layer)](layer, views, then_relu=isinstance(after, keras.layers.ReLU), number=number)
            for number, (layer, after) in enumerate(zip_longest(layers, layers[1:]), first_number)
            if not isinstance(layer, keras.layers.ReLU)
        ]
        self.overwrites_inputs = not (self._layers and isinstance(self._layers[0], Dense | SumFeatures))

    def forward(self, values: Array, noise: Array | None) -> Array:
        for layer in self._layers:
            values = layer.forward(values, noise)
        return values

    def backward(self, gradients: Array) -> Array:
        for layer in reversed(self._layers):
            gradients = layer.backward(gradients)
        return gradients
