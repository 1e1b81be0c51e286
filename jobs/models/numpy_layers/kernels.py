"""The loops of the layers. They may reorder sums, and assume nothing about NaN or infinity."""

import numpy as np

from evenkeel.jobs.kernels import kernel, reordering_kernel
from evenkeel.jobs.models.numpy_layers.loss_kernels import LEAST_EXPONENT
from evenkeel.monitor.common.arrays import Array

_ZERO, _ONE = np.float32(0), np.float32(1)


@kernel
def _floor(then_relu: bool) -> np.float32:
    return _ZERO if then_relu else np.float32(-np.inf)


@kernel
def add_bias(values: Array, bias: Array, then_relu: bool) -> None:
    floor = _floor(then_relu)
    for row in range(len(values)):
        for column in range(len(bias)):
            value = values[row, column] + bias[column]
            # Not max(), which may drop a NaN.
            values[row, column] = floor if value < floor else value


@kernel
def _relu_backward(gradients: Array, outputs: Array) -> None:
    for column in range(len(gradients)):
        gradients[column] *= np.float32(outputs[column] > 0)


@kernel
def bias_backward(gradients: Array, outputs: Array, bias_grads: Array, had_relu: bool) -> None:
    bias_grads[:] = 0
    for row in range(len(outputs)):
        own = gradients[row]
        if had_relu:
            _relu_backward(own, outputs[row])
        for column in range(len(own)):
            bias_grads[column] += own[column]


@reordering_kernel
def layer_norm(
    values: Array, gamma: Array, beta: Array, epsilon: float, then_relu: bool, inverses: Array, out: Array
) -> None:
    """Standardise each row of `values` in place, and keep one over its standard deviation in `inverses`."""
    floor, share = _floor(then_relu), _ONE / np.float32(len(gamma))
    for row in range(len(values)):
        own, target, mean, variance = values[row], out[row], _ZERO, _ZERO
        for column in range(len(own)):
            mean += own[column]
        mean *= share
        for column in range(len(own)):
            own[column] -= mean
            variance += own[column] * own[column]
        # A variance that overflows would give zeros, and hide the row that caused it.
        inverse = _ONE / np.sqrt(variance * share + np.float32(epsilon))
        inverses[row] = inverse = inverse if inverse > 0 else np.float32(np.nan)
        for column in range(len(own)):
            own[column] *= inverse
        for column in range(len(own)):
            value = own[column] * gamma[column] + beta[column]
            target[column] = floor if value < floor else value


@reordering_kernel
def layer_norm_backward(
    gradients: Array,
    standardised: Array,
    inverses: Array,
    outputs: Array,
    had_relu: bool,
    gamma: Array,
    gamma_grads: Array,
    beta_grads: Array,
) -> None:
    """Turn the outputs' gradients into the inputs', in place."""
    share = _ONE / np.float32(len(gamma))
    gamma_grads[:], beta_grads[:] = 0, 0
    for row in range(len(gradients)):
        own, inputs, mean, slope, inverse = gradients[row], standardised[row], _ZERO, _ZERO, inverses[row]
        if had_relu:
            _relu_backward(own, outputs[row])
        for column in range(len(own)):
            beta_grads[column] += own[column]
        for column in range(len(own)):
            gamma_grads[column] += own[column] * inputs[column]
        for column in range(len(own)):
            scaled = own[column] * gamma[column]
            mean += scaled
            slope += scaled * inputs[column]
        mean, slope = mean * share, slope * share
        for column in range(len(own)):
            own[column] = (own[column] * gamma[column] - mean - slope * inputs[column]) * inverse


@kernel
def _mix(bits: np.uint32) -> np.uint32:
    """MurmurHash3's finaliser. Numba widens each result to 64 bits, which would halve the vector's lanes."""
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@kernel
def drop(values: Array, row_bits: Array, column_bits: Array, rate: float) -> None:
    """Multiply each value in place by zero, or by what keeps the mean, as its row's and column's bits decide."""
    threshold, kept = np.uint32(rate * 2**32), np.float32(1 / (1 - rate))
    for row in range(len(values)):
        own, bits = values[row], row_bits[row]
        for column in range(len(own)):
            # A product, so that a NaN survives being dropped.
            own[column] *= kept if _mix(np.uint32(bits ^ column_bits[column])) >= threshold else _ZERO


@reordering_kernel
def unit_norm(values: Array, epsilon: float, inverses: Array) -> None:
    """Divide each row by its norm, in place, and keep one over that in `inverses`."""
    for row in range(len(values)):
        own, squares = values[row], _ZERO
        for column in range(len(own)):
            squares += own[column] * own[column]
        inverses[row] = inverse = _ONE / np.sqrt(squares + np.float32(epsilon))
        for column in range(len(own)):
            own[column] *= inverse


@reordering_kernel
def unit_norm_backward(gradients: Array, outputs: Array, inverses: Array) -> None:
    for row in range(len(gradients)):
        own, unit, along, inverse = gradients[row], outputs[row], _ZERO, inverses[row]
        for column in range(len(own)):
            along += own[column] * unit[column]
        for column in range(len(own)):
            own[column] = (own[column] - along * unit[column]) * inverse


@kernel
def cross(inputs: Array, mapped: Array, values: Array, out: Array) -> None:
    for row in range(len(out)):
        for column in range(out.shape[1]):
            out[row, column] = inputs[row, column] * mapped[row, column] + values[row, column]


@kernel
def cross_backward(gradients: Array, inputs: Array, mapped: Array, input_grads: Array) -> None:
    """Add to the gradients of the inputs, and replace `mapped` by its gradients."""
    for row in range(len(mapped)):
        own, target = gradients[row], mapped[row]
        for column in range(len(own)):
            input_grads[row, column] += own[column] * target[column]
        for column in range(len(own)):
            target[column] = own[column] * inputs[row, column]


@kernel
def softmax(values: Array) -> None:
    """Replace each row by its softmax. A row with a NaN becomes all NaN, through its sum."""
    for row in range(len(values)):
        own, highest, total = values[row], values[row, 0], _ZERO
        for column in range(len(own)):
            highest = max(highest, own[column])
        for column in range(len(own)):
            exponent = own[column] - highest
            own[column] = _ZERO if exponent < LEAST_EXPONENT else np.exp(exponent)
            total += own[column]
        for column in range(len(own)):
            own[column] /= total


@kernel
def add_share(values: Array, shares: Array, number: int, is_added: bool, out: Array) -> None:
    """Multiply each row by its share in column `number`, and add that to `out` or put it there."""
    for row in range(len(values)):
        own, target, share = values[row], out[row], shares[row, number]
        if is_added:
            for column in range(len(own)):
                target[column] += share * own[column]
        else:
            for column in range(len(own)):
                target[column] = share * own[column]
