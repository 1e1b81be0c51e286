"""Checks every value of the training state, and gives the checksums by which ranks compare theirs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evenkeel.monitor.common.arrays import Array, Arrays, checksum
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.distributed.table import Table, slots_name, weights_name
from evenkeel.monitor.health.faults import Fault, ranks_disagree

# Arrays so named may differ between ranks, as a script's batch-norm statistics do. Rank 0's are saved.
LOCAL_PREFIX = "local/"

_VALUES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class StateCheck:
    checksums: dict[str, str]
    nonfinite: list[str]
    """The names of the arrays that hold NaN or infinity."""

    def fault(self, comm: Communicator) -> Fault | None:
        """Return the fault if any rank's state is not finite, or the ranks' states differ. Collective."""
        shared = tuple(value for name, value in self.checksums.items() if not name.startswith(LOCAL_PREFIX))
        digests, nonfinite = zip(*comm.all_gather_object((shared, self.nonfinite)), strict=True)
        if ranks := tuple(rank for rank, names in enumerate(nonfinite) if names):
            what = f"holds values that are not finite in {nonfinite[ranks[0]][0]}"
            return Fault(kind="broken_weights", tensor="weights", what=what, ranks=ranks)
        return ranks_disagree(digests)


def check_state(arrays: Arrays) -> StateCheck:
    checksums = {name: checksum(array) for name, array in arrays.items()}
    return StateCheck(checksums, [name for name, array in arrays.items() if not _is_finite(array)])


def replicated(arrays: Arrays, tables: Sequence[Table]) -> Arrays:
    """Return the arrays without the shards of tables, which differ between ranks."""
    shards = {
        name(own.name) for own in tables if own.placement.is_sharded for name in (weights_name, slots_name)
    }
    return {name: array for name, array in arrays.items() if name not in shards}


def _is_finite(array: Array) -> bool:
    values = array.reshape(-1)
    starts = range(0, len(values), _VALUES_AT_ONCE)
    return all(np.isfinite(values[start : start + _VALUES_AT_ONCE]).all() for start in starts)
