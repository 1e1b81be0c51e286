"""The metrics of a user's model file."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.metrics.metric import Metric, MetricResult, Predictions
from evenkeel.jobs.user_errors import reporting_user_errors
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator


class KerasMetrics(Metric):
    """Feeds labels and predictions to Keras metrics. Their states are sums, so the ranks' states add up.

    The states are kept here, since a set and its slices share the user's objects.
    """

    def __init__(
        self, metrics: dict[str, Any], to_predictions: Callable[[Array], Array], source_file: str
    ) -> None:
        self._metrics, self._to_predictions, self._source_file = metrics, to_predictions, source_file
        self._states: dict[str, list[Array]] = {}

    def update(self, rows: Rows, predictions: Predictions) -> None:
        predicted = self._to_predictions(predictions["output"]).astype(np.float32)
        with reporting_user_errors(self._source_file):
            for name, metric in self._metrics.items():
                _restore(metric, self._states.get(name, []))
                metric.update_state(rows.labels[:, None], predicted[:, None], rows.weights)
                self._states[name] = [variable.numpy() for variable in metric.variables]

    def result(self, comm: Communicator) -> MetricResult:
        result = MetricResult()
        with reporting_user_errors(self._source_file):
            for name, metric in self._metrics.items():
                states = [
                    state for state in comm.all_gather_object(self._states.get(name)) if state is not None
                ]
                _restore(
                    metric,
                    [np.sum(values, axis=0, dtype=values[0].dtype) for values in zip(*states, strict=True)],
                )
                local_value = float(np.mean(metric.result())) if name in self._states else math.nan
                finite = [value for value in comm.all_gather_object(local_value) if math.isfinite(value)]
                result.values[name] = finite[0] if finite else None
        return result


def _restore(metric: Any, state: list[Array]) -> None:
    if not state:
        metric.reset_state()
    for variable, value in zip(metric.variables, state, strict=False):
        variable.assign(value)
