"""The inner loops of a step, compiled by Numba.

None uses fast-math, which may delete a test for NaN. Sums run in a fixed order, so all ranks get the same bits.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from evenkeel.monitor.common.arrays import FLOATS_A_CACHE_LINE, Array

F = TypeVar("F", bound=Callable[..., Any])

MEAN, SUM, NONE, WEIGHTED_MEAN, WEIGHTED_SUM = range(5)
POOLINGS = {"mean": MEAN, "sum": SUM, "none": NONE}
WEIGHTED_POOLINGS = {"mean": WEIGHTED_MEAN, "sum": WEIGHTED_SUM}
FREE = -1

_LANES = 32
# Rows lie all over a large table, so each is asked for this many rows before it is needed.
AHEAD = 8
_ZERO, _ONE = np.float32(0), np.float32(1)
# Arithmetic on denormal numbers is a hundred times slower, and a decaying moment would linger among them.
_TINY = np.float32(1e-30)
_LEAST_PROBABILITY = np.float32(1e-7)


def kernel(function: F) -> F:
    return _compile(function, set())


def reordering_kernel(function: F) -> F:
    """Let sums run on vector lanes. Their last bits then depend on the processor, so no update may use this."""
    return _compile(function, {"reassoc", "contract"})


def non_allocating_kernel(function: F) -> F:
    """Leave out the reference counts of arrays, which cost more than a small function that takes one."""
    return _compile(function, set(), _nrt=False)


def _compile(function: F, fast_math: set[str], **options: Any) -> F:
    jit = numba.njit(nogil=True, error_model="numpy", forceinline=True, fastmath=fast_math, **options)
    compiled = jit(function)
    # Where neither the package nor the home folder can be written, each start compiles anew.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(F, compiled)


def _prefetch_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    address = builder.inttoptr(arguments[0], cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    # For reading, into every level of the cache, as data.
    builder.call(prefetch, [address, *map(cgutils.int32_t, (0, 3, 1))])


_prefetch = intrinsic(lambda context, address: (numba.void(numba.intp), _prefetch_code))


@non_allocating_kernel
def prefetch_bytes(array: Array, offset: int) -> None:
    """Ask for the cache line so many bytes into the array. An offset past its end does no harm."""
    _prefetch(np.intp(array.ctypes.data) + offset)


@kernel
def prefetch_row(start: np.intp, row: int, dim: int) -> None:
    """Ask for a row of the float32 matrix at the address `start`."""
    for column in range(0, dim, FLOATS_A_CACHE_LINE):
        _prefetch(start + 4 * (row * dim + column))


@kernel
def _pooling_factor(ids: Array, pooling: int) -> np.float32:
    present = 0
    for item in range(len(ids)):
        present += ids[item] != 0
    return _ONE / np.float32(present) if pooling == MEAN and present else _ONE


@kernel
def _weight(ids: Array, row: int, column: int) -> np.float64:
    """Return the weight whose bits are in this cell. In float64, no sum of weights overflows."""
    return np.float64(np.int32(ids[row, column]).view(np.float32))


@kernel
def _weight_divisor(ids: Array, row: int, first: int, width: int) -> np.float64:
    total = np.float64(0)
    for column in range(first, first + width):
        total += abs(_weight(ids, row, column))
    return total if total else np.float64(1)


@kernel
def look_up(table: Array, ids: Array, first: int, width: int, pooling: int, out: Array, column: int) -> None:
    """Add the embeddings of `ids[:, first : first + width]` into `out`, from `column` on. Id 0 is padding.

    A weighted pooling reads the next `width` columns as the bits of float32 weights.
    """
    dim, address = table.shape[1], np.intp(table.ctypes.data)
    for row in range(len(ids)):
        coming = min(row + 1 + AHEAD // width, len(ids) - 1)
        for item in range(width):
            prefetch_row(address, ids[coming, first + item], dim)
        own = ids[row, first : first + width]
        share = _pooling_factor(own, pooling)
        divisor = _weight_divisor(ids, row, first + width, width) if pooling == WEIGHTED_MEAN else 1.0
        for item in range(width):
            if own[item]:
                start = column + item * dim if pooling == NONE else column
                if pooling >= WEIGHTED_MEAN:
                    share = np.float32(_weight(ids, row, first + width + item) / divisor)
                source, target = table[own[item]], out[row, start : start + dim]
                for d in range(dim):
                    target[d] += share * source[d]


@kernel
def _find_slot(index: Array, rows: Array, key: int) -> int:
    """Return the slot of the hash table `index` that holds the position of `key` in `rows`, or else a free one."""
    mask = len(index) - 1
    slot = int(np.int64(key) * 0x9E3779B1 >> 15) & mask
    while index[slot] != FREE and rows[index[slot]] != key:
        slot = (slot + 1) & mask
    return slot


@kernel
def number_distinct(
    ids: Array, first: int, width: int, index: Array, rows: Array, count: int, numbered: Array
) -> int:
    """Append the new ids of `ids[:, first : first + width]` to the first `count` of `rows`. Returns the new count.

    The same cells of `numbered` get each id's position in `rows` plus one, and padding stays 0.
    """
    for row in range(len(ids)):
        for column in range(first, first + width):
            key = ids[row, column]
            if key:
                slot = _find_slot(index, rows, key)
                if index[slot] == FREE:
                    index[slot], rows[count] = count, key
                    count += 1
                numbered[row, column] = index[slot] + 1
    return count


@kernel
def accumulate(
    ids: Array,
    first: int,
    width: int,
    pooling: int,
    gradients: Array,
    column: int,
    index: Array,
    rows: Array,
    sums: Array,
    count: int,
) -> int:
    """The gradient of `look_up`, with duplicates merged into the first `count` of `rows` and `sums`.

    `index` is a hash table of positions in `rows`; its size is a power of two. Returns the new count.
    """
    dim = sums.shape[1]
    for row in range(len(ids)):
        own = ids[row, first : first + width]
        share = _pooling_factor(own, pooling)
        divisor = _weight_divisor(ids, row, first + width, width) if pooling == WEIGHTED_MEAN else 1.0
        for item in range(width):
            key = own[item]
            if not key:
                continue
            slot = _find_slot(index, rows, key)
            start = column + item * dim if pooling == NONE else column
            if pooling >= WEIGHTED_MEAN:
                share = np.float32(_weight(ids, row, first + width + item) / divisor)
            source = gradients[row, start : start + dim]
            if index[slot] == FREE:
                index[slot], rows[count] = count, key
                target = sums[count]
                count += 1
                for d in range(dim):
                    target[d] = share * source[d]
            else:
                target = sums[index[slot]]
                for d in range(dim):
                    target[d] += share * source[d]
    return count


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
def output_stats(outputs: Array, labels: Array, weights: Array) -> tuple[float, float, float, float, float]:
    """Return the counts of non-finite and out-of-range outputs, their deviation, and the total and positive weight."""
    nonfinite = outside = total = squares = weight = positives = 0.0
    for row in range(len(outputs)):
        output = np.float64(outputs[row])
        nonfinite += not np.isfinite(output)
        outside += output < 0 or output > 1
        total += output - outputs[0]
        squares += (output - outputs[0]) ** 2
        weight += weights[row]
        positives += weights[row] * labels[row]
    variance = squares / len(outputs) - (total / len(outputs)) ** 2
    return nonfinite, outside, np.sqrt(abs(variance)), weight, positives


@kernel
def expected_log_loss(outputs: Array, weights: Array, are_logits: bool) -> float:
    """The weighted sum of log losses to expect, if labels were drawn as the outputs say."""
    mean = 0.0
    for row in range(len(outputs)):
        output = outputs[row]
        if not are_logits:
            output = min(max(output, _LEAST_PROBABILITY), _ONE - _LEAST_PROBABILITY)
            output = np.log(output / (_ONE - output))
        margin = abs(output)
        odds = np.exp(-margin)
        miss = odds / (_ONE + odds)
        mean += weights[row] * (miss * margin + np.log(_ONE + odds))
    return mean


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
    broken = 0
    for at in range(len(rows)):
        _fetch_ahead(weights, slots, rows, at)
        own, gradient = weights[rows[at]], gradients[at]
        for d in range(len(own)):
            weight = kept * own[d] - step * gradient[d]
            own[d] = weight
            broken += weight - weight != _ZERO
    return broken


@kernel
def adagrad(weights: Array, slots: Array, rows: Array, gradients: Array, numbers: Array) -> int:
    scale, rate, kept, epsilon = numbers[0], numbers[1], numbers[2], numbers[3]
    broken = 0
    for at in range(len(rows)):
        _fetch_ahead(weights, slots, rows, at)
        own, squares, gradient = weights[rows[at]], slots[0, rows[at]], gradients[at]
        for d in range(len(own)):
            g = scale * gradient[d]
            square = squares[d] + g * g
            weight = kept * own[d] - rate * g / (np.sqrt(square) + epsilon)
            own[d], squares[d] = weight, square
            broken += (weight - weight) + (square - square) != _ZERO
    return broken


@kernel
def rowwise_adagrad(weights: Array, slots: Array, rows: Array, gradients: Array, numbers: Array) -> int:
    """Adagrad with one sum a row, which grows by the mean of the row's squared gradients."""
    scale, rate, kept, epsilon = numbers[0], numbers[1], numbers[2], numbers[3]
    broken = 0
    for at in range(len(rows)):
        _fetch_ahead(weights, slots, rows, at)
        own, gradient = weights[rows[at]], gradients[at]
        total = _ZERO
        for d in range(len(own)):
            g = scale * gradient[d]
            total += g * g
        square = slots[0, rows[at], 0] + total / np.float32(len(own))
        slots[0, rows[at], 0] = square
        broken += square - square != _ZERO
        step = rate / (np.sqrt(square) + epsilon)
        for d in range(len(own)):
            weight = kept * own[d] - step * (scale * gradient[d])
            own[d] = weight
            broken += weight - weight != _ZERO
    return broken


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
    broken = 0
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
            broken += (weight - weight) + (square - square) != _ZERO
    return broken
