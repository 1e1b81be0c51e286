"""Draws a step's negatives. They follow from the seed and the step, whatever the number of ranks."""

from collections.abc import Iterator

import numpy as np

from evenkeel.jobs.data.catalogue import find_positions, hash_features
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import PADDING_ROW, Rows
from evenkeel.jobs.data.order import hash_integers
from evenkeel.jobs.models.batches import NO_KEYS, Batch, Batcher, concat_rows, pad_rows
from evenkeel.jobs.models.dssm.candidates import NegativeRows, count_candidates
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

# The columns of a batch's context: a number that equal items share, and the log of its sampling probability.
ITEM, LOG_Q = 0, 1
ABSENT = -1

_SAMPLING_STREAM, _FILE_STREAM = 11, 12
_MAX_LOGITS = 1 << 28


class NegativesBatcher(Batcher):
    """A batch holds the rank's rows, then each row's negatives from the file, then the distinct shared items."""

    def __init__(self, spec: DssmSpec, data: Dataset, capacity: int) -> None:
        super().__init__(data, capacity)
        assert spec.negative_sampling
        self._spec, self._sampling = spec, spec.negative_sampling
        self._seed = data.order.split.seed
        self._candidates = count_candidates(data, list(spec.item))
        self._candidate_rows = int(self._candidates.counts.sum())
        self._step_rows = data.order.rows_in(1) if self._sampling.batch else 0
        self._slots = min(self._step_rows + self._sampling.sampled, len(self._candidates.ids))
        self._negative_rows = (
            NegativeRows.from_dataset(data, spec.user_key_features) if self._sampling.file else None
        )
        if self._negative_rows is not None and not len(self._negative_rows.keys):
            raise InputError("model.negatives.file: no training row is negative. Use `batch` or `sampled`.")
        if capacity * self._slots > _MAX_LOGITS:
            raise InputError(
                f"Each rank would score {capacity:,} rows against {self._slots:,} negatives, and the limit is "
                f"{_MAX_LOGITS:,} pairs. Lower train.batch_size, or use more ranks."
            )

    def batch(self, step: int, rows: Rows, quarantined: Array) -> Batch:
        rank_rows = pad_rows(rows, self.capacity)
        in_step = self._step_keys(step) if self._sampling.batch else NO_KEYS
        shared = self._read(np.concatenate([in_step, self._sampled_keys(step)]), quarantined)
        from_file = self._file_negative_keys(step, rank_rows)
        drawn = self._read(np.unique(from_file[from_file != ABSENT]), quarantined)
        positions = np.where(np.isin(from_file, drawn.keys), np.searchsorted(drawn.keys, from_file), ABSENT)
        return self._assemble(rank_rows, drawn, positions, shared)

    def isolated_batch(self, step: int, rows: Rows, healthy: Rows, size: int) -> Batch:
        """Healthy rows keep their weight here: a bad item may make their loss non-finite and not its own."""
        mixed = _fill_with_healthy(rows, healthy, size)
        # There may be fewer slots than rows, and the items that were sampled must have theirs.
        shared = mixed[np.argsort(~np.isin(mixed.keys, self._sampled_keys(step)), kind="stable")]
        return self._pair_up(mixed, _rotate(mixed), shared, size)

    def isolated_batches(self, step: int, rows: Rows, healthy: Rows) -> Iterator[Batch]:
        """A negative row of the file has no loss of its own, so its user also ranks another item above it."""
        yield from super().isolated_batches(step, rows, healthy)
        if self._sampling.file:
            mixed = _fill_with_healthy(rows, healthy, self.capacity)
            swapped, layout = _fill_with_healthy(rows, healthy, self.capacity), self.data.layout
            for name in self._spec.item:
                swapped.cells(layout, name)[:] = _rotate(mixed).cells(layout, name)
            swapped.labels[:] = 1 - mixed.labels
            # These pairs are harder than real ones, and many healthy ones must not add up to a spike.
            swapped.weights[:] /= len(swapped)
            yield self._pair_up(swapped, mixed, mixed[:0], self.capacity)

    def extra_rows(self, step: int, rows: Rows, quarantined: Array, rank: int) -> Rows:
        keys = np.concatenate(
            [self._file_negative_keys(step, rows), self._sampled_keys(step) if rank == 0 else NO_KEYS]
        )
        return self._read(np.setdiff1d(keys[keys != ABSENT], self._step_keys(step)), quarantined)

    def _step_keys(self, step: int) -> Array:
        """Return the keys of the step's rows on all ranks."""
        return self.data.order.shares(range(step, step + 1), 0, 1)[0]

    def _sampled_keys(self, step: int) -> Array:
        draws = hash_integers(np.arange(self._sampling.sampled), self._seed, _SAMPLING_STREAM, step)
        return np.asarray(self._candidates.keys[draws % np.uint64(len(self._candidates.ids))])

    def _file_negative_keys(self, step: int, rows: Rows) -> Array:
        """Return the keys of each row's negatives: consecutive negative rows of its user, from a random start."""
        if self._negative_rows is None:
            return NO_KEYS
        users = hash_features(rows, self.data.layout, self._spec.user_key_features)
        first, count = self._negative_rows.spans(users)
        start = hash_integers(rows.keys, self._seed, _FILE_STREAM, step) >> np.uint64(2)
        nth = np.arange(self._sampling.file)
        positions = first[:, None] + (start.astype(np.int64)[:, None] + nth) % np.maximum(count, 1)[:, None]
        is_drawn = (nth < count[:, None]) & (rows.labels > 0)[:, None]
        return np.where(is_drawn, self._negative_rows.keys.take(positions, mode="clip"), ABSENT).ravel()

    def _read(self, keys: Array, quarantined: Array) -> Rows:
        return self.data.train.read(keys).without(self.data.train.set_aside).without(quarantined)

    def _pair_up(self, rows: Rows, partners: Rows, shared: Rows, size: int) -> Batch:
        """Build a batch in which each row has one negative from the file: the row of `partners` at its position."""
        positions = np.full((size, self._sampling.file), ABSENT)
        positions[: len(rows), :1] = np.arange(len(rows))[:, None]
        return self._assemble(pad_rows(rows, size), partners, positions.ravel(), shared)

    def _assemble(self, rank_rows: Rows, drawn: Rows, positions: Array, shared: Rows) -> Batch:
        """`positions` says where in `drawn` each row's negatives from the file are."""
        layout, names = self.data.layout, list(self._spec.item)
        firsts = np.sort(np.unique(hash_features(shared, layout, names), return_index=True)[1])[: self._slots]
        # Slots that stay empty hold a copy of the first row, which is healthy if the step is.
        picks = np.concatenate(
            [np.where(positions == ABSENT, 0, 1 + positions), np.zeros(self._slots, np.int64)]
        )
        picks[len(positions) :][: len(firsts)] = 1 + len(drawn) + firsts
        negatives = concat_rows(rank_rows[:1], drawn, shared)[picks]
        # Otherwise the embeddings of the negatives' users would count as touched.
        for name in self._spec.user.keys() - names:
            negatives.cells(layout, name)[:] = PADDING_ROW

        all_rows = concat_rows(rank_rows, negatives)
        items = hash_features(all_rows, layout, names)
        context = np.zeros((len(all_rows), 2), np.float32)
        context[:, ITEM] = np.unique(items, return_inverse=True)[1]
        context[len(rank_rows) :, ITEM][picks == 0] = ABSENT
        if self._spec.log_q and self._slots:
            context[-self._slots :, LOG_Q] = self._log_q(items[-self._slots :])
        weights = rank_rows.weights if self._spec.loss == "logistic" else rank_rows.weights * rank_rows.labels
        return Batch(all_rows.keys, all_rows.ids, all_rows.numbers, rank_rows.labels, weights, context)

    def _log_q(self, items: Array) -> Array:
        """Return the log of each item's probability of being among a step's shared negatives."""
        positions = find_positions(self._candidates.ids, items)
        shares = np.where(positions < 0, 1, self._candidates.counts[positions]) / self._candidate_rows
        missed_by_sampling = (1 - 1 / len(self._candidates.ids)) ** self._sampling.sampled
        missed = (1 - shares) ** self._step_rows * missed_by_sampling
        return np.asarray(np.log1p(-missed))


def _fill_with_healthy(rows: Rows, healthy: Rows, size: int) -> Rows:
    return concat_rows(rows, healthy.without(np.sort(rows.keys)))[:size]


def _rotate(rows: Rows) -> Rows:
    return rows[np.roll(np.arange(len(rows)), -1)]
