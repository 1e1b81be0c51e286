"""Metrics of a label with many classes, and of an adversary's prediction of the domain."""

from collections.abc import Sequence

import numpy as np

from evenkeel.jobs.data.features import FIRST_ID_ROW, Layout, Rows
from evenkeel.jobs.metrics.metric import Metric, MetricResult, Predictions, SumMetric, ratio
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.auc import AucSketch

# A larger matrix would swell the journal at each evaluation.
_MAX_CONFUSION_CLASSES = 100


class LabelledRowsOnly(Metric):
    """Wraps a metric so that it skips rows without a label."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def update(self, rows: Rows, predictions: Predictions) -> None:
        has_label = rows.labels >= 0
        self._metric.update(
            rows[has_label], {name: values[has_label] for name, values in predictions.items()}
        )

    def result(self, comm: Communicator) -> MetricResult:
        return self._metric.result(comm)


class MulticlassAccuracy(SumMetric):
    """Accuracy, and macro-averaged precision and recall over the classes that are true or predicted."""

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__((len(classes), len(classes)))
        self._classes = list(classes)

    def update(self, rows: Rows, predictions: Predictions) -> None:
        predicted = predictions["logits"].argmax(axis=1)
        np.add.at(self.sums, (rows.labels.astype(np.int64), predicted), rows.weights)

    def result_from_sums(self, sums: Array) -> MetricResult:
        correct, predicted, actual = np.diag(sums), sums.sum(axis=0), sums.sum(axis=1)
        present = int(np.count_nonzero(predicted + actual))
        values = {
            "accuracy": ratio(correct.sum(), sums.sum()),
            "precision": ratio((correct[predicted > 0] / predicted[predicted > 0]).sum(), present),
            "recall": ratio((correct[actual > 0] / actual[actual > 0]).sum(), present),
        }
        if len(sums) > _MAX_CONFUSION_CLASSES:
            return MetricResult(values)
        return MetricResult(values, classes=self._classes, confusion=sums.tolist())


class DomainAuc(Metric):
    """The mean one-versus-rest AUC of the domains. At 0.5 the adversary cannot tell them apart."""

    def __init__(self, layout: Layout, feature: str, domains: int) -> None:
        self._layout, self._feature = layout, feature
        self._sketches = [AucSketch(4096) for _ in range(1 if domains == 2 else domains)]

    def update(self, rows: Rows, predictions: Predictions) -> None:
        domains = rows.cells(self._layout, self._feature)[:, 0] - FIRST_ID_ROW
        logits = predictions["domain_logits"]
        log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        for domain, sketch in enumerate(self._sketches):
            labels = (domains == domain).astype(np.float32)
            sketch.add(log_probabilities[:, domain], labels, rows.weights * (domains >= 0))

    def result(self, comm: Communicator) -> MetricResult:
        aucs = [auc for sketch in self._sketches if (auc := sketch.over_ranks(comm).auc()) is not None]
        return MetricResult({"domain_auc": ratio(sum(aucs), len(aucs))})
