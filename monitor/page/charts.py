"""The numbers behind each chart, as JSON. Their size does not grow with the steps or the ranks."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from evenkeel.monitor.journal.events import Curve, Evaluated
from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.page.buckets import HIGH, LOW, MEAN, Bucket, Values, stack_buckets
from evenkeel.monitor.page.formatting import title
from evenkeel.monitor.page.history import History
from evenkeel.monitor.page.series import Series

Json = dict[str, Any]

MAX_RANK_CURVES = 16
MAX_INCIDENTS = 200
_MAX_OUTLIERS = 4
_MAX_REQUESTED = 8
# How far above the median rank a rank must peak to be drawn as an outlier.
_OUTLIER_RATIO = {"loss": 1.5, "gradient_norm": 3.0}


def build_chart_data(history: History, state: RunState, requested_ranks: Sequence[int] = ()) -> Json:
    """Each curve has a `kept` line, and one `discarded` line for each segment that a rollback discarded."""
    ranks = max([state.ranks, *(bucket.values.shape[1] for bucket in _all_buckets(history.loss))])
    auc = [("training rows", history.training_auc), *history.auc_by_set.items()]
    if history.loss_by_task and _charted_metric(history) != "auc":
        del auc[0]
    with warnings.catch_warnings():
        # A window in which no rank had rows has no median, which is expected.
        warnings.simplefilter("ignore", RuntimeWarning)
        by_rank = _rank_charts(history, ranks, requested_ranks)
    return {
        "ranks": ranks,
        "is_aggregate": ranks > MAX_RANK_CURVES,
        "step": state.step,
        "metric_title": title(_charted_metric(history)),
        "curves": {
            **by_rank,
            "auc": [_curve(name, series) for name, series in auc],
            "task_loss": [_curve(f"task {name}", series) for name, series in history.loss_by_task.items()],
            "learning_rate": [_curve("learning rate", history.learning_rate)],
            "throughput": [_curve("examples a second", history.throughput)],
        },
        "discarded_spans": history.discarded_spans,
        "checkpoints": [{"step": mark.step, "status": mark.status} for mark in history.checkpoints],
        "incidents": [
            incident.model_dump(include={"number", "step", "cause", "action"})
            for incident in state.incidents[-MAX_INCIDENTS:]
            if incident.guard == history.charted_guard
        ],
        "roc": [
            {"name": name, "x": rounded(roc.false_positive_rate), "y": rounded(roc.true_positive_rate)}
            for name, roc in (state.evaluation.curves if state.evaluation else {}).items()
        ],
        "calibration": [
            {"name": name, "x": rounded(curve.mean_prediction), "y": rounded(curve.label_rate)}
            for name, curve in probability_curves(state.evaluation).items()
            if curve.mean_prediction
        ],
    }


def _charted_metric(history: History) -> str:
    """Return the metric's name without its task's, which the curves have."""
    task, _, metric = history.score_name.rpartition("_")
    return metric if task in history.loss_by_task else history.score_name


def probability_curves(evaluation: Evaluated | None) -> dict[str, Curve]:
    """Return the curves of the sets whose outputs are probabilities, which a retrieval model's are not."""
    if evaluation is None:
        return {}
    return {
        name: curve
        for name, curve in evaluation.curves.items()
        if "ranked_rows" not in evaluation.metrics.get(name, ())
    }


def _rank_charts(history: History, ranks: int, requested: Sequence[int]) -> Json:
    all_series = {"loss": history.loss, "gradient_norm": history.gradient_norm}
    if ranks <= MAX_RANK_CURVES:
        return {
            chart: [_curve(f"rank {rank}", series, rank) for rank in range(ranks)]
            for chart, series in all_series.items()
        }
    peak_ratio = np.fmax.reduce(
        [_peak_ratio(series, ranks) / _OUTLIER_RATIO[chart] for chart, series in all_series.items()]
    )
    outliers = [rank for rank in np.argsort(-peak_ratio)[:_MAX_OUTLIERS].tolist() if peak_ratio[rank] > 1]
    others = [rank for rank in dict.fromkeys(requested) if 0 <= rank < ranks and rank not in outliers]
    drawn = sorted(outliers) + others[-_MAX_REQUESTED:]
    return {
        chart: [_aggregate_curve(series, ranks), *(_curve(f"rank {rank}", series, rank) for rank in drawn)]
        for chart, series in all_series.items()
    }


def _peak_ratio(series: Series, ranks: int) -> Values:
    """Return, for each rank, the highest ratio of its peak to the median rank's peak in any bucket."""
    highs = stack_buckets(_all_buckets(series), ranks)[:, HIGH, :ranks]
    ratios = highs / np.abs(np.nanmedian(highs, axis=1, keepdims=True))
    return np.asarray(np.fmax.reduce(ratios, axis=0, initial=0))


def _curve(name: str, series: Series, column: int = 0) -> Json:
    def line(buckets: list[Bucket]) -> Json:
        values = np.full((len(buckets), 4), np.nan)
        for row, bucket in zip(values, buckets, strict=True):
            if column < bucket.values.shape[1]:
                row[:] = bucket.values[:, column]
        return _line(buckets, values[:, LOW], values[:, MEAN], values[:, HIGH])

    return {"name": name, "kept": line(series.kept), "discarded": [line(each) for each in series.discarded]}


def _aggregate_curve(series: Series, ranks: int) -> Json:
    """Return the curve of the median rank, with a band between the extremes of all ranks."""

    def line(buckets: list[Bucket]) -> Json:
        stack = stack_buckets(buckets)
        low, high = np.fmin.reduce(stack[:, LOW], axis=1), np.fmax.reduce(stack[:, HIGH], axis=1)
        highest_rank = np.nan_to_num(stack[:, HIGH], nan=-np.inf).argmax(axis=1).tolist()
        median = np.nanmedian(stack[:, MEAN], axis=1)
        return _line(buckets, low, median, high) | {"highest_rank": highest_rank}

    lines = {"kept": line(series.kept), "discarded": [line(each) for each in series.discarded]}
    return {"name": f"all {ranks:,} ranks", "is_aggregate": True, **lines}


def _line(buckets: list[Bucket], low: Any, mean: Any, high: Any) -> Json:
    return {
        "first": [bucket.first for bucket in buckets],
        "last": [bucket.last for bucket in buckets],
        "low": rounded(low.tolist()),
        "mean": rounded(mean.tolist()),
        "high": rounded(high.tolist()),
    }


def rounded(numbers: Sequence[float | None]) -> list[float | None]:
    return [
        float(f"{number:.5g}") if number is not None and math.isfinite(number) else None for number in numbers
    ]


def _all_buckets(series: Series) -> list[Bucket]:
    return [bucket for segment in (series.kept, *series.discarded) for bucket in segment]
