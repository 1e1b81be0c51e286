"""Draws a step's negatives. They follow from the seed and the step, whatever the number of ranks."""

import numpy as np

from evenkeel.jobs.data.catalogue import Catalogue, NegativeRows, identities
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import PADDING_ROW, Rows
from evenkeel.jobs.data.order import mix
from evenkeel.jobs.models.batches import Batch, Batcher, chained, padded
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.collectives import Array
from evenkeel.monitor.errors import InputError

# The columns of a batch's context: a number that equal items share, and the log of the chance to be a negative.
ITEM, LOG_CHANCE = 0, 1
ABSENT = -1

_SAMPLING_STREAM, _FILE_STREAM = 11, 12
_MOST_LOGITS = 1 << 28


class NegativesBatcher(Batcher):
    """A batch holds the rank's rows, then each row's negatives from the file, then the distinct shared items."""

    def __init__(self, spec: DssmSpec, data: Dataset, capacity: int) -> None:
        super().__init__(data, capacity)
        assert spec.rivals
        self._spec, self._wanted = spec, spec.rivals
        self._catalogue = Catalogue.of(data, list(spec.item))
        self._drawable = np.flatnonzero(self._catalogue.counts)
        self._step_rows = data.order.rows_in(1) * self._wanted.batch
        self._slots = min(self._step_rows + self._wanted.sampled, len(self._drawable))
        self._negative_rows = NegativeRows.of(data, spec.user_names) if self._wanted.file else None
        if self._negative_rows is not None and not len(self._negative_rows.keys):
            raise InputError("model.negatives.file: no training row is negative. Use `batch` or `sampled`.")
        if capacity * self._slots > _MOST_LOGITS:
            raise InputError(
                f"Each rank would score {capacity:,} rows against {self._slots:,} negatives, and the limit is "
                f"{_MOST_LOGITS:,} pairs. Lower train.batch_size, or use more ranks."
            )

    def batch(self, step: int, rows: Rows, left_out: Array) -> Batch:
        own = padded(rows, self.capacity)
        in_step = self.data.order.shares(range(step, step + 1), 0, 1)[0][: self._step_rows]
        shared = self._read(np.concatenate([in_step, self._sampled(step)]), left_out)
        return self._assembled(own, self._from_file(step, own), shared, left_out)

    def trial(self, step: int, rows: Rows, beside: Rows, size: int) -> Batch:
        """Healthy rows keep their weight here: a bad item may spoil their loss and not its own."""
        together = chained(rows, beside.without(np.sort(rows.keys)))[:size]
        absent = np.full(size * self._wanted.file, ABSENT)
        return self._assembled(padded(together, size), absent, together, absent[:0])

    def borrowed(self, step: int, rows: Rows, left_out: Array, rank: int) -> Rows:
        keys = np.concatenate([self._from_file(step, rows), self._sampled(step)[: None if rank == 0 else 0]])
        in_step = self.data.order.shares(range(step, step + 1), 0, 1)[0]
        return self._read(np.setdiff1d(keys[keys != ABSENT], in_step), left_out)

    def _sampled(self, step: int) -> Array:
        draws = mix(np.arange(self._wanted.sampled), self.data.order.split.seed, _SAMPLING_STREAM, step)
        return np.asarray(self._catalogue.keys[self._drawable[draws % np.uint64(len(self._drawable))]])

    def _from_file(self, step: int, rows: Rows) -> Array:
        """For each row, the keys of its negatives. They start anywhere in its user's, and none comes twice."""
        if self._negative_rows is None:
            return np.empty(0, np.int64)
        first, count = self._negative_rows.spans(identities(rows, self.data.layout, self._spec.user_names))
        start = mix(rows.keys, self.data.order.split.seed, _FILE_STREAM, step) >> np.uint64(2)
        nth = np.arange(self._wanted.file)
        positions = first[:, None] + (start.astype(np.int64)[:, None] + nth) % np.maximum(count, 1)[:, None]
        is_drawn = (nth < count[:, None]) & (rows.labels > 0)[:, None]
        return np.where(is_drawn, self._negative_rows.keys.take(positions, mode="clip"), ABSENT).ravel()

    def _read(self, keys: Array, left_out: Array) -> Rows:
        return self.data.train.read(keys).without(self.data.train.set_aside).without(left_out)

    def _assembled(self, own: Rows, from_file: Array, shared: Rows, left_out: Array) -> Batch:
        layout, names = self.data.layout, list(self._spec.item)
        wanted = np.unique(from_file[from_file != ABSENT])
        drawn = self._read(wanted, left_out)
        firsts = np.sort(np.unique(identities(shared, layout, names), return_index=True)[1])[: self._slots]
        # Slots that stay empty hold a copy of the first row, which is healthy if the step is.
        picks = np.zeros(len(from_file) + self._slots, np.int64)
        is_there = np.isin(from_file, drawn.keys)
        picks[: len(from_file)][is_there] = 1 + np.searchsorted(drawn.keys, from_file[is_there])
        picks[len(from_file) :][: len(firsts)] = 1 + len(drawn) + firsts
        others = chained(own[:1], drawn, shared)[picks]
        # Or else their users' table rows would count as touched.
        for name in self._spec.user.keys() - names:
            others.cells(layout, name)[:] = PADDING_ROW

        every = chained(own, others)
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
