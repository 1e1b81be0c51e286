"""Metrics of a model that predicts each token from the true ones before it."""

import math

import numpy as np

from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.metrics.metric import MetricResult, Predictions, SumMetric, ratio
from evenkeel.monitor.common.arrays import Array

_MAX_LOG_LOSS = 700


class Perplexity(SumMetric):
    """A row is `exact` if every token is the most likely one, which is when greedy decoding gives it."""

    def __init__(self, *, with_exact_match: bool) -> None:
        super().__init__(5)
        self._with_exact_match = with_exact_match

    def update(self, rows: Rows, predictions: Predictions) -> None:
        tokens, correct = predictions["tokens"], predictions["correct_tokens"]
        columns = tokens, tokens * predictions["loss"], correct, np.ones(len(rows)), correct == tokens
        self.sums += np.stack(columns) @ rows.weights

    def result_from_sums(self, sums: Array) -> MetricResult:
        tokens, total_loss, correct, rows, exact = sums
        loss = ratio(total_loss, tokens)
        values = {
            "perplexity": None if loss is None else math.exp(min(loss, _MAX_LOG_LOSS)),
            "logloss": loss,
            "accuracy": ratio(correct, tokens),
        }
        return MetricResult(values | ({"exact": ratio(exact, rows)} if self._with_exact_match else {}))
