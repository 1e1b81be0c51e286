"""Scores of a label with many classes, and of an adversary's guess at the domain."""

from collections.abc import Sequence

import numpy as np

from evenkeel.jobs.data.features import FIRST_ID_ROW, Layout, Rows
from evenkeel.jobs.metrics.metric import Metric, MetricResult, Predictions, SumMetric, ratio
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.auc import AucSketch

# A larger matrix would swell the journal at each evaluation.
_MOST_CONFUSED_CLASSES = 100


class Labelled(Metric):
    """Passes over rows that have no label."""

    def __init__(self, metric: Metric) -> None:
        self._tally = metric

    def update(self, rows: Rows, predictions: Predictions) -> None:
        has_label = rows.labels >= 0
        self._tally.update(rows[has_label], {name: values[has_label] for name, values in predictions.items()})

    def result(self, comm: Communicator) -> MetricResult:
        return self._tally.result(comm)


class Classes(SumMetric):
    """Precision and recall are means over the classes that the rows have or are given."""

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__((len(classes), len(classes)))
        self._classes = list(classes)

    def update(self, rows: Rows, predictions: Predictions) -> None:
        np.add.at(
            self.sums, (rows.labels.astype(np.int64), predictions["logits"].argmax(axis=1)), rows.weights
        )

    def result_from_sums(self, sums: Array) -> MetricResult:
        right, given, held = np.diag(sums), sums.sum(axis=0), sums.sum(axis=1)
        met = int(np.count_nonzero(given + held))
        scores = {
            "accuracy": ratio(right.sum(), sums.sum()),
            "precision": ratio((right[given > 0] / given[given > 0]).sum(), met),
            "recall": ratio((right[held > 0] / held[held > 0]).sum(), met),
        }
        if len(sums) > _MOST_CONFUSED_CLASSES:
            return MetricResult(scores)
        return MetricResult(scores, classes=self._classes, confusion=sums.tolist())


class Domains(Metric):
    """The AUC of each domain against the others, as a mean. At 0.5 the adversary cannot tell them apart."""

    def __init__(self, layout: Layout, feature: str, domains: int) -> None:
        self._layout, self._feature = layout, feature
        self._sketches = [AucSketch(4096) for _ in range(1 if domains == 2 else domains)]

    def update(self, rows: Rows, predictions: Predictions) -> None:
        domains = rows.cells(self._layout, self._feature)[:, 0] - FIRST_ID_ROW
        logits = predictions["domain_logits"]
        log_shares = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        for domain, sketch in enumerate(self._sketches):
            sketch.add(
                log_shares[:, domain], (domains == domain).astype(np.float32), rows.weights * (domains >= 0)
            )

    def result(self, comm: Communicator) -> MetricResult:
        aucs = [auc for sketch in self._sketches if (auc := sketch.over_ranks(comm).auc()) is not None]
        return MetricResult({"domain_auc": ratio(sum(aucs), len(aucs))})
