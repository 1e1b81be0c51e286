"""A trainer that holds only the table rows which some batches read, so that one process can replay any job."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from evenkeel.jobs.data.features import PADDING_ROW, Layout
from evenkeel.jobs.embeddings.gradients import SparseGradient
from evenkeel.jobs.embeddings.tables import Embeddings
from evenkeel.jobs.models.batches import Batcher
from evenkeel.jobs.optim.optimizer import Optimizer
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.monitor.checkpoints.format import TRAIN_STATE_KEY
from evenkeel.monitor.checkpoints.stored import StoredCheckpoint
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator


class PartialEmbeddings(Embeddings):
    """Takes ids as whole tables do, as long as they occur in the batches of ids that it was made from."""

    def __init__(self, layout: Layout, optimizer: Optimizer, batches: Iterable[Array]) -> None:
        features = layout.features.values()
        self._columns = [(own.table, layout.columns[own.name]) for own in features if own.table and own.dim]
        found = {table: [np.array([PADDING_ROW])] for table, _ in self._columns}
        for ids in batches:
            for table, columns in self._columns:
                found[table].append(np.unique(ids[:, columns]))
        self.rows = {table: np.unique(np.concatenate(parts)) for table, parts in found.items()}
        """For each table, the sorted rows of the whole table that it holds."""
        shrunk = [
            replace(own, vocabulary_size=len(self.rows[own.table])) if own.table in self.rows else own
            for own in features
        ]
        super().__init__(Layout(shrunk), optimizer)

    def look_up(self, ids: Array) -> Array:
        return super().look_up(self._renumber(ids))

    def gradients(self, ids: Array, embedding_grads: Array) -> list[SparseGradient]:
        return super().gradients(self._renumber(ids), embedding_grads)

    def _renumber(self, ids: Array) -> Array:
        numbered = ids.copy()
        for table, columns in self._columns:
            numbered[:, columns] = np.searchsorted(self.rows[table], ids[:, columns])
        return numbered


class PartialTrainer(Trainer):
    embeddings: PartialEmbeddings

    def __init__(
        self, read_ids: Callable[[Batcher], Iterable[Array]], *arguments: Any, **options: Any
    ) -> None:
        """Build a `Trainer`. `read_ids` yields the ids of every batch that it is going to run."""
        self._read_ids = read_ids
        super().__init__(*arguments, **options)

    def load(self, stored: StoredCheckpoint) -> bool:
        """Restore a checkpoint. Return False, and change nothing, if it is of a model with other shapes."""
        arrays, tables = self.arrays(), self.embeddings.tables
        sizes = {own.table: own.vocabulary_size or 0 for own in self.data.layout.features.values()}
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        for table in tables:
            shapes |= {
                name: [*shape[:-2], sizes[table.name], shape[-1]] for name, shape in table.shapes().items()
            }
        if shapes != stored.shapes:
            return False
        for table in tables:
            rows = self.embeddings.rows[table.name]
            table.write(np.arange(len(rows)), stored.table(table.name).read(rows))
        self.restore(arrays | stored.dense(), stored.notes[TRAIN_STATE_KEY])
        return True

    def _build_embeddings(self, comm: Communicator, sharded: Collection[str]) -> Embeddings:
        return PartialEmbeddings(self.data.layout, self._optimizers.tables, self._read_ids(self.batcher))
