"""The tables that are saved and restored row by row, with no second copy: which rows differ from which checkpoint."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from evenkeel.monitor.checkpoints.chain import Chain
from evenkeel.monitor.checkpoints.reader import CheckpointReader
from evenkeel.monitor.common.arrays import Arrays
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.distributed.table import Table, buffer_values, row_checksums
from evenkeel.monitor.health.table_check import check_table

_NEVER = np.iinfo(np.uint32).max


class TrackedTables:
    """A row that is not touched is the same in memory and in every checkpoint from its `since` step on."""

    def __init__(self, tables: Sequence[Table], comm: Communicator) -> None:
        self.tables, self._comm = tables, comm
        for table in tables:
            table.is_tracked = True
        self.shapes = {name: shape for table in tables for name, shape in table.shapes().items()}
        """The shapes of the tables' arrays, with all of their rows."""
        self._since = {table.name: np.full(len(table.touched), _NEVER, np.uint32) for table in tables}
        self._step: int | None = None
        self.buffer = np.empty(buffer_values(tables) if tables else 0, np.float32)
        """Holds the rows of a small save. It takes memory only as far as it is used, and reusing it is fast."""

    def __bool__(self) -> bool:
        return bool(self.tables)

    def others(self, arrays: Arrays) -> Arrays:
        """Return the arrays that belong to none of these tables."""
        return {name: array for name, array in arrays.items() if name not in self.shapes}

    def continues(self, chain: Chain) -> bool:
        """Return whether a save can be an increment of the chain. If so, the touched rows are those that it needs."""
        if chain.tables != self._since.keys():
            return False
        # The saves since the end of the chain have failed, so their rows are still to be written.
        for table in self.tables if self._step != chain.step else ():
            table.touched |= self._since[table.name] > chain.step
        return True

    def count_touched_values(self) -> int:
        """Return how many values this rank would write to an increment."""
        written = [table for table in self.tables if table.placement.is_sharded or self._comm.rank == 0]
        return sum(np.count_nonzero(table.touched) * table.width for table in written)

    def note_saved(self, step: int) -> None:
        """Record that the rows, as they are now, are those of the checkpoint of this step."""
        self._step = step
        for table in self.tables:
            np.copyto(self._since[table.name], np.uint32(step), where=table.touched)
            table.touched[:] = False

    def note_loaded(self, step: int) -> None:
        """Record that the run goes on from the checkpoint that `restore` has just read."""
        self._step = step
        for table in self.tables:
            np.minimum(self._since[table.name], np.uint32(step), out=self._since[table.name])
            table.touched[:] = False

    def touch_all(self) -> None:
        for table in self.tables:
            for block in table.blocks():
                table.touch(np.arange(block.start, block.stop))

    def touch_altered(self) -> None:
        """Touch the rows that something other than an update has changed, so that they are restored too."""
        for table in self.tables if self._step is not None else ():
            for local_rows in check_table(table).altered:
                table.touch(local_rows)

    def restore(self, folder: Path, step: int) -> None:
        """Read the rows that may differ from a checkpoint, and touch them. Collective."""
        reader = CheckpointReader(folder, self._comm)
        for table in self.tables:
            differs = table.touched | (self._since[table.name] > step)
            for local_rows, values in reader.pieces(table, table.pieces(differs)):
                table.touch(local_rows)
                table.write(local_rows, values)
                table.checksums[local_rows] = row_checksums(values)

    def match(self, folder: Path) -> bool:
        """Return whether a checkpoint holds every row as it is in memory. Collective."""
        reader, is_equal = CheckpointReader(folder, self._comm), True
        for table in self.tables:
            wanted = np.full_like(table.touched, table.placement.is_sharded or self._comm.rank == 0)
            for local_rows, values in reader.pieces(table, table.pieces(wanted)):
                is_equal &= np.array_equal(values, table.read(local_rows))
        return all(self._comm.all_gather_object(is_equal))
