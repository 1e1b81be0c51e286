"""Evaluates a validation set over all ranks. No prediction reaches a metric unchecked."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from evenkeel.jobs.data.dataset import Dataset, ValidationSet
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.order import share_of
from evenkeel.jobs.evaluation.predictor import Predictor
from evenkeel.jobs.metrics.metric import EvaluationContext, Metric, MetricResult, Predictions
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.recovery.bisection import bisect_rows

_BATCHES_A_READ = 16
_MAX_KEYS_A_RANK = 1000


@dataclass
class _Counts:
    rows: int = 0
    out_of_range: int = 0
    left_out: int = 0
    left_out_keys: list[int] = field(default_factory=list)


@dataclass
class Report(MetricResult):
    """The result of an evaluation, which is equal on all ranks."""

    left_out_keys: list[int] = field(default_factory=list)
    """The first of the rows whose prediction or loss is not finite."""
    fault: Fault | None = None


def evaluate(
    predict: Predictor, validation: ValidationSet, comm: Communicator, training_data: Callable[[], Dataset]
) -> Report:
    """Return the metrics of a validation set. Only retrieval metrics call `training_data`. Collective."""
    metrics, counts = (
        predict.bundle.metrics(EvaluationContext(predict.layout, validation, predict, training_data)),
        _Counts(),
    )
    for batch in _batches(validation, predict.rows, comm):
        rows, predictions = _predict_finite_rows(predict, batch)
        counts.rows += len(rows)
        counts.left_out += len(batch) - len(rows)
        if len(rows) < len(batch) and len(counts.left_out_keys) < _MAX_KEYS_A_RANK:
            counts.left_out_keys += np.setdiff1d(batch.keys, rows.keys).tolist()
        if predict.bundle.output == "probability":
            counts.out_of_range += int(((predictions["output"] < 0) | (predictions["output"] > 1)).sum())
        if len(rows) and not counts.out_of_range:
            for metric in metrics:
                metric.update(rows, predictions)
    return _report(metrics, comm.all_gather_object(counts), comm)


def _report(metrics: list[Metric], counts: list[_Counts], comm: Communicator) -> Report:
    report = Report(left_out_keys=[key for own in counts for key in own.left_out_keys], fault=_fault(counts))
    for found in [metric.result(comm) for metric in metrics]:
        report.values |= {name: value for name, value in found.values.items() if name not in report.values}
        report.curve = report.curve or found.curve
        if found.confusion:
            report.classes, report.confusion = found.classes, found.confusion
    report.values |= {
        "rows": sum(own.rows for own in counts),
        "left_out_rows": sum(c.left_out for c in counts),
    }
    return report


def _batches(validation: ValidationSet, size: int, comm: Communicator) -> Iterator[Rows]:
    mine = share_of(range(validation.size), comm.rank, comm.world_size)
    for start in mine[:: size * _BATCHES_A_READ]:
        positions = np.arange(start, min(start + size * _BATCHES_A_READ, mine.stop))
        rows = validation.rows.read(validation.keys(positions)).without(validation.rows.set_aside)
        yield from (rows[first : first + size] for first in range(0, len(rows), size))


def _predict_finite_rows(predict: Predictor, rows: Rows) -> tuple[Rows, Predictions]:
    def attempt(some: Rows) -> tuple[Predictions, Array]:
        found = predict(some)
        return found, np.isfinite(found["output"]) & np.isfinite(found["loss"])

    predictions, is_finite = attempt(rows)
    if is_finite.all():
        return rows, predictions
    # Once more, so that a transient fault costs no rows.
    predictions, is_finite = attempt(rows)
    if not is_finite.any():
        # In a model that mixes its rows, one can spoil them all.
        sorting = bisect_rows(
            len(rows), lambda some, filler: not attempt(rows[np.append(some, filler)])[1].all()
        )
        if len(sorting.healthy) and sorting.is_complete:
            rows = rows[sorting.healthy]
            predictions, is_finite = attempt(rows)
    return rows[is_finite], {name: values[is_finite] for name, values in predictions.items()}


def _fault(counts: list[_Counts]) -> Fault | None:
    if ranks := tuple(rank for rank, own in enumerate(counts) if own.out_of_range):
        what = "produced probabilities outside 0 to 1 in the evaluation"
        return Fault(kind="out_of_range", tensor="predictions", what=what, ranks=ranks)
    if sum(own.left_out - own.rows for own in counts) > 0:
        ranks = tuple(rank for rank, own in enumerate(counts) if own.left_out)
        what = "produced NaN or infinity for most rows of the evaluation"
        return Fault(kind="nonfinite", tensor="predictions", what=what, ranks=ranks)
    return None
