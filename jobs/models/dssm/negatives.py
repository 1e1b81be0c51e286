"""Draws a step's negatives. They follow from the seed and the step, whatever the number of ranks."""

import numpy as np

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.order import hash_integers
from evenkeel.jobs.data.row_ids import find_positions, hash_features
from evenkeel.jobs.models.batches import NO_KEYS
from evenkeel.jobs.models.dssm.candidates import NegativeRows, count_candidates
from evenkeel.jobs.models.dssm.item_index import ABSENT
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

_SAMPLING_STREAM, _FILE_STREAM = 11, 12


class NegativeSampler:
    """Draws negatives, with no collective call. `quarantined` holds the sorted keys of rows that must not be read."""

    def __init__(self, spec: DssmSpec, data: Dataset) -> None:
        assert spec.negative_sampling
        self._spec, self._sampling, self._data = spec, spec.negative_sampling, data
        self._seed = data.order.split.seed
        self._candidates = count_candidates(data, list(spec.item))
        self._candidate_rows = int(self._candidates.counts.sum())
        self._step_rows = data.order.rows_in(1) if self._sampling.batch else 0
        self._negative_rows = (
            NegativeRows.from_dataset(data, spec.user_key_features) if self._sampling.file else None
        )
        if self._negative_rows is not None and not len(self._negative_rows.keys):
            raise InputError("model.negatives.file: no training row is negative. Use `batch` or `sampled`.")

    def most_shared(self, rows: int) -> int:
        """Return the most shared negatives that so many consecutive rows of a step have between them."""
        if size := self._sampling.group_size:
            return min(self._step_rows, rows + 2 * (size - 1)) + self._sampling.sampled
        return min(self._step_rows + self._sampling.sampled, len(self._candidates.ids))

    def count_groups(self, rows: int) -> int:
        size = self._sampling.group_size
        return max(1, -(-rows // size)) if size else 1

    def groups_at(self, positions: Array, step: int) -> Array:
        """Return the groups of the rows at these positions of a step. A step's groups differ by at most one row."""
        rows = self._data.order.rows_in(step)
        return np.asarray(positions * self.count_groups(rows) // rows)

    def step_keys(self, step: int, rank: int = 0, ranks: int = 1) -> Array:
        """Return the keys of a rank's rows in a step, or else of all its rows."""
        return self._data.order.shares(range(step, step + 1), rank, ranks)[0]

    def sampled_items(self, step: int, quarantined: Array) -> tuple[Array, Array]:
        """Return the sorted hashes of the step's distinct sampled items, and the key of a row that holds each."""
        if not self._sampling.sampled:
            return self._candidates.ids[:0], NO_KEYS
        draws = hash_integers(np.arange(self._sampling.sampled), self._seed, _SAMPLING_STREAM, step)
        picks = np.unique(draws % np.uint64(len(self._candidates.ids)))
        keys = np.asarray(self._candidates.keys[picks])
        is_usable = (find_positions(quarantined, keys) < 0) & (
            find_positions(self._data.train.masked_keys, keys) < 0
        )
        return np.asarray(self._candidates.ids[picks[is_usable]]), keys[is_usable]

    def file_negatives(self, step: int, rows: Rows, quarantined: Array) -> tuple[Rows, Array]:
        """Return the rows' distinct negatives from the file, and for each row their positions among those."""
        if self._negative_rows is None:
            return rows[:0], np.empty((len(rows), 0), np.int64)
        keys = self._file_negative_keys(self._negative_rows, step, rows)
        drawn = self.read(np.unique(keys[keys != ABSENT]), quarantined)
        return drawn, find_positions(drawn.keys, keys.ravel()).reshape(keys.shape)

    def read(self, keys: Array, quarantined: Array) -> Rows:
        return self._data.train.read(keys).without(self._data.train.masked_keys).without(quarantined)

    def log_q(self, hashes: Array) -> Array:
        """Return the log of each item's probability of being among a row's shared negatives, or 0 if that is off."""
        if not (self._spec.log_q and len(hashes)):
            return np.zeros(len(hashes), np.float32)
        positions = find_positions(self._candidates.ids, hashes)
        shares = np.where(positions < 0, 1, self._candidates.counts[positions]) / self._candidate_rows
        missed_by_sampling = (1 - 1 / len(self._candidates.ids)) ** self._sampling.sampled
        missed = (1 - shares) ** (self._step_rows / self.count_groups(self._step_rows)) * missed_by_sampling
        return np.asarray(np.log1p(-missed), np.float32)

    def _file_negative_keys(self, negative_rows: NegativeRows, step: int, rows: Rows) -> Array:
        """Return the keys of each row's negatives: consecutive negative rows of its user, from a random start."""
        users = hash_features(rows, self._data.layout, self._spec.user_key_features)
        first, count = negative_rows.spans(users)
        start = hash_integers(rows.keys, self._seed, _FILE_STREAM, step) >> np.uint64(2)
        nth = np.arange(self._sampling.file)
        positions = first[:, None] + (start.astype(np.int64)[:, None] + nth) % np.maximum(count, 1)[:, None]
        is_drawn = (nth < count[:, None]) & (rows.labels > 0)[:, None]
        return np.where(is_drawn, negative_rows.keys.take(positions, mode="clip"), ABSENT)
