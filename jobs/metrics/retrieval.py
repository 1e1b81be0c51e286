"""Where each positive row's item ranks in the whole catalogue."""

from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from evenkeel.jobs.data.catalogue import Catalogue, blocks_of, identities
from evenkeel.jobs.data.dataset import ValidationSet
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.order import hash_integers
from evenkeel.jobs.data.row_set import RowSet
from evenkeel.jobs.metrics.metric import EvaluationContext, MetricResult, Predictions, SumMetric, ratio
from evenkeel.monitor.common.arrays import Array

# Beyond this many pairs of a row and an item, a fixed share of the rows is ranked.
MOST_PAIRS, LEAST_ROWS = 2_000_000_000, 2000
_PAIRS_AT_ONCE = 1 << 22
_ITEMS_AT_ONCE = 1 << 14

# For each set, the rows that stand for its items. They do not change from one evaluation to the next.
_item_rows: WeakKeyDictionary[ValidationSet, list[tuple[RowSet, Array]]] = WeakKeyDictionary()


class Retrieval(SumMetric):
    """The catalogue is every item of the training files and of this set. A tie counts against the row."""

    def __init__(self, scoring: EvaluationContext, names: Sequence[str], cuts: Sequence[int]) -> None:
        super().__init__(4 + 2 * len(cuts))
        self._scoring, self._names, self._cuts = scoring, names, cuts

    def update(self, rows: Rows, predictions: Predictions) -> None:
        items, vectors = self._items
        if not len(items):
            return
        share = max(MOST_PAIRS / len(items), LEAST_ROWS) / self._scoring.validation.size
        own = identities(rows, self._scoring.layout, self._names)
        truths = np.minimum(np.searchsorted(items, own), len(items) - 1)
        is_ranked = (
            (rows.labels > 0) & (items[truths] == own) & (hash_integers(rows.keys, 0) / 2.0**64 <= share)
        )
        ranked, size = (
            np.flatnonzero(is_ranked & _is_tame(predictions["user"])),
            max(1, _PAIRS_AT_ONCE // len(items)),
        )
        for start in range(0, len(ranked), size):
            some = ranked[start : start + size]
            places, losses = places_of(predictions["user"][some] @ vectors.T, truths[some])
            columns = [np.ones(len(some)), 1 / places, losses]
            columns += [gain * (places <= k) for gain in (1, 1 / np.log2(1 + places)) for k in self._cuts]
            self.sums += len(some), *np.stack(columns) @ rows.weights[some]

    def result_from_sums(self, sums: Array) -> MetricResult:
        count, weight, reciprocals, losses, *at_cuts = sums
        names = [f"{name}_at_{k}" for name in ("recall", "ndcg") for k in self._cuts]
        scores = {name: ratio(total, weight) for name, total in zip(names, at_cuts, strict=True)}
        scores |= {"mrr": ratio(reciprocals, weight), "logloss": ratio(losses, weight)}
        return MetricResult(scores | {"ranked_rows": int(count)})

    @cached_property
    def _items(self) -> tuple[Array, Array]:
        """Sorted identities, and their vectors. An item whose vector is broken is no rival."""
        scoring, items, vectors = self._scoring, [], []
        for row_set, keys in self._rows_of_items():
            for start in range(0, len(keys), _ITEMS_AT_ONCE):
                rows = row_set.read(keys[start : start + _ITEMS_AT_ONCE])
                items.append(identities(rows, scoring.layout, self._names))
                vectors.append(scoring.predict(rows)["item"])
        every, matrix = np.concatenate(items), np.concatenate(vectors)
        order = np.argsort(every)
        order = order[_is_tame(matrix)[order]]
        return every[order], matrix[order]

    def _rows_of_items(self) -> list[tuple[RowSet, Array]]:
        scoring, validation = self._scoring, self._scoring.validation
        if validation not in _item_rows:
            data = scoring.training_data()
            known = Catalogue.of(data, self._names)
            blocks = blocks_of(validation.rows, validation.size, validation.keys)
            own = Catalogue.among(blocks, scoring.layout, self._names)
            new = own.keys[~np.isin(own.identities, known.identities)]
            _item_rows[validation] = [(data.train, known.keys), (validation.rows, new)]
        return _item_rows[validation]


def _is_tame(vectors: Array) -> Array:
    """Finite, and small enough that the dot product of two is. NaN fails the comparison."""
    return np.asarray((np.abs(vectors) < 1e15).all(axis=1))


def places_of(logits: Array, truths: Array) -> tuple[Array, Array]:
    """For each row of logits: the place of the true item, from 1, and the loss of a softmax over all items."""
    own = logits[np.arange(len(logits)), truths]
    places, peaks = np.count_nonzero(logits >= own[:, None], axis=1), logits.max(axis=1)
    return places, np.log(np.exp(logits - peaks[:, None]).sum(axis=1)) + (peaks - own)
