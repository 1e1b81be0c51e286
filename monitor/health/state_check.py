"""Checks every value of the training state, and gives the checksums by which ranks compare theirs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evenkeel.monitor.common.arrays import Array, Arrays, checksum
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.faults import Fault, ranks_disagree
from evenkeel.monitor.health.table_check import TableCheck

# Arrays so named may differ between ranks, as a script's batch-norm statistics do. Rank 0's are saved.
LOCAL_PREFIX = "local/"
# Local arrays so named may also hold NaN or infinity, as a mask or a running minimum does.
UNCHECKED_PREFIX = f"{LOCAL_PREFIX}unchecked/"

_VALUES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class StateCheck:
    checksums: dict[str, str]
    nonfinite: list[str]
    """The names of the arrays that hold NaN or infinity."""
    tables: Sequence[TableCheck] = ()

    def fault(self, comm: Communicator) -> Fault | None:
        """Return the fault if any rank's state is not finite or was altered, or if replicas differ. Collective."""
        replicated = (
            *(value for name, value in self.checksums.items() if not name.startswith(LOCAL_PREFIX)),
            *(check.digest for check in self.tables if not check.table.placement.is_sharded),
        )
        own_nonfinite = self.nonfinite + [own.describe(own.nonfinite) for own in self.tables if own.nonfinite]
        own_altered = [own.describe(own.altered) for own in self.tables if own.altered]
        digests, nonfinite, altered = zip(
            *comm.all_gather_object((replicated, own_nonfinite, own_altered)), strict=True
        )
        if ranks := tuple(rank for rank, places in enumerate(nonfinite) if places):
            what = f"holds values that are not finite in {nonfinite[ranks[0]][0]}"
            return Fault(kind="broken_weights", tensor="weights", what=what, ranks=ranks)
        if ranks := tuple(rank for rank, places in enumerate(altered) if places):
            what = f"holds values that changed between two updates in {altered[ranks[0]][0]}"
            return Fault(kind="broken_weights", tensor="weights", what=what, ranks=ranks, detector="drift")
        return ranks_disagree(digests)


def check_state(arrays: Arrays, tables: Sequence[TableCheck] = ()) -> StateCheck:
    """Check the arrays, except those of the tables, which have been checked row by row."""
    of_tables = {name for check in tables for name in check.table.shapes()}
    arrays = {name: array for name, array in arrays.items() if name not in of_tables}
    checksums = {name: checksum(array) for name, array in arrays.items()}
    checked = (name for name in arrays if not name.startswith(UNCHECKED_PREFIX))
    return StateCheck(checksums, [name for name in checked if not _is_finite(arrays[name])], tables)


def _is_finite(array: Array) -> bool:
    values = array.reshape(-1)
    starts = range(0, len(values), _VALUES_AT_ONCE)
    return all(np.isfinite(values[start : start + _VALUES_AT_ONCE]).all() for start in starts)
