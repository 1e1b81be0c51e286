"""Starts a trainer from the parent's weights and slots, which rank 0 reads from the run's own folder."""

import math
from collections.abc import Iterator

import numpy as np

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.features import UNKNOWN_ROW
from evenkeel.jobs.evaluation.evaluator import evaluate
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.monitor.checkpoints import format as checkpoint_format
from evenkeel.monitor.checkpoints.parent import Inheritance
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import list_rows
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import from_rank_zero
from evenkeel.monitor.journal.events import Scores

_DENSE_WEIGHTS, _DENSE_SLOTS = "weights/dense/", "slots/dense/"


class WarmStart:
    """Makes every `reset` of the trainer a return to the parent. All methods are collective."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self._trainer, self._inheritance = trainer, Inheritance(folder)
        self._new_ids_are_unknown = False
        parent = from_rank_zero(trainer.comm, self._inheritance.parent)
        if parent is None:
            raise InputError(f"{self._inheritance.path} is gone. Start a new run with another --run-dir.")
        self._parent = parent
        trainer.prime, trainer.earlier_steps = self._prime, parent.updates

    def parents_scores(self) -> dict[str, Scores]:
        """On this run's validation rows. Leaves the trainer in need of a `reset` or a `restore`."""
        trainer, self._new_ids_are_unknown = self._trainer, True
        trainer.reset()
        self._new_ids_are_unknown = False
        reports = {name: evaluate(trainer, rows) for name, rows in trainer.data.validation.items()}
        return {
            name: dict.fromkeys(report.values) if report.fault else report.values
            for name, report in reports.items()
        }

    def _prime(self, arrays: Arrays) -> None:
        from_rank_zero(self._trainer.comm, lambda: self._copy_into(arrays))
        for array in arrays.values():
            self._trainer.comm.broadcast(array)

    def _copy_into(self, arrays: Arrays) -> None:
        try:
            stored = checkpoint_format.read_mapped(self._inheritance.checkpoint)
        except checkpoint_format.DamagedCheckpoint as error:
            raise InputError(
                f"This run needs the weights of its parent {self._parent.run}, and its copy of them in "
                f"{self._inheritance.checkpoint} is damaged: {error}. Start a new run with another --run-dir."
            ) from None
        if misfits := list(_misfits(stored, arrays, self._growth())):
            heading = f"train.init_from: the model of {self._parent.run} does not fit this one:"
            raise InputError("\n".join([heading, *list_rows(misfits), "Undo that, or start without it."]))
        old, new = _by_variable(stored), _by_variable(arrays)
        for name, array in new.items():
            array[tuple(map(slice, old[name].shape))] = old[name]
            if self._new_ids_are_unknown and name.startswith("weights/"):
                _fill_with_unknown(array, old[name].shape)

    def _growth(self) -> set[tuple[int, int]]:
        """The size of each vocabulary, in the parent and here."""
        before = StoredFeatures(self._inheritance.features).layout.features
        return {
            (before[name].vocabulary_size or 0, feature.vocabulary_size)
            for name, feature in self._trainer.data.layout.features.items()
            if feature.vocabulary_size
        }


def _misfits(stored: Arrays, arrays: Arrays, growth: set[tuple[int, int]]) -> Iterator[str]:
    """An axis may be longer only as a vocabulary is: a model may keep its own embeddings among its weights."""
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
    """Views. The slots of the dense weights lie end to end, so they are cut apart for each to grow alone."""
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
