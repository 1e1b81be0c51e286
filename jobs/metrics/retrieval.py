"""Recall, NDCG and MRR, from the rank of each positive row's item in the whole catalogue."""

from collections.abc import Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from evenkeel.jobs.data.catalogue import Catalogue, find_positions, read_ids
from evenkeel.jobs.data.dataset import ValidationSet
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.order import hash_integers
from evenkeel.jobs.metrics.metric import EvaluationContext, MetricResult, Predictions, SumMetric, ratio
from evenkeel.monitor.common.arrays import Array

# Beyond this many pairs of a row and an item, a fixed sample of the rows is ranked.
MAX_PAIRS, MIN_ROWS = 2_000_000_000, 2000
_PAIRS_AT_ONCE = 1 << 22
_ITEMS_AT_ONCE = 1 << 14

# A set's catalogue does not change from one evaluation to the next.
_catalogues: WeakKeyDictionary[ValidationSet, Catalogue] = WeakKeyDictionary()


class Retrieval(SumMetric):
    """Ranks the items of the job's files, as `recommend` does, and of this set. A tie counts against the row."""

    def __init__(self, context: EvaluationContext, item_feature: str, cutoffs: Sequence[int]) -> None:
        super().__init__(4 + 2 * len(cutoffs))
        self._context, self._item_feature, self._cutoffs = context, item_feature, cutoffs

    def update(self, rows: Rows, predictions: Predictions) -> None:
        (items, vectors), validation = self._items, self._context.validation
        if not len(items):
            return
        sample_share = max(MAX_PAIRS / len(items), MIN_ROWS) / validation.size
        ids = read_ids(validation.rows, self._context.layout, [self._item_feature], rows.keys)
        targets = find_positions(items, ids)
        is_ranked = (rows.labels > 0) & (targets >= 0) & is_usable_vector(predictions["user"])
        ranked = np.flatnonzero(is_ranked & (hash_integers(rows.keys, 0) / 2.0**64 <= sample_share))
        size = max(1, _PAIRS_AT_ONCE // len(items))
        for start in range(0, len(ranked), size):
            block = ranked[start : start + size]
            ranks, losses = rank_targets(predictions["user"][block] @ vectors.T, targets[block])
            columns = [np.ones(len(block)), 1 / ranks, losses]
            columns += [gain * (ranks <= k) for gain in (1, 1 / np.log2(1 + ranks)) for k in self._cutoffs]
            self.sums += len(block), *np.stack(columns) @ rows.weights[block]

    def result_from_sums(self, sums: Array) -> MetricResult:
        count, weight, reciprocals, losses, *at_cutoffs = sums
        names = [f"{name}_at_{k}" for name in ("recall", "ndcg") for k in self._cutoffs]
        values = {name: ratio(total, weight) for name, total in zip(names, at_cutoffs, strict=True)}
        values |= {"mrr": ratio(reciprocals, weight), "logloss": ratio(losses, weight)}
        return MetricResult(values | {"ranked_rows": int(count)})

    @cached_property
    def _items(self) -> tuple[Array, Array]:
        """The sorted ids of the items that have a usable vector, and those vectors."""
        context, validation = self._context, self._context.validation
        if validation not in _catalogues:
            data = context.training_data()
            row_sets = [data.train, *(data.validation[name].rows for name in data.tables.sets)]
            if validation not in data.validation.values():
                row_sets.append(validation.rows)
            _catalogues[validation] = Catalogue(context.layout, self._item_feature, row_sets, data)
        catalogue = _catalogues[validation]
        blocks = [
            context.predict(rows.read(keys[start : start + _ITEMS_AT_ONCE]))["item"]
            for rows, keys in catalogue.parts
            for start in range(0, len(keys), _ITEMS_AT_ONCE)
        ]
        vectors, order = np.concatenate(blocks or [np.empty((0, 0))]), np.argsort(catalogue.ids)
        order = order[is_usable_vector(vectors)[order]]
        return catalogue.ids[order], vectors[order]


def is_usable_vector(vectors: Array) -> Array:
    """Return which vectors are small enough that the dot product of two is finite. NaN fails the comparison."""
    return np.asarray((np.abs(vectors) < 1e15).all(axis=1))


def rank_targets(logits: Array, targets: Array) -> tuple[Array, Array]:
    """Return, for each row of logits, the target's rank from 1 and the loss of a softmax over all items."""
    target_logits = logits[np.arange(len(logits)), targets]
    ranks, peaks = np.count_nonzero(logits >= target_logits[:, None], axis=1), logits.max(axis=1)
    return ranks, np.log(np.exp(logits - peaks[:, None]).sum(axis=1)) + (peaks - target_logits)
