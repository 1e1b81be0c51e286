"""The metrics of a user's model file."""

import math
from typing import Any

import numpy as np

from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.metrics.binary import to_probabilities
from evenkeel.jobs.metrics.metric import Metric, MetricResult, Predictions
from evenkeel.jobs.user_errors import reporting_user_errors
from evenkeel.monitor.distributed.communicator import Communicator


class KerasMetrics(Metric):
    """Feeds labels and probabilities to Keras metrics. Their states are sums, so the ranks' states add up."""

    def __init__(self, metrics: dict[str, Any], are_logits: bool, source_file: str) -> None:
        self._metrics, self._are_logits, self._source_file = metrics, are_logits, source_file
        self._has_rows = False
        for metric in metrics.values():
            metric.reset_state()

    def update(self, rows: Rows, predictions: Predictions) -> None:
        probabilities = to_probabilities(predictions["output"], self._are_logits).astype(np.float32)
        self._has_rows = True
        with reporting_user_errors(self._source_file):
            for metric in self._metrics.values():
                metric.update_state(rows.labels[:, None], probabilities[:, None], rows.weights)

    def result(self, comm: Communicator) -> MetricResult:
        result = MetricResult()
        with reporting_user_errors(self._source_file):
            for name, metric in self._metrics.items():
                local_state = [variable.numpy() for variable in metric.variables] if self._has_rows else None
                states = [state for state in comm.all_gather_object(local_state) if state is not None]
                for variable, values in zip(metric.variables, zip(*states, strict=True), strict=False):
                    variable.assign(sum(values))
                local_value = float(np.mean(metric.result())) if self._has_rows else math.nan
                finite = [value for value in comm.all_gather_object(local_value) if math.isfinite(value)]
                result.values[name] = finite[0] if finite else None
        return result
