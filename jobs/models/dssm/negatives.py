"""Draws a step's negatives. They follow from the seed and the step, whatever the number of ranks."""

from collections.abc import Iterator

import numpy as np

from evenkeel.jobs.data.catalogue import Catalogue, NegativeRows, identities
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import PADDING_ROW, Rows
from evenkeel.jobs.data.order import hash_integers
from evenkeel.jobs.models.batches import NO_KEYS, Batch, Batcher, concat_rows, pad_rows
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError

# The columns of a batch's context: a number that equal items share, and the log of the chance to be a negative.
ITEM, LOG_CHANCE = 0, 1
ABSENT = -1

_SAMPLING_STREAM, _FILE_STREAM = 11, 12
_MOST_LOGITS = 1 << 28


class NegativesBatcher(Batcher):
    """A batch holds the rank's rows, then each row's negatives from the file, then the distinct shared items."""

    def __init__(self, spec: DssmSpec, data: Dataset, capacity: int) -> None:
        super().__init__(data, capacity)
        assert spec.negative_sampling
        self._spec, self._wanted = spec, spec.negative_sampling
        self._catalogue = Catalogue.of(data, list(spec.item))
        self._drawable = np.flatnonzero(self._catalogue.counts)
        self._step_rows = data.order.rows_in(1) * self._wanted.batch
        self._slots = min(self._step_rows + self._wanted.sampled, len(self._drawable))
        self._negative_rows = NegativeRows.of(data, spec.user_key_features) if self._wanted.file else None
        if self._negative_rows is not None and not len(self._negative_rows.keys):
            raise InputError("model.negatives.file: no training row is negative. Use `batch` or `sampled`.")
        if capacity * self._slots > _MOST_LOGITS:
            raise InputError(
                f"Each rank would score {capacity:,} rows against {self._slots:,} negatives, and the limit is "
                f"{_MOST_LOGITS:,} pairs. Lower train.batch_size, or use more ranks."
            )

    def batch(self, step: int, rows: Rows, quarantined: Array) -> Batch:
        own = pad_rows(rows, self.capacity)
        in_step = self._keys_of(step) if self._wanted.batch else NO_KEYS
        shared = self._read(np.concatenate([in_step, self._sampled(step)]), quarantined)
        from_file = self._from_file(step, own)
        drawn = self._read(np.unique(from_file[from_file != ABSENT]), quarantined)
        places = np.where(np.isin(from_file, drawn.keys), np.searchsorted(drawn.keys, from_file), ABSENT)
        return self._assembled(own, drawn, places, shared)

    def isolated_batch(self, step: int, rows: Rows, healthy: Rows, size: int) -> Batch:
        """Healthy rows keep their weight here: a bad item may spoil their loss and not its own."""
        together = _together(rows, healthy, size)
        # There may be fewer slots than rows, and the items that were sampled must have theirs.
        shared = together[np.argsort(~np.isin(together.keys, self._sampled(step)), kind="stable")]
        return self._paired(together, _neighbours(together), shared, size)

    def isolated_batches(self, step: int, rows: Rows, healthy: Rows) -> Iterator[Batch]:
        """A negative row of the file has no loss of its own, so its user also ranks another item above it."""
        yield from super().isolated_batches(step, rows, healthy)
        if self._wanted.file:
            together = _together(rows, healthy, self.capacity)
            askers, layout = _together(rows, healthy, self.capacity), self.data.layout
            for name in self._spec.item:
                askers.cells(layout, name)[:] = _neighbours(together).cells(layout, name)
            askers.labels[:] = 1 - together.labels
            # These pairs are harder than real ones, and many healthy ones must not add up to a spike.
            askers.weights[:] /= len(askers)
            yield self._paired(askers, together, together[:0], self.capacity)

    def extra_rows(self, step: int, rows: Rows, quarantined: Array, rank: int) -> Rows:
        keys = np.concatenate([self._from_file(step, rows), self._sampled(step)[: None if rank == 0 else 0]])
        return self._read(np.setdiff1d(keys[keys != ABSENT], self._keys_of(step)), quarantined)

    def _keys_of(self, step: int) -> Array:
        """On all ranks."""
        return self.data.order.shares(range(step, step + 1), 0, 1)[0]

    def _sampled(self, step: int) -> Array:
        draws = hash_integers(
            np.arange(self._wanted.sampled), self.data.order.split.seed, _SAMPLING_STREAM, step
        )
        return np.asarray(self._catalogue.keys[self._drawable[draws % np.uint64(len(self._drawable))]])

    def _from_file(self, step: int, rows: Rows) -> Array:
        """For each row, the keys of its negatives. They start anywhere in its user's, and none comes twice."""
        if self._negative_rows is None:
            return np.empty(0, np.int64)
        first, count = self._negative_rows.spans(
            identities(rows, self.data.layout, self._spec.user_key_features)
        )
        start = hash_integers(rows.keys, self.data.order.split.seed, _FILE_STREAM, step) >> np.uint64(2)
        nth = np.arange(self._wanted.file)
        positions = first[:, None] + (start.astype(np.int64)[:, None] + nth) % np.maximum(count, 1)[:, None]
        is_drawn = (nth < count[:, None]) & (rows.labels > 0)[:, None]
        return np.where(is_drawn, self._negative_rows.keys.take(positions, mode="clip"), ABSENT).ravel()

    def _read(self, keys: Array, quarantined: Array) -> Rows:
        return self.data.train.read(keys).without(self.data.train.set_aside).without(quarantined)

    def _paired(self, rows: Rows, rivals: Rows, shared: Rows, size: int) -> Batch:
        """Each row's only negative from the file is its rival."""
        places = np.full((size, self._wanted.file), ABSENT)
        places[: len(rows), :1] = np.arange(len(rows))[:, None]
        return self._assembled(pad_rows(rows, size), rivals, places.ravel(), shared)

    def _assembled(self, own: Rows, drawn: Rows, places: Array, shared: Rows) -> Batch:
        """`places` says where in `drawn` each row's negatives from the file are."""
        layout, names = self.data.layout, list(self._spec.item)
        firsts = np.sort(np.unique(identities(shared, layout, names), return_index=True)[1])[: self._slots]
        # Slots that stay empty hold a copy of the first row, which is healthy if the step is.
        picks = np.concatenate([np.where(places == ABSENT, 0, 1 + places), np.zeros(self._slots, np.int64)])
        picks[len(places) :][: len(firsts)] = 1 + len(drawn) + firsts
        others = concat_rows(own[:1], drawn, shared)[picks]
        # Or else their users' table rows would count as touched.
        for name in self._spec.user.keys() - names:
            others.cells(layout, name)[:] = PADDING_ROW

        every = concat_rows(own, others)
        items = identities(every, layout, names)
        context = np.zeros((len(every), 2), np.float32)
        context[:, ITEM] = np.unique(items, return_inverse=True)[1]
        context[len(own) :, ITEM][picks == 0] = ABSENT
        if self._spec.log_q and self._slots:
            context[-self._slots :, LOG_CHANCE] = self._log_chances(items[-self._slots :])
        weights = own.weights if self._spec.loss == "logistic" else own.weights * own.labels
        return Batch(every.keys, every.ids, every.numbers, own.labels, weights, context)

    def _log_chances(self, items: Array) -> Array:
        """Of being among a step's shared negatives at least once."""
        shares = np.maximum(self._catalogue.counts_of(items), 1) / self._catalogue.rows
        missed = (1 - shares) ** self._step_rows * (1 - 1 / len(self._drawable)) ** self._wanted.sampled
        return np.asarray(np.log1p(-missed))


def _together(rows: Rows, healthy: Rows, size: int) -> Rows:
    return concat_rows(rows, healthy.without(np.sort(rows.keys)))[:size]


def _neighbours(rows: Rows) -> Rows:
    return rows[np.roll(np.arange(len(rows)), -1)]
