"""Evaluates a validation set over all ranks. No prediction reaches a metric unchecked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from evenkeel.jobs.data.dataset import ValidationSet
from evenkeel.jobs.data.features import Layout, Rows
from evenkeel.jobs.data.order import share_of
from evenkeel.jobs.data.retrieval.candidates import Candidates
from evenkeel.jobs.data.slices import Slices
from evenkeel.jobs.evaluation.predictor import Predictor
from evenkeel.jobs.metrics.metric import EvaluationContext, MetricGroup, MetricResult, Predictions
from evenkeel.jobs.spec.data import Slice
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.journal.events import Scores
from evenkeel.monitor.recovery.bisection import bisect_rows

_BATCHES_A_READ = 16
_MAX_KEYS_A_RANK = 1000
AS_SERVED = "as_served"

# A set's slices do not change from one evaluation to the next.
_slices: WeakKeyDictionary[ValidationSet, Slices] = WeakKeyDictionary()


@dataclass
class _Counts:
    rows: int = 0
    out_of_range: int = 0
    nonfinite: int = 0
    nonfinite_keys: list[int] = field(default_factory=list)


@dataclass
class Report(MetricResult):
    """The result of an evaluation, which is equal on all ranks."""

    nonfinite_keys: list[int] = field(default_factory=list)
    """The keys of the first rows whose prediction or loss is not finite."""
    fault: Fault | None = None
    slices: dict[str, Scores] = field(default_factory=dict)


def slices_of(specs: Sequence[Slice], layout: Layout, validation: ValidationSet) -> Slices:
    if validation not in _slices:
        _slices[validation] = Slices(specs, layout, validation)
    return _slices[validation]


def slice_names(specs: Sequence[Slice], layout: Layout, validation: ValidationSet) -> list[str]:
    """Return the set's slices. With features that only training reads, all rows are also evaluated as served."""
    return [*([AS_SERVED] if layout.serving_values else []), *slices_of(specs, layout, validation).names]


def evaluate(
    predict: Predictor,
    validation: ValidationSet,
    comm: Communicator,
    candidates: Candidates,
    slices: Sequence[Slice] = (),
) -> Report:
    """Return the metrics of a validation set. Only retrieval metrics use `candidates`. Collective."""
    layout, counts = predict.layout, _Counts()
    context = EvaluationContext(layout, validation, predict, candidates)
    whole = MetricGroup(predict.bundle.metrics(context))
    parts = {
        name: MetricGroup(predict.bundle.metrics(context)) for name in slice_names(slices, layout, validation)
    }
    for batch in _batches(validation, predict.rows, comm):
        rows, predictions = _predict_finite_rows(predict, batch)
        counts.rows += len(rows)
        counts.nonfinite += len(batch) - len(rows)
        if len(rows) < len(batch) and len(counts.nonfinite_keys) < _MAX_KEYS_A_RANK:
            counts.nonfinite_keys += np.setdiff1d(batch.keys, rows.keys).tolist()
        if predict.bundle.output == "probability":
            counts.out_of_range += int(((predictions["output"] < 0) | (predictions["output"] > 1)).sum())
        if len(rows) and not counts.out_of_range:
            whole.update(rows, predictions)
            for name, mask in slices_of(slices, layout, validation).masks(rows).items():
                if name in parts:
                    parts[name].update(rows[mask], {key: values[mask] for key, values in predictions.items()})
            if layout.serving_values:
                parts[AS_SERVED].update(*_predict_finite_rows(predict, rows.as_served(layout)))
    all_counts = comm.all_gather_object(counts)
    report = Report(
        **vars(whole.result(comm)),
        nonfinite_keys=[key for own in all_counts for key in own.nonfinite_keys],
        fault=_fault(all_counts),
        slices={name: part.result(comm).values for name, part in parts.items()},
    )
    report.values["left_out_rows"] = sum(own.nonfinite for own in all_counts)
    if served := report.slices.get(AS_SERVED):
        served["left_out_rows"] = sum(own.rows + own.nonfinite for own in all_counts) - (served["rows"] or 0)
    return report


def _batches(validation: ValidationSet, size: int, comm: Communicator) -> Iterator[Rows]:
    mine = share_of(range(validation.size), comm.rank, comm.world_size)
    for start in mine[:: size * _BATCHES_A_READ]:
        positions = np.arange(start, min(start + size * _BATCHES_A_READ, mine.stop))
        rows = validation.rows.read(validation.keys(positions)).without(validation.rows.masked_keys)
        yield from (rows[first : first + size] for first in range(0, len(rows), size))


def _predict_finite_rows(predict: Predictor, rows: Rows) -> tuple[Rows, Predictions]:
    def attempt(some: Rows) -> tuple[Predictions, Array]:
        found = predict(some)
        return found, np.isfinite(found["output"]) & np.isfinite(found["loss"])

    predictions, is_finite = attempt(rows)
    if is_finite.all():
        return rows, predictions
    # A retry keeps a transient fault from removing rows from the metrics.
    predictions, is_finite = attempt(rows)
    if not is_finite.any():
        # In a model that mixes its rows, one bad row can make every output NaN.
        bisection = bisect_rows(
            len(rows), lambda some, filler: not attempt(rows[np.append(some, filler)])[1].all()
        )
        if len(bisection.healthy) and bisection.is_complete:
            rows = rows[bisection.healthy]
            predictions, is_finite = attempt(rows)
    return rows[is_finite], {name: values[is_finite] for name, values in predictions.items()}


def _fault(counts: list[_Counts]) -> Fault | None:
    if ranks := tuple(rank for rank, own in enumerate(counts) if own.out_of_range):
        what = "produced probabilities outside 0 to 1 in the evaluation"
        return Fault(kind="out_of_range", tensor="predictions", what=what, ranks=ranks)
    if sum(own.nonfinite - own.rows for own in counts) > 0:
        ranks = tuple(rank for rank, own in enumerate(counts) if own.nonfinite)
        what = "produced NaN or infinity for most rows of the evaluation"
        return Fault(kind="nonfinite", tensor="predictions", what=what, ranks=ranks)
    return None
