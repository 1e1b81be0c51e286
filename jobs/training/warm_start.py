"""Starts a trainer from the parent's weights and slots, which rank 0 reads from the run's own folder."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.features import UNKNOWN_ROW
from evenkeel.jobs.data.preprocessing.fitted_features import FittedFeatures
from evenkeel.jobs.embeddings.blocks import block_rows, scatter_rows
from evenkeel.monitor.checkpoints.format import DamagedCheckpoint
from evenkeel.monitor.checkpoints.parent import ParentFiles
from evenkeel.monitor.checkpoints.stored import StoredCheckpoint
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import list_rows
from evenkeel.monitor.common.rank_status import RankStatus
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import Communicator, from_rank_zero
from evenkeel.monitor.distributed.table import Table, slots_name, weights_name

T = TypeVar("T")
_Shapes = dict[str, list[int]]

_DENSE_WEIGHTS, _DENSE_SLOTS = "weights/dense/", "slots/dense/"


class WarmStart:
    """Gives a trainer its parent's weights in place of fresh ones. All methods are collective."""

    def __init__(
        self, folder: RunFolder, features: FittedFeatures, comm: Communicator, status: RankStatus
    ) -> None:
        self._parent_files, self._features = ParentFiles(folder), features
        self._comm, self._status = comm, status
        parent = from_rank_zero(comm, self._parent_files.parent)
        if parent is None:
            raise InputError(f"{self._parent_files.path} is gone. Start a new run with another --run-dir.")
        self.parent = parent
        before = from_rank_zero(comm, lambda: StoredFeatures(self._parent_files.features).layout)
        layout = features.layout
        self.new_features = [name for name in layout.features if name not in before.features]
        self.new_tasks = [name for name in layout.tasks if name not in before.tasks]
        if not before.tasks and features.label_encoder.task:
            # The parent's one output becomes the first task.
            self.new_tasks = self.new_tasks[1:]
        self.new_weights: list[str] = []
        """The dense weights that the parent lacks, once they have been loaded."""
        self._growth = {
            (before.features[name].vocabulary_size or 0, feature.vocabulary_size)
            for name, feature in layout.features.items()
            if feature.vocabulary_size and name in before.features
        }
        """The size of each vocabulary, in the parent and here."""

    def load_into(self, arrays: Arrays, tables: Sequence[Table], *, new_ids_are_unknown: bool) -> None:
        """Overwrite the fresh state. New ids keep their fresh rows, or else get that of the unknown id."""
        in_tables = {name(table.name) for table in tables for name in (weights_name, slots_name)}
        dense = {name: array for name, array in arrays.items() if name not in in_tables}
        with self._status.in_phase("saving"):
            sizes, self.new_weights = self._read(lambda: self._copy_dense(dense, tables, new_ids_are_unknown))
            for array in dense.values():
                self._comm.broadcast(array)
            for table in tables:
                if table.name in sizes:
                    self._copy_table(table, sizes[table.name], new_ids_are_unknown)

    @cached_property
    def _stored(self) -> StoredCheckpoint:
        """The parent's checkpoint, which only rank 0 may open."""
        return StoredCheckpoint(self._parent_files.checkpoint)

    def _read(self, work: Callable[[], T]) -> T:
        """Read from the parent's checkpoint on rank 0, and give every rank the result."""

        def checked() -> T:
            try:
                return work()
            except DamagedCheckpoint as error:
                raise InputError(
                    f"This run needs the weights of its parent {self.parent.run}, and its copy of them in "
                    f"{self._parent_files.checkpoint} is damaged: {error}. The parent's own files may share the "
                    "damage. Restore the parent from a backup or choose another, and start a new run with "
                    "another --run-dir."
                ) from None

        return from_rank_zero(self._comm, checked)

    def _copy_dense(
        self, dense: Arrays, tables: Sequence[Table], new_ids_are_unknown: bool
    ) -> tuple[dict[str, int], list[str]]:
        """Check that the parent's model fits, and copy all but its tables.

        Return the number of rows of each of its tables, and the dense weights that it lacks.
        """
        stored, shapes = self._stored.shapes, {name: list(array.shape) for name, array in dense.items()}
        shapes |= {weights_name(own.name): [own.placement.rows, own.weights.shape[1]] for own in tables}
        if mismatches := list(self._mismatches(stored, shapes)):
            heading = f"train.init_from: the model of {self.parent.run} does not fit this one:"
            raise InputError("\n".join([heading, *list_rows(mismatches), "Undo that, or start without it."]))
        old, new = _by_variable(self._stored.dense()), _by_variable(dense)
        for name in old:
            array, shape = new[name], old[name].shape
            is_vocabulary = [sizes in self._growth for sizes in zip(shape, array.shape, strict=True)]
            if name.startswith("weights/") and array.ndim >= 2 and not is_vocabulary[-2]:
                # These rows of a kernel read the new features, which must have no effect yet.
                array[..., shape[-2] :, :] = 0
            array[tuple(map(slice, shape))] = old[name]
            if new_ids_are_unknown and name.startswith("weights/"):
                for axis in np.flatnonzero(is_vocabulary):
                    rows = np.moveaxis(array, axis, 0)
                    rows[shape[axis] :] = rows[UNKNOWN_ROW]
        names = {own.name: weights_name(own.name) for own in tables}
        sizes = {table: stored[name][0] for table, name in names.items() if name in stored}
        return sizes, [name for name in new if name.startswith("weights/") and name not in old]

    def _mismatches(self, stored: _Shapes, shapes: _Shapes) -> Iterator[str]:
        """Yield the weights that do not fit. New features and tasks may bring their own, and features widen others."""
        for name in (name for name in {**stored, **shapes} if name.startswith("weights/")):
            old, new = stored.get(name), shapes.get(name)
            if old is None:
                fits = bool(self.new_features or self.new_tasks)
            else:
                fits = (
                    new is not None
                    and len(old) == len(new)
                    and all(
                        a == b or (a, b) in self._growth or (a < b and self.new_features)
                        for a, b in zip(old, new, strict=True)
                    )
                )
            if not fits:
                there, here = ("absent" if shape is None else shape for shape in (old, new))
                yield f"{name.split('/', 2)[-1]} is {there} there and {here} here"

    def _copy_table(self, table: Table, inherited: int, new_ids_are_unknown: bool) -> None:
        """Copy the parent's first `inherited` rows, except those whose ids this run has evicted."""
        placement, evicted = table.placement, self._features.fresh_rows(table.name)
        evicted = placement.to_local(evicted[placement.owner(evicted) == placement.rank])
        size = block_rows(table.width)
        for start in range(0, inherited, size):
            rows = range(start, min(start + size, inherited))
            span = placement.local_range(rows.start, rows.stop)
            fresh = evicted[slice(*np.searchsorted(evicted, (span.start, span.stop)))]
            kept = table.read(fresh)
            table.write(np.arange(span.start, span.stop), self._receive(table, rows))
            table.write(fresh, kept)
        if new_ids_are_unknown:
            unknown = self._read(lambda: self._stored.table(table.name).weights(np.array([UNKNOWN_ROW])))
            table.weights[placement.local_range(inherited, placement.rows)] = unknown
            table.weights[evicted] = unknown

    def _receive(self, table: Table, rows: range) -> Array:
        """Return the parent's weights and slots for those of the rows that this rank holds."""
        has_all = self._comm.rank == 0 or not table.placement.is_sharded
        values = np.empty((len(rows) if has_all else 0, table.width), np.float32)
        self._read(
            lambda: np.copyto(values, self._stored.table(table.name).read(np.arange(rows.start, rows.stop)))
        )
        if table.placement.is_sharded:
            return scatter_rows(table.placement, rows.start, values, self._comm)
        self._comm.broadcast(values)
        return values


def _by_variable(arrays: Arrays) -> Arrays:
    """Return a view of each variable. The dense weights' slots lie end to end, and are split so that each can grow."""
    views = {name: array for name, array in arrays.items() if not name.startswith(_DENSE_SLOTS)}
    starts = {"matrices": 0, "vectors": 0}
    for name, array in arrays.items():
        if name.startswith(_DENSE_WEIGHTS):
            group = "matrices" if array.ndim >= 2 else "vectors"
            slots, start = arrays[_DENSE_SLOTS + group], starts[group]
            starts[group] += math.prod(array.shape)
            for number, slot in enumerate(slots):
                views[f"slot {number} of {name}"] = slot[0, start : starts[group]].reshape(array.shape)
    return views
