"""The inner loops of the optimizers, and the gradient norm for clipping."""

import numpy as np

from evenkeel.jobs.kernels import AHEAD, kernel, prefetch_row
from evenkeel.monitor.common.arrays import Array

_LANES = 32
_ZERO, _ONE = np.float32(0), np.float32(1)
# Arithmetic on denormal numbers is a hundred times slower, and a decaying moment would linger among them.
_TINY = np.float32(1e-30)


@kernel
def sum_of_squares(values: Array) -> float:
    """Sum the squares in a fixed order. BLAS is faster, but its last bits depend on the processor."""
    lanes = np.zeros(_LANES, np.float32)
    whole = len(values) // _LANES
    blocks = values[: whole * _LANES].reshape(whole, _LANES)
    for block in range(whole):
        for lane in range(_LANES):
            lanes[lane] += blocks[block, lane] * blocks[block, lane]
    for value in values[whole * _LANES :]:
        lanes[0] += value * value
    return float(lanes.sum())


@kernel
def _fetch_ahead(weights: Array, slots: Array, rows: Array, at: int) -> None:
    if at + AHEAD < len(rows):
        prefetch_row(np.intp(weights.ctypes.data), rows[at + AHEAD], weights.shape[1])
        for slot in range(len(slots)):
            prefetch_row(np.intp(slots.ctypes.data), slot * len(weights) + rows[at + AHEAD], slots.shape[2])


# Each rule updates the given rows and returns how many values it left not finite. `numbers` holds the
# gradients' scale, the learning rate, the factor that decay leaves, epsilon, beta 1 and beta 2.


@kernel
def sgd(weights: Array, slots: Array, rows: Array, gradients: Array, numbers: Array) -> int:
    step, kept = numbers[0] * numbers[1], numbers[2]
    nonfinite = 0
    for at in range(len(rows)):
        _fetch_ahead(weights, slots, rows, at)
        own, gradient = weights[rows[at]], gradients[at]
        for d in range(len(own)):
            weight = kept * own[d] - step * gradient[d]
            own[d] = weight
            nonfinite += weight - weight != _ZERO
    return nonfinite


@kernel
def adagrad(weights: Array, slots: Array, rows: Array, gradients: Array, numbers: Array) -> int:
    scale, rate, kept, epsilon = numbers[0], numbers[1], numbers[2], numbers[3]
    nonfinite = 0
    for at in range(len(rows)):
        _fetch_ahead(weights, slots, rows, at)
        own, squares, gradient = weights[rows[at]], slots[0, rows[at]], gradients[at]
        for d in range(len(own)):
            g = scale * gradient[d]
            square = squares[d] + g * g
            weight = kept * own[d] - rate * g / (np.sqrt(square) + epsilon)
            own[d], squares[d] = weight, square
            nonfinite += (weight - weight) + (square - square) != _ZERO
    return nonfinite


@kernel
def rowwise_adagrad(weights: Array, slots: Array, rows: Array, gradients: Array, numbers: Array) -> int:
    """Adagrad with one sum a row, which grows by the mean of the row's squared gradients."""
    scale, rate, kept, epsilon = numbers[0], numbers[1], numbers[2], numbers[3]
    nonfinite = 0
    for at in range(len(rows)):
        _fetch_ahead(weights, slots, rows, at)
        own, gradient = weights[rows[at]], gradients[at]
        total = _ZERO
        for d in range(len(own)):
            g = scale * gradient[d]
            total += g * g
        square = slots[0, rows[at], 0] + total / np.float32(len(own))
        slots[0, rows[at], 0] = square
        nonfinite += square - square != _ZERO
        step = rate / (np.sqrt(square) + epsilon)
        for d in range(len(own)):
            weight = kept * own[d] - step * (scale * gradient[d])
            own[d] = weight
            nonfinite += weight - weight != _ZERO
    return nonfinite


@kernel
def adam(weights: Array, slots: Array, rows: Array, gradients: Array, numbers: Array) -> int:
    scale, rate, kept, epsilon, beta_1, beta_2 = (
        numbers[0],
        numbers[1],
        numbers[2],
        numbers[3],
        numbers[4],
        numbers[5],
    )
    nonfinite = 0
    for at in range(len(rows)):
        _fetch_ahead(weights, slots, rows, at)
        own, means, squares, gradient = (
            weights[rows[at]],
            slots[0, rows[at]],
            slots[1, rows[at]],
            gradients[at],
        )
        for d in range(len(own)):
            g = scale * gradient[d]
            mean = beta_1 * means[d] + (_ONE - beta_1) * g
            square = beta_2 * squares[d] + (_ONE - beta_2) * g * g
            mean = _ZERO if abs(mean) < _TINY else mean
            square = _ZERO if square < _TINY else square
            weight = kept * own[d] - rate * mean / (np.sqrt(square) + epsilon)
            own[d], means[d], squares[d] = weight, mean, square
            nonfinite += (weight - weight) + (square - square) != _ZERO
    return nonfinite
