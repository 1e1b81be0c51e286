"""Starts a trainer from the parent's weights and slots, which rank 0 reads from the run's own folder."""

import math
from collections.abc import Iterator

import numpy as np

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.features import UNKNOWN_ROW
from evenkeel.jobs.data.preprocessing.fitted_features import FittedFeatures
from evenkeel.monitor.checkpoints import format as checkpoint_format
from evenkeel.monitor.checkpoints.parent import ParentFiles
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import list_rows
from evenkeel.monitor.common.rank_status import RankStatus
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import Communicator, from_rank_zero

_DENSE_WEIGHTS, _DENSE_SLOTS = "weights/dense/", "slots/dense/"


class WarmStart:
    """Gives a trainer its parent's weights in place of fresh ones. All methods are collective."""

    def __init__(
        self, folder: RunFolder, features: FittedFeatures, comm: Communicator, status: RankStatus
    ) -> None:
        self._parent_files, self._features, self._comm, self._status = (
            ParentFiles(folder),
            features,
            comm,
            status,
        )
        parent = from_rank_zero(comm, self._parent_files.parent)
        if parent is None:
            raise InputError(f"{self._parent_files.path} is gone. Start a new run with another --run-dir.")
        self.parent = parent

    def load_into(self, arrays: Arrays, *, new_ids_are_unknown: bool) -> None:
        """Overwrite fresh `arrays`. New ids, also in reused rows, keep their fresh rows or get the unknown id's."""
        with self._status.in_phase("saving"):
            from_rank_zero(self._comm, lambda: self._copy_into(arrays, new_ids_are_unknown))
            for array in arrays.values():
                self._comm.broadcast(array)

    def _copy_into(self, arrays: Arrays, new_ids_are_unknown: bool) -> None:
        try:
            stored = checkpoint_format.read_mapped(self._parent_files.checkpoint)
        except checkpoint_format.DamagedCheckpoint as error:
            raise InputError(
                f"This run needs the weights of its parent {self.parent.run}, and its copy of them in "
                f"{self._parent_files.checkpoint} is damaged: {error}. Start a new run with another --run-dir."
            ) from None
        if mismatches := list(_mismatches(stored, arrays, self._growth())):
            heading = f"train.init_from: the model of {self.parent.run} does not fit this one:"
            raise InputError("\n".join([heading, *list_rows(mismatches), "Undo that, or start without it."]))
        old, new = _by_variable(stored), _by_variable(arrays)
        for name, array in new.items():
            kind, _, table = name.partition("/table/")
            is_table = kind in ("weights", "slots")
            evicted = (..., self._features.fresh_rows(table), slice(None)) if is_table else None
            fresh = array[evicted] if evicted else None
            array[tuple(map(slice, old[name].shape))] = old[name]
            if evicted:
                array[evicted] = array[UNKNOWN_ROW] if new_ids_are_unknown and kind == "weights" else fresh
            if new_ids_are_unknown and name.startswith("weights/"):
                _fill_with_unknown(array, old[name].shape)

    def _growth(self) -> set[tuple[int, int]]:
        """Return the size of each vocabulary, in the parent and here."""
        before = StoredFeatures(self._parent_files.features).layout.features
        return {
            (before[name].vocabulary_size or 0, feature.vocabulary_size)
            for name, feature in self._features.layout.features.items()
            if feature.vocabulary_size
        }


def _mismatches(stored: Arrays, arrays: Arrays, growth: set[tuple[int, int]]) -> Iterator[str]:
    """Yield the weights whose shapes differ. An axis may grow with a vocabulary, as in a model's own embedding."""
    for name in {**stored, **arrays}:
        if not name.startswith("weights/"):
            continue
        old, new = (list(own[name].shape) if name in own else None for own in (stored, arrays))
        if (
            old is None
            or new is None
            or len(old) != len(new)
            or any(a != b and (a, b) not in growth for a, b in zip(old, new, strict=True))
        ):
            there, here = ("absent" if shape is None else shape for shape in (old, new))
            yield f"{name.split('/', 2)[-1]} is {there} there and {here} here"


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


def _fill_with_unknown(array: Array, old_shape: tuple[int, ...]) -> None:
    for axis, size in enumerate(old_shape):
        if size < array.shape[axis]:
            rows = np.moveaxis(array, axis, 0)
            rows[size:] = rows[UNKNOWN_ROW]
