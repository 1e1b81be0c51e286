"""Scores of a model that predicts each token from the true ones before it."""

import math

import numpy as np

from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.metrics.metric import MetricResult, Predictions, SumMetric, ratio
from evenkeel.monitor.common.arrays import Array

_MOST_NATS = 700


class Perplexity(SumMetric):
    """A row is `exact` if every token is the likeliest one, which is when greedy decoding writes it."""

    def __init__(self, *, scores_whole_rows: bool) -> None:
        super().__init__(5)
        self._scores_whole_rows = scores_whole_rows

    def update(self, rows: Rows, predictions: Predictions) -> None:
        tokens, right = predictions["tokens"], predictions["right_tokens"]
        columns = tokens, tokens * predictions["loss"], right, np.ones(len(rows)), right == tokens
        self.sums += np.stack(columns) @ rows.weights

    def result_from_sums(self, sums: Array) -> MetricResult:
        tokens, nats, right, rows, exact = sums
        loss = ratio(nats, tokens)
        scores = {
            "perplexity": None if loss is None else math.exp(min(loss, _MOST_NATS)),
            "logloss": loss,
            "accuracy": ratio(right, tokens),
        }
        return MetricResult(scores | ({"exact": ratio(exact, rows)} if self._scores_whole_rows else {}))
