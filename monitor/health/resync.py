"""Brings ranks back in step whose weights differ only by rounding, as nondeterministic GPU kernels leave them."""

import numpy as np

from evenkeel.monitor.common.arrays import Arrays
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.state_check import LOCAL_PREFIX

# Last-bit errors of float32 reach this after about a million updates.
_MAX_ROUNDING = 1e-4
_VALUES_AT_ONCE = 1 << 22


def resync(arrays: Arrays, comm: Communicator) -> float | None:
    """Overwrite the arrays with rank 0's and return how far they were from them, unless that is too far. Collective."""
    difference = _largest_difference(arrays, comm)
    if difference > _MAX_ROUNDING:
        return None
    for array in _shared(arrays).values():
        comm.broadcast(array)
    return difference


def _largest_difference(arrays: Arrays, comm: Communicator) -> float:
    """Return how far any rank's value is from rank 0's, relative to the size of the values. Collective."""
    largest = 0.0
    for array in _shared(arrays).values():
        values = array.reshape(-1)
        for start in range(0, len(values), _VALUES_AT_ONCE):
            own = values[start : start + _VALUES_AT_ONCE]
            first = own.copy()
            comm.broadcast(first)
            if not np.array_equal(own, first):
                sizes = np.abs(first, dtype=np.float64)
                with np.errstate(all="ignore"):
                    gaps = np.abs(own.astype(np.float64) - first) / np.maximum(
                        sizes, max(sizes.mean(), 1e-30)
                    )
                largest = max(largest, float(np.nan_to_num(gaps, nan=np.inf).max()))
    return max(comm.all_gather_object(largest))


def _shared(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if not name.startswith(LOCAL_PREFIX)}
