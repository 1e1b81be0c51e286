"""The loops of losses that score rows against negatives."""

import numpy as np

from evenkeel.jobs.kernels import kernel
from evenkeel.monitor.common.arrays import Array

# The log weight of a negative that does not count. It is finite, so that a row without any has a loss of zero.
MASKED = -1e30
# Lower exponents give denormal numbers in the products that follow, which are a hundred times slower.
LEAST_EXPONENT = np.float32(-60)


@kernel
def add_rows(sums: Array, positions: Array, values: Array, factors: Array) -> None:
    """Add each row of `values`, times its factor, to the row of `sums` at its position."""
    for row in range(len(values)):
        source, target, factor = values[row], sums[positions[row]], factors[row]
        for column in range(len(source)):
            target[column] += factor * source[column]


@kernel
def fill_log_weights(
    own: Array, row_groups: Array, positions: Array, groups: Array, log_q: Array, out: Array
) -> None:
    """Write the logQ correction, and mask accidental hits and the negatives of other groups.

    A negative whose group is below zero counts for every row.
    """
    for row in range(len(own)):
        item, group, target = own[row], row_groups[row], out[row]
        for n in range(len(positions)):
            is_valid = (positions[n] != item) & ((groups[n] == group) | (groups[n] < 0))
            weight = -log_q[n]
            target[n] = weight if is_valid else np.float32(MASKED)


@kernel
def shift_exponents(values: Array, highest: Array) -> None:
    for row in range(len(values)):
        own, shift = values[row], highest[row]
        for column in range(len(own)):
            value = own[column] - shift
            # Not max(), which may drop a NaN.
            own[column] = LEAST_EXPONENT if value < LEAST_EXPONENT else value
