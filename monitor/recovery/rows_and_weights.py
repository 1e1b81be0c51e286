"""Decides between a step's rows and the weights, by running the failing rows and healthy ones on earlier weights."""

import math
from operator import attrgetter

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.health.faults import numerical_fault
from evenkeel.monitor.health.statistics import is_worse, mean_loss
from evenkeel.monitor.health.step_stats import Health
from evenkeel.monitor.recovery.bad_data import blame_rows, blame_step
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.divergence import blame_weights
from evenkeel.monitor.recovery.investigation import (
    Investigation,
    checkpoint_name,
    loss_in_words,
    result_in_words,
)
from evenkeel.monitor.recovery.protocols import ReplayableStep
from evenkeel.monitor.recovery.row_search import RowSearch, search_rows
from evenkeel.monitor.recovery.shift import explain_spike

# A finite row is blamed only with an input this many times beyond its column's range. A row that cannot be trained
# on at all needs less.
_FINITE_EXCESS, _NONFINITE_EXCESS = 10.0, 2.0
# A script's range comes from a few recent batches, which are narrow if its rows are sorted.
_FINITE_EXCESS_IN_A_SCRIPT = 100.0
# Weights have blown up for some rows if those cost this many times what they did on earlier weights.
_BLOWN_UP = 100.0
_MAX_OUTLIER_SHARE = 0.1
_WORSE_MARGIN = 0.25


def vary_rows_and_weights(case: Investigation, replayable: ReplayableStep) -> Diagnosis:
    """Diagnose a step that fails again whenever it is run, on any rank. Collective."""
    is_finite = not case.fault.is_fatal
    max_share = _MAX_OUTLIER_SHARE if is_finite else 1.0
    rows = search_rows(replayable, case.is_faulty, case.comm, max_share, is_first_step=case.step == 1)
    origin, now = None if is_finite else rows.find_origin(), _measure(case, rows)
    if rows.is_few:
        case.evidence.append(
            f"{rows.count} of {rows.rows_in_step:,} rows {'fails' if rows.count == 1 else 'fail'} alone, "
            f"with {result_in_words(now)}, and the step is healthy without them."
        )
    else:
        case.evidence.append("Most rows fail alone." if rows.most_fail else "No small set of rows causes it.")
    if rows.is_few and origin and _is_known_fault(case, rows, origin):
        return blame_rows(case, rows, rows.bad, origin=origin, is_provisional=True)

    checkpoint = next(step for step in case.checkpoints if case.weights.load_checkpoint(step))
    growth = _growth_since(case, rows, now, checkpoint)
    if growth > 1 + _WORSE_MARGIN or is_finite or not rows.is_few:
        then, reference = _run_reference(case, checkpoint)
        if growth > 1 + _WORSE_MARGIN and is_worse(reference, then, _WORSE_MARGIN):
            severity = mean_loss(reference) / (abs(mean_loss(then)) or 1.0)
            return blame_weights(case, rows, checkpoint, origin=origin, severity=severity)

    healthy_at = checkpoint if growth >= _BLOWN_UP else None
    if healthy_at is None and checkpoint and (not is_finite or case.fault.excess >= _FINITE_EXCESS):
        healthy_at = _find_healthy_checkpoint(case, rows, now, checkpoint)
    elif healthy_at is None and not is_finite and not rows.is_few:
        case.weights.load_checkpoint(0)
    if healthy_at is None and not is_finite:
        return _blame_rows_that_always_fail(case, rows, origin)

    case.weights.load_present()
    least_excess = _FINITE_EXCESS if is_finite else _NONFINITE_EXCESS
    if is_finite and case.is_script:
        least_excess = _FINITE_EXCESS_IN_A_SCRIPT
    sample = case.sample_numbers if len(case.sample_numbers) else replayable.numbers()
    outliers, excess = rows.outliers(sample, least_excess)
    if excess >= least_excess:
        case.evidence.append(f"An input of theirs lies {excess:,.0f} times beyond the range of its column.")
        if rows.is_few:
            return blame_rows(case, rows, outliers, origin=origin, is_provisional=not is_finite)
        return blame_step(case, rows, origin=origin)
    if healthy_at is not None:
        return blame_weights(case, rows, healthy_at, origin=origin, is_few_rows=rows.is_few)
    return explain_spike(case, rows)


