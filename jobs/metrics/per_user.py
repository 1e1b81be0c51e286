"""How well each user's own rows are ordered. A user's rows may lie on any ranks."""

from collections.abc import Sequence

import numpy as np

from evenkeel.jobs.data.catalogue import identities
from evenkeel.jobs.data.features import UNKNOWN_ROW, Rows
from evenkeel.jobs.data.order import hash_integers
from evenkeel.jobs.metrics.metric import EvaluationContext, Metric, MetricResult, Predictions, ratio
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator

# Every rank gathers these rows. Of a larger set, a fixed share of the users is scored.
MOST_ROWS = 1_000_000


class PerUser(Metric):
    """Users count if they have rows of both classes: by their rows' weight in the AUC, and alike in the MRR."""

    def __init__(self, scoring: EvaluationContext, names: Sequence[str]) -> None:
        self._layout, self._names = scoring.layout, names
        self._share = MOST_ROWS / max(scoring.validation.size, 1)
        self._parts = [(np.empty(0, np.uint64), *[np.empty(0, np.float32)] * 3)]

    def update(self, rows: Rows, predictions: Predictions) -> None:
        users = identities(rows, self._layout, self._names)
        counts = (rows.weights > 0) & (hash_integers(users, 0) / 2.0**64 <= self._share)
        if [self._layout.features[name].kind for name in self._names] == ["id"]:
            # Users that training never saw are not one user.
            counts &= rows.cells(self._layout, self._names[0])[:, 0] != UNKNOWN_ROW
        self._parts.append(
            (users[counts], predictions["output"][counts], rows.labels[counts], rows.weights[counts])
        )

    def result(self, comm: Communicator) -> MetricResult:
        mine = [np.concatenate(column) for column in zip(*self._parts, strict=True)]
        users, scores, labels, weights = map(np.concatenate, zip(*comm.all_gather_object(mine), strict=True))
        if len(labels) and labels.all():
            return MetricResult()
        auc, mrr = per_user(users, scores, labels, weights.astype(np.float64))
        return MetricResult({"user_auc": auc, "user_mrr": mrr})


def per_user(users: Array, scores: Array, labels: Array, weights: Array) -> tuple[float | None, float | None]:
    """In the AUC a tie counts half. In the reciprocal rank it counts against the positive row."""
    if not len(users):
        return None, None
    order = np.lexsort((labels, -scores, users))
    users, scores, labels, weights = users[order], scores[order], labels[order], weights[order]
    opens_user = np.append(True, users[1:] != users[:-1])
    user_starts = np.flatnonzero(opens_user)
    tie_starts = np.flatnonzero(opens_user | np.append(True, scores[1:] != scores[:-1]))
    user_of_tie = np.cumsum(opens_user)[tie_starts] - 1

    positive, negative = (np.add.reduceat(weights * side, tie_starts) for side in (labels, 1 - labels))
    positives, negatives = (np.bincount(user_of_tie, side) for side in (positive, negative))
    above = np.cumsum(positive) - positive / 2 - (np.cumsum(positives) - positives)[user_of_tie]
    counts = (positives > 0) & (negatives > 0)
    aucs = np.bincount(user_of_tie, negative * above)[counts] / (positives * negatives)[counts]
    sizes = (positives + negatives)[counts]

    first_positive = np.minimum.reduceat(np.where(labels > 0, np.arange(len(users)), len(users)), user_starts)
    reciprocals = 1 / (1 + first_positive - user_starts)[counts]
    return ratio(aucs @ sizes, sizes.sum()), ratio(reciprocals.sum(), len(reciprocals))
