"""The AUC of rows spread over many ranks, in bounded memory."""

from dataclasses import dataclass

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.journal.events import Curve

_CURVE_POINTS = 101
_CALIBRATION_POINTS = 10


@dataclass(frozen=True)
class Ranking:
    """Distinct scores in rising order, with the weight of positive and negative rows at each."""

    scores: Array
    positives: Array
    negatives: Array

    @classmethod
    def merged(cls, parts: list["Ranking"]) -> "Ranking":
        """Join several parts, whose scores need not be sorted or distinct."""
        scores, position = np.unique(np.concatenate([part.scores for part in parts]), return_inverse=True)
        positives = np.bincount(position, np.concatenate([part.positives for part in parts]))
        negatives = np.bincount(position, np.concatenate([part.negatives for part in parts]))
        return cls(scores, positives.astype(np.float64), negatives.astype(np.float64))

    def thinned(self, points: int) -> "Ranking":
        """Pool neighbours, so that no pool holds more than 1/points of either class.

        A score that many rows share is never pooled: it must still tie with the same score on another rank.
        """
        if len(self.scores) <= points:
            return self
        share = sum(np.cumsum(side) / max(side.sum(), 1e-300) for side in (self.positives, self.negatives))
        after = np.floor(np.asarray(share) * points)
        pool = after + np.concatenate([[0], after[:-1]])
        starts = np.flatnonzero(np.diff(pool, prepend=-1))
        middles = (starts + np.append(starts[1:], len(pool)) - 1) // 2
        pooled = (np.add.reduceat(side, starts) for side in (self.positives, self.negatives))
        return Ranking(self.scores[middles], *pooled)

    def auc(self) -> float | None:
        """Return the area under the ROC curve, or None if all rows are of one class."""
        pairs = self.positives.sum() * self.negatives.sum()
        negatives_below = np.cumsum(self.negatives) - self.negatives / 2
        return float((self.positives * negatives_below).sum() / pairs) if pairs else None

    def average_precision(self) -> float | None:
        """The area under the precision-recall curve, in steps. None with rows of one class only."""
        if self.auc() is None:
            return None
        positives = self.positives[::-1]
        found, called = np.cumsum(positives), np.cumsum(positives + self.negatives[::-1])
        return float(positives[called > 0] @ (found[called > 0] / called[called > 0]) / found[-1])

    def curve(self, probabilities: Array) -> Curve | None:
        """Return the ROC and calibration curves and the confusion matrix, given the probability of each score."""
        if self.auc() is None:
            return None
        false, true = (
            np.append(0, np.cumsum(side[::-1])) / side.sum() for side in (self.negatives, self.positives)
        )
        along = np.linspace(0, 2, _CURVE_POINTS)
        called = probabilities >= 0.5
        mean_prediction, label_rate = self._calibration(probabilities)
        return Curve(
            false_positive_rate=np.interp(along, false + true, false).round(4).tolist(),
            true_positive_rate=np.interp(along, false + true, true).round(4).tolist(),
            true_positives=self.positives[called].sum(),
            false_positives=self.negatives[called].sum(),
            true_negatives=self.negatives[~called].sum(),
            false_negatives=self.positives[~called].sum(),
            mean_prediction=mean_prediction.tolist(),
            label_rate=label_rate.tolist(),
        )

    def _calibration(self, probabilities: Array) -> tuple[Array, Array]:
        """Return the mean prediction and the label rate of groups of about equal weight.

        Groups of equal width would put all rows of a rare label into the first one.
        """
        weights = self.positives + self.negatives
        share_below = (np.cumsum(weights) - weights / 2) / weights.sum()
        groups = np.minimum(share_below * _CALIBRATION_POINTS, _CALIBRATION_POINTS - 1).astype(np.int64)
        total, predicted, positive = (
            np.bincount(groups, values) for values in (weights, weights * probabilities, self.positives)
        )
        has_rows = total > 0
        return predicted[has_rows] / total[has_rows], positive[has_rows] / total[has_rows]


class AucSketch:
    """Exact up to `points` distinct scores a rank, and within about 1/points beyond.

    Buckets follow the scores, not a grid, so it does not matter how narrow their range is.
    """

    def __init__(self, points: int = 32_768) -> None:
        self._points = points
        self.clear()

    def clear(self) -> None:
        self._parts = [Ranking(np.empty(0, np.float32), np.empty(0), np.empty(0))]
        self._pending = 0

    def add(self, scores: Array, labels: Array, weights: Array) -> None:
        """The scores must have passed the guard."""
        positives = labels * weights
        self._parts.append(Ranking(scores, positives, weights - positives))
        self._pending += len(scores)
        if self._pending > 1 << 20:
            self._parts, self._pending = [self._mine()], 0

    def over_ranks(self, comm: Communicator) -> Ranking:
        return Ranking.merged(comm.all_gather_object(self._mine()))

    def _mine(self) -> Ranking:
        return Ranking.merged(self._parts).thinned(self._points)
