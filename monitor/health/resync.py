"""Brings ranks back in step whose weights differ only by rounding, as nondeterministic GPU kernels leave them."""

from collections.abc import Sequence

import numpy as np

from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.distributed.table import Table
from evenkeel.monitor.health.state_check import LOCAL_PREFIX

# Last-bit errors of float32 reach this after about a million updates.
_MAX_ROUNDING = 1e-4
_VALUES_AT_ONCE = 1 << 22


def resync(arrays: Arrays, tables: Sequence[Table], comm: Communicator) -> float | None:
    """Overwrite the replicated arrays with rank 0's, and return how far they were from them. Collective.

    If that is too far for rounding, change nothing and return None. `tables` are those whose rows have checksums.
    """
    sharded = {name for table in tables if table.placement.is_sharded for name in table.shapes()}
    replicated = [
        array for name, array in arrays.items() if name not in sharded and not name.startswith(LOCAL_PREFIX)
    ]
    difference = _largest_difference(replicated, comm)
    if difference > _MAX_ROUNDING:
        return None
    for array in replicated:
        comm.broadcast(array)
    for table in tables:
        if comm.rank and not table.placement.is_sharded:
            table.compute_checksums()
    return difference


def _largest_difference(arrays: list[Array], comm: Communicator) -> float:
    """Return how far any rank's value is from rank 0's, relative to the size of the values. Collective."""
    largest = 0.0
    for array in arrays:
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
