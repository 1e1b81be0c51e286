"""The base classes of metrics, which accumulate a rank's rows and then combine the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evenkeel.jobs.data.dataset import ValidationSet
from evenkeel.jobs.data.features import Layout, Rows
from evenkeel.jobs.data.retrieval.candidates import Candidates
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.journal.events import Curve, Scores

Predictions = dict[str, Array]
"""`output`, `loss` and whatever else the objective gives, each with one entry a row."""


@dataclass(frozen=True)
class EvaluationContext:
    """What the metrics of one evaluation can use."""

    layout: Layout
    validation: ValidationSet
    predict: Callable[[Rows], Predictions]
    candidates: Candidates
    shared: dict[str, Any] = field(default_factory=dict)
    """Keeps what the metrics of the set and of its slices would each compute, such as item vectors."""


@dataclass
class MetricResult:
    values: Scores = field(default_factory=dict)
    curve: Curve | None = None
    classes: list[str] = field(default_factory=list)
    confusion: list[list[float]] = field(default_factory=list)
    """The weight of rows, by label and then by predicted class."""
    task_curves: dict[str, Curve] = field(default_factory=dict)
    details: Scores = field(default_factory=dict)
    """Further values, which are listed after all `values` and yield to a user's metric of the same name."""


def _merge_results(results: Sequence[MetricResult]) -> MetricResult:
    """Join the results of several metrics. If two give a value of the same name, the first counts."""
    merged = MetricResult()
    for values in (*(own.values for own in results), *(own.details for own in results)):
        merged.values |= {name: value for name, value in values.items() if name not in merged.values}
    for found in results:
        merged.curve = merged.curve or found.curve
        merged.task_curves |= found.task_curves
        if found.confusion:
            merged.classes, merged.confusion = found.classes, found.confusion
    return merged


class Metric:
    def update(self, rows: Rows, predictions: Predictions) -> None:
        raise NotImplementedError

    def result(self, comm: Communicator) -> MetricResult:
        """Return the same values on all ranks, with None for one that no row defines. Collective."""
        raise NotImplementedError


class MetricGroup(Metric):
    """Updates several metrics with the same rows. The result merges theirs, and counts those rows as `rows`."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics, self._rows = metrics, 0

    def update(self, rows: Rows, predictions: Predictions) -> None:
        if len(rows):
            self._rows += len(rows)
            for metric in self._metrics:
                metric.update(rows, predictions)

    def result(self, comm: Communicator) -> MetricResult:
        merged = _merge_results([metric.result(comm) for metric in self._metrics])
        merged.values["rows"] = sum(comm.all_gather_object(self._rows))
        return merged


class SumMetric(Metric):
    """A metric that follows from sums over rows."""

    def __init__(self, size: int | tuple[int, int]) -> None:
        self.sums = np.zeros(size)

    def result(self, comm: Communicator) -> MetricResult:
        return self.result_from_sums(np.sum(comm.all_gather_object(self.sums), axis=0))

    def result_from_sums(self, sums: Array) -> MetricResult:
        raise NotImplementedError


class MeanLoss(SumMetric):
    def __init__(self, name: str) -> None:
        super().__init__(2)
        self._name = name

    def update(self, rows: Rows, predictions: Predictions) -> None:
        weights = rows.weights.astype(np.float64)
        self.sums += weights @ predictions["loss"], weights.sum()

    def result_from_sums(self, sums: Array) -> MetricResult:
        return MetricResult({self._name: ratio(*sums)})


def ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
