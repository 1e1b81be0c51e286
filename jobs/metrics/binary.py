"""Metrics of a binary label."""

import math
from collections.abc import Sequence

import numpy as np

from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.metrics.metric import Metric, MetricResult, Predictions, SumMetric, ratio
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.auc import AucSketch

MIN_PROBABILITY = 1e-7


def to_probabilities(outputs: Array, are_logits: bool = True) -> Array:
    exact = outputs.astype(np.float64)
    return np.exp(-np.logaddexp(0, -exact)) if are_logits else exact


class Auc(Metric):
    """The ROC AUC and the PR AUC. With `is_optional`, neither is reported if all rows are positive."""

    def __init__(self, are_logits: bool = True, *, is_optional: bool = False) -> None:
        self._are_logits, self._is_optional = are_logits, is_optional
        self._sketch, self._counts = AucSketch(), np.zeros(2, np.int64)

    def update(self, rows: Rows, predictions: Predictions) -> None:
        self._sketch.add(predictions["output"], rows.labels, rows.weights)
        self._counts += np.bincount(rows.labels > 0, minlength=2)

    def result(self, comm: Communicator) -> MetricResult:
        ranking = self._sketch.over_ranks(comm)
        negatives, positives = np.sum(comm.all_gather_object(self._counts), axis=0).tolist()
        if self._is_optional and positives and not negatives:
            return MetricResult()
        values = {"auc": ranking.auc(), "positives": positives, "negatives": negatives}
        curve = ranking.curve(to_probabilities(ranking.scores, self._are_logits))
        return MetricResult(values, curve, details={"pr_auc": ranking.average_precision()})


class LogLoss(SumMetric):
    """The log loss, and the normalised entropy: that loss over the one of always predicting the label rate."""

    def __init__(self, are_logits: bool = True) -> None:
        super().__init__(3)
        self._are_logits = are_logits

    def update(self, rows: Rows, predictions: Predictions) -> None:
        exact = predictions["output"].astype(np.float64)
        if self._are_logits:
            losses = np.logaddexp(0, np.where(rows.labels > 0, -exact, exact))
        else:
            losses = -np.log(np.maximum(np.where(rows.labels > 0, exact, 1 - exact), MIN_PROBABILITY))
        weights = rows.weights.astype(np.float64)
        self.sums += weights @ losses, weights[rows.labels > 0].sum(), weights[rows.labels <= 0].sum()

    def result_from_sums(self, sums: Array) -> MetricResult:
        loss, *classes = sums
        entropy = -sum(own * math.log(own / sum(classes)) for own in classes if own)
        return MetricResult(
            {"logloss": ratio(loss, sum(classes))}, details={"normalized_entropy": ratio(loss, entropy)}
        )


class BinaryAccuracy(SumMetric):
    """Accuracy, precision, recall and the confusion matrix at a threshold of 0.5, and the calibration."""

    def __init__(self, are_logits: bool = True, classes: Sequence[str] = ("0", "1")) -> None:
        super().__init__(5)
        self._are_logits, self._classes = are_logits, list(classes)

    def update(self, rows: Rows, predictions: Predictions) -> None:
        probabilities = to_probabilities(predictions["output"], self._are_logits)
        cells = 2 * (rows.labels > 0) + (probabilities >= 0.5)
        self.sums += *np.bincount(cells, rows.weights, 4), probabilities @ rows.weights

    def result_from_sums(self, sums: Array) -> MetricResult:
        true_negatives, false_positives, false_negatives, true_positives, expected = sums
        values = {
            "calibration": ratio(expected, true_positives + false_negatives),
            "accuracy": ratio(true_positives + true_negatives, sums[:4].sum()),
            "precision": ratio(true_positives, true_positives + false_positives),
            "recall": ratio(true_positives, true_positives + false_negatives),
        }
        return MetricResult(values, classes=self._classes, confusion=sums[:4].reshape(2, 2).tolist())