def _measure(case: Investigation, rows: RowSearch) -> list[Health]:
    return [health.of_task(case.task) for health in rows.measure(is_script=case.is_script)]


def _is_known_fault(case: Investigation, rows: RowSearch, origin: str) -> bool:
    """Return whether this op and column are proven to be a fault of the data.

    Loading earlier weights is slow with large tables, so the proof is repeated only each time that the count doubles.
    """
    columns = {row.column for row in rows.describe(rows.bad[:1])}
    key = origin, min(columns, key=str)
    if len(columns) > 1 or key[1] is None or key not in case.proven_faults:
        return False
    case.proven_faults[key] += 1
    if case.proven_faults[key].bit_count() == 1:
        return False
    case.evidence.append(
        f"Earlier rows that failed at the same op for their {key[1]} also failed on fresh weights."
    )
    return True


def _growth_since(case: Investigation, rows: RowSearch, now: list[Health], checkpoint: int) -> float:
    """Return how many times the rows' loss or gradient is what it is on the loaded weights.

    That is infinite if they are finite only there, and 0 if they are not finite there.
    """
    then = _measure(case, rows)
    subject = "the failing rows" if rows.is_few else "the step's rows"
    case.evidence.append(f"On {checkpoint_name(checkpoint)}, {subject} give {result_in_words(then)}.")
    if numerical_fault(now) or numerical_fault(then):
        return 0.0 if numerical_fault(then) else math.inf
    return max(
        sum(abs(measure(own)) for own in now) / (sum(abs(measure(own)) for own in then) or math.inf)
        for measure in (attrgetter("loss"), attrgetter("gradient_norm"))
    )


def _run_reference(case: Investigation, checkpoint: int) -> tuple[Array, Array]:
    """Return the losses of rows that trained well on the loaded checkpoint, and on the present weights."""
    then = case.step_losses(case.reference)
    case.weights.load_present()
    now = case.step_losses(case.reference)
    if case.reference:
        case.evidence.append(
            f"The rows of the {counted(len(case.reference), 'step')} before it, which trained well, now give "
            f"{loss_in_words(mean_loss(now))}, against {loss_in_words(mean_loss(then))} "
            f"on {checkpoint_name(checkpoint)}."
        )
    return then, now


def _find_healthy_checkpoint(
    case: Investigation, rows: RowSearch, now: list[Health], before: int
) -> int | None:
    """Return the latest earlier weights on which the rows are healthy, or None if not even fresh ones are."""
    case.weights.load_checkpoint(0)
    if _growth_since(case, rows, now, 0) < _BLOWN_UP:
        return None
    between = (step for step in case.checkpoints if 0 < step < before and case.weights.load_checkpoint(step))
    return next((step for step in between if _growth_since(case, rows, now, step) >= _BLOWN_UP), 0)


def _blame_rows_that_always_fail(case: Investigation, rows: RowSearch, origin: str | None) -> Diagnosis:
    """Blame rows that are not finite even on fresh weights, which must be loaded."""
    if not rows.is_few:
        if case.reference and math.isinf(mean_loss(case.step_losses(case.reference))):
            return _blame_process(case, origin)
        case.weights.load_present()
        return blame_step(case, rows, origin=origin)
    always_bad, count = rows.still_failing()
    case.weights.load_present()
    diagnosis = blame_rows(case, rows, always_bad if count else rows.bad, origin=origin)
    for row in diagnosis.bad_rows if origin else ():
        case.proven_faults.setdefault((origin, row.column), 1)
    return diagnosis


def _blame_process(case: Investigation, origin: str | None) -> Diagnosis:
    """Neither rows nor weights matter, so the process has changed. A job's only rank is worth a restart."""
    case.evidence.append("Rows that trained well now give NaN or infinity even on fresh weights.")
    if case.comm.world_size > 1 or case.is_script:
        case.evidence.append(
            "No single rank is to blame, so the model depends on more than its rows and weights."
        )
        return case.conclude("model", origin=origin)
    return case.conclude("hardware", origin=origin, restore_up_to=case.checkpoints[0])
