"""Recall, NDCG and MRR, from the rank of each positive row's item in the whole catalogue."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np

from evenkeel.jobs.data.catalogue import Catalogue, find_positions, read_ids
from evenkeel.jobs.data.dataset import ValidationSet
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.order import hash_integers, share_of
from evenkeel.jobs.matmul import matmul
from evenkeel.jobs.metrics.large_catalogue import rank_over_shares, tie_margins
from evenkeel.jobs.metrics.metric import EvaluationContext, MetricResult, Predictions, SumMetric, ratio
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator, SingleProcess

# Beyond this many pairs of a row and an item, a fixed sample of the rows is ranked.
MAX_PAIRS, MIN_ROWS = 2_000_000_000, 2000
# Of a larger catalogue, no rank holds the vectors. So few rows are ranked then that the ranks can share the items.
MAX_HELD_ITEMS = 1 << 18
_PAIRS_AT_ONCE = 1 << 22
_ITEMS_AT_ONCE = 1 << 14

# A set's catalogue does not change from one evaluation to the next.
_catalogues: WeakKeyDictionary[ValidationSet, Catalogue] = WeakKeyDictionary()


class Retrieval(SumMetric):
    """Ranks the items of the job's files, as `recommend` does, and of this set. A tie counts against the row."""

    def __init__(self, context: EvaluationContext, item_feature: str, cutoffs: Sequence[int]) -> None:
        super().__init__(4 + 2 * len(cutoffs))
        self._context, self._item_feature, self._cutoffs = context, item_feature, cutoffs
        self._waiting: list[tuple[Array, Array, Array]] = []
        """The user vectors, item ids and weights of the rows that `result` ranks against a large catalogue."""

    def update(self, rows: Rows, predictions: Predictions) -> None:
        validation, is_large = self._context.validation, len(self._catalogue.ids) > MAX_HELD_ITEMS
        count = len(self._catalogue.ids if is_large else self._items[0])
        if not count:
            return
        sample_share = max(MAX_PAIRS / count, MIN_ROWS) / validation.size
        ids = read_ids(validation.rows, self._context.layout, [self._item_feature], rows.keys)
        is_ranked = (rows.labels > 0) & is_usable_vector(predictions["user"])
        ranked = np.flatnonzero(is_ranked & (hash_integers(rows.keys, 0) / 2.0**64 <= sample_share))
        if is_large:
            if len(ranked):
                self._waiting.append((predictions["user"][ranked], ids[ranked], rows.weights[ranked]))
            return
        items, vectors = self._items
        targets = find_positions(items, ids)
        ranked, size = ranked[targets[ranked] >= 0], max(1, _PAIRS_AT_ONCE // count)
        for start in range(0, len(ranked), size):
            block = ranked[start : start + size]
            users, own = predictions["user"][block], targets[block]
            ranks, losses = rank_targets(matmul(users, vectors.T), own, tie_margins(users, vectors[own]))
            self._add(ranks, losses, rows.weights[block])

    def result(self, comm: Communicator) -> MetricResult:
        if waiting := [part for own in comm.all_gather_object(self._waiting) for part in own]:
            users, ids, weights = map(np.concatenate, zip(*waiting, strict=True))
            is_found, ranks, losses = rank_over_shares(users, ids, partial(self._read_share, comm), comm)
            if comm.rank == 0:
                self._add(ranks, losses, weights[is_found])
        return super().result(comm)

    def result_from_sums(self, sums: Array) -> MetricResult:
        count, weight, reciprocals, losses, *at_cutoffs = sums
        names = [f"{name}_at_{k}" for name in ("recall", "ndcg") for k in self._cutoffs]
        values = {name: ratio(total, weight) for name, total in zip(names, at_cutoffs, strict=True)}
        values |= {"mrr": ratio(reciprocals, weight), "logloss": ratio(losses, weight)}
        return MetricResult(values | {"ranked_rows": int(count)})

    def _add(self, ranks: Array, losses: Array, weights: Array) -> None:
        columns = [np.ones(len(ranks)), 1 / ranks, losses]
        columns += [gain * (ranks <= k) for gain in (1, 1 / np.log2(1 + ranks)) for k in self._cutoffs]
        self.sums += len(ranks), *np.stack(columns) @ weights

    @cached_property
    def _catalogue(self) -> Catalogue:
        context, validation = self._context, self._context.validation
        if validation not in _catalogues:
            data = context.training_data()
            row_sets = [data.train, *(data.validation[name].rows for name in data.tables.sets)]
            if validation not in data.validation.values():
                row_sets.append(validation.rows)
            _catalogues[validation] = Catalogue(context.layout, self._item_feature, row_sets, data)
        return _catalogues[validation]

    @property
    def _items(self) -> tuple[Array, Array]:
        """The sorted ids of the items that have a usable vector, and those vectors."""
        if "items" not in self._context.shared:
            self._context.shared["items"] = self._read_items()
        items: tuple[Array, Array] = self._context.shared["items"]
        return items

    def _read_items(self) -> tuple[Array, Array]:
        blocks = list(self._read_share(SingleProcess(), None)) or [(np.empty(0, np.uint64), np.empty((0, 0)))]
        ids, vectors = map(np.concatenate, zip(*blocks, strict=True))
        order = np.argsort(ids)
        return ids[order], vectors[order]

    def _read_share(self, comm: Communicator, wanted: Array | None) -> Iterator[tuple[Array, Array]]:
        """Yield the ids and vectors of this rank's share of the usable items, or of those that are `wanted`."""
        first = 0
        for rows, all_keys in self._catalogue.parts:
            share = share_of(range(len(all_keys)), comm.rank, comm.world_size)
            for start in share[::_ITEMS_AT_ONCE]:
                stop = min(start + _ITEMS_AT_ONCE, share.stop)
                ids, keys = self._catalogue.ids[first + start : first + stop], all_keys[start:stop]
                if wanted is not None:
                    is_wanted = np.isin(ids, wanted)
                    ids, keys = ids[is_wanted], keys[is_wanted]
                if len(keys):
                    vectors = self._context.predict(rows.read(keys))["item"]
                    is_usable = is_usable_vector(vectors)
                    yield ids[is_usable], vectors[is_usable]
            first += len(all_keys)


def is_usable_vector(vectors: Array) -> Array:
    """Return which vectors are small enough that the dot product of two is finite. NaN fails the comparison."""
    return np.asarray((np.abs(vectors) < 1e15).all(axis=1))


def rank_targets(logits: Array, targets: Array, margins: Array | float = 0.0) -> tuple[Array, Array]:
    """Return, for each row of logits, the target's rank from 1 and the loss of a softmax over all items."""
    target_logits = logits[np.arange(len(logits)), targets]
    ranks = np.count_nonzero(logits >= (target_logits - margins)[:, None], axis=1)
    peaks = logits.max(axis=1)
    return ranks, np.log(np.exp(logits - peaks[:, None]).sum(axis=1)) + (peaks - target_logits)
