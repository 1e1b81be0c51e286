"""Metrics of a label that is a number."""

import numpy as np

from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.metrics.metric import MetricResult, Predictions, SumMetric, ratio
from evenkeel.monitor.common.arrays import Array


class RegressionErrors(SumMetric):
    """The mean errors in the label's unit, and R2. For a count, the output is the log of the mean."""

    def __init__(self, *, is_count: bool) -> None:
        super().__init__(7)
        self._is_count = is_count

    def update(self, rows: Rows, predictions: Predictions) -> None:
        labels, outputs = rows.labels.astype(np.float64), predictions["output"].astype(np.float64)
        predicted = np.exp(outputs) if self._is_count else outputs
        errors = predicted - labels
        deviances = 2 * (errors + labels * (np.log(np.where(labels > 0, labels, 1)) - outputs))
        columns = np.ones(len(labels)), errors**2, np.abs(errors), deviances, predicted, labels, labels**2
        self.sums += np.stack(columns) @ rows.weights

    def result_from_sums(self, sums: Array) -> MetricResult:
        weight, squared, absolute, deviance, predicted, actual, squares = sums
        mse = ratio(squared, weight)
        values = {"rmse": mse and mse**0.5, "mse": mse, "mae": ratio(absolute, weight)}
        # Labels that are all alike leave only rounding.
        variation = squares - actual**2 / weight if weight else 0.0
        values["r2"] = float(1 - squared / variation) if variation > 1e-12 * squares else None
        if self._is_count:
            values |= {"poisson_deviance": ratio(deviance, weight), "calibration": ratio(predicted, actual)}
        return MetricResult(values)
