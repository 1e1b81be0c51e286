"""The numbers behind each chart, as JSON. Their size follows neither the steps nor the ranks of a run."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.page.buckets import HIGH, LOW, MEAN, Bucket, Values, stacked
from evenkeel.monitor.page.formatting import title
from evenkeel.monitor.page.history import History
from evenkeel.monitor.page.series import Series

Json = dict[str, Any]

MOST_RANK_CURVES = 16
MOST_INCIDENTS = 200
_OUTLIERS = 4
_MOST_ASKED = 8
# How far above the median rank a rank must peak to be drawn unasked, and to count as a spike.
_OUTLIER_RATIO = {"loss": 1.5, "gradient_norm": 3.0}


def chart_data(history: History, state: RunState, asked_ranks: Sequence[int] = ()) -> Json:
    """Each curve has a `kept` line, and one `discarded` line for each stretch that the run went back on."""
    ranks = max([state.ranks, *(bucket.values.shape[1] for bucket in _all_buckets(history.loss))])
    auc = [("training rows", history.training_auc), *history.auc_by_set.items()]
    with warnings.catch_warnings():
        # A window in which no rank had rows has no median, which is no news.
        warnings.simplefilter("ignore", RuntimeWarning)
        by_rank = _rank_charts(history, ranks, asked_ranks)
    return {
        "ranks": ranks,
        "is_crowd": ranks > MOST_RANK_CURVES,
        "step": state.step,
        "score_title": title(history.score_name),
        "curves": {
            **by_rank,
            "auc": [_curve(name, trail) for name, trail in auc],
            "learning_rate": [_curve("learning rate", history.learning_rate)],
            "throughput": [_curve("examples a second", history.throughput)],
        },
        "discarded_spans": history.discarded_spans,
        "checkpoints": [{"step": mark.step, "status": mark.status} for mark in history.checkpoints],
        "incidents": [
            incident.model_dump(include={"number", "step", "cause", "action"})
            for incident in state.incidents[-MOST_INCIDENTS:]
        ],
        "roc": [
            {"name": name, "x": _listed(curve.false_positive_rate), "y": _listed(curve.true_positive_rate)}
            for name, curve in (state.evaluation.curves if state.evaluation else {}).items()
        ],
    }


def _rank_charts(history: History, ranks: int, asked: Sequence[int]) -> Json:
    trails = {"loss": history.loss, "gradient_norm": history.gradient_norm}
    if ranks <= MOST_RANK_CURVES:
        return {
            chart: [_curve(f"rank {rank}", trail, rank) | {"rank": rank} for rank in range(ranks)]
            for chart, trail in trails.items()
        }
    excess = np.fmax.reduce(
        [_excess(trail, ranks) / _OUTLIER_RATIO[chart] for chart, trail in trails.items()]
    )
    outliers = [rank for rank in np.argsort(-excess)[:_OUTLIERS].tolist() if excess[rank] > 1]
    others = [rank for rank in dict.fromkeys(asked) if 0 <= rank < ranks and rank not in outliers]
    drawn = sorted(outliers) + others[-_MOST_ASKED:]
    return {
        chart: [
            _crowd_curve(trail, ranks),
            *(_curve(f"rank {rank}", trail, rank) | {"rank": rank} for rank in drawn),
        ]
        for chart, trail in trails.items()
    }


def _excess(trail: Series, ranks: int) -> Values:
    """For each rank, the most by which its peak ever was a multiple of the median rank's."""
    highs = stacked(_all_buckets(trail), ranks)[:, HIGH, :ranks]
    ratios = highs / np.abs(np.nanmedian(highs, axis=1, keepdims=True))
    return np.asarray(np.fmax.reduce(ratios, axis=0, initial=0))


def _curve(name: str, trail: Series, column: int = 0) -> Json:
    def line(buckets: list[Bucket]) -> Json:
        values = np.full((len(buckets), 4), np.nan)
        for row, bucket in zip(values, buckets, strict=True):
            if column < bucket.values.shape[1]:
                row[:] = bucket.values[:, column]
        return _line(buckets, values[:, LOW], values[:, MEAN], values[:, HIGH])

    return {"name": name, "kept": line(trail.kept), "discarded": [line(each) for each in trail.discarded]}


def _crowd_curve(trail: Series, ranks: int) -> Json:
    """The median rank, between the extremes of all ranks."""

    def line(buckets: list[Bucket]) -> Json:
        stack = stacked(buckets)
        low, high = np.fmin.reduce(stack[:, LOW], axis=1), np.fmax.reduce(stack[:, HIGH], axis=1)
        highest_rank = np.nan_to_num(stack[:, HIGH], nan=-np.inf).argmax(axis=1).tolist()
        return _line(buckets, low, np.nanmedian(stack[:, MEAN], axis=1), high) | {
            "highest_rank": highest_rank
        }

    lines = {"kept": line(trail.kept), "discarded": [line(each) for each in trail.discarded]}
    return {"name": f"all {ranks:,} ranks", "is_crowd": True, **lines}


def _line(buckets: list[Bucket], low: Any, mean: Any, high: Any) -> Json:
    return {
        "first": [bucket.first for bucket in buckets],
        "last": [bucket.last for bucket in buckets],
        "low": _listed(low.tolist()),
        "mean": _listed(mean.tolist()),
        "high": _listed(high.tolist()),
    }


def _listed(numbers: Sequence[float]) -> list[float | None]:
    return [float(f"{number:.5g}") if math.isfinite(number) else None for number in numbers]


def _all_buckets(trail: Series) -> list[Bucket]:
    return [bucket for stretch in (trail.kept, *trail.discarded) for bucket in stretch]
