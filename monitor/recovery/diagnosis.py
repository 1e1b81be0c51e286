"""Finds the cause of a fault by running its step again. It runs on all ranks together, and only after a fault."""

from dataclasses import dataclass, field, replace

import numpy as np

from evenkeel.monitor.common.arrays import Arrays
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.checker import HealthChecker
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.health.step_stats import Health
from evenkeel.monitor.journal.events import Cause
from evenkeel.monitor.recovery.bisection import bisect_rows
from evenkeel.monitor.recovery.protocols import BadRow, CoupledStep, ReplayableStep

# So few rows say nothing about "most": the last batch of an epoch may be one bad row.
_TINY_BATCH_ROWS = 4
# Weights that have blown up give many rows a huge loss. Outliers in the data are rare.
_OUTLIERS_PER_ROW, _MIN_OUTLIERS = 0.02, 8
_NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    step: int
    fault: Fault
    cause: Cause
    bad_rows: tuple[BadRow, ...] = ()
    rows_in_step: int = 0
    most_rows_fail: bool = False
    origin: str | None = None
    """The first layer or op that is not finite."""

    @property
    def rank(self) -> int | None:
        return self.fault.ranks[0] if self.fault.ranks else None


@dataclass(frozen=True)
class _RankResult:
    """What one rank found in its own rows."""

    rows: int
    rest: Health
    bad: int = 0
    most_fail: bool = False
    bad_rows: list[BadRow] = field(default_factory=list)
    origin: str | None = None


def diagnose(
    step: int,
    fault: Fault,
    attempt: ReplayableStep | None,
    *,
    comm: Communicator,
    checker: HealthChecker,
    arrays: Arrays,
) -> Diagnosis:
    """Return the cause. Without a step to rerun, as after an evaluation, only the state is checked. Collective."""
    if fault.kind == "broken_weights":
        return Diagnosis(step=step, fault=fault, cause="corruption")
    if broken := checker.check_weights(arrays, comm):
        return Diagnosis(step=step, fault=broken, cause="corruption")
    if attempt is None or fault.kind == "trend":
        return Diagnosis(
            step=step, fault=fault, cause="model" if fault.kind == "out_of_range" else "divergence"
        )

    again = comm.all_gather_object(
        attempt.rerun()
        if isinstance(attempt, CoupledStep)
        else attempt.measure(np.arange(attempt.size), _NO_ROWS)
    )
    repeated = checker.check_rerun(again)
    if repeated is None:
        return Diagnosis(step=step, fault=fault, cause="transient")
    if repeated.kind == "out_of_range":
        return Diagnosis(step=step, fault=repeated, cause="model")
    results = comm.all_gather_object(_search(attempt, again[comm.rank], checker))
    return _conclude(step, repeated, results, checker)


def _search(attempt: ReplayableStep, whole: Health, checker: HealthChecker) -> _RankResult:
    def is_faulty(health: Health) -> bool:
        return checker.check_rerun([health]) is not None

    symptom = checker.check_rerun([whole])
    if symptom is None:
        return _RankResult(attempt.size, whole)
    most = max(_MIN_OUTLIERS, int(_OUTLIERS_PER_ROW * attempt.size)) if symptom.kind == "spike" else None
    rows = bisect_rows(attempt.size, lambda rows, filler: is_faulty(attempt.measure(rows, filler)), most)
    origin = None
    if symptom.kind == "nonfinite":
        suspects = rows.bad[:1] if len(rows.bad) else np.arange(attempt.size)
        origin = attempt.find_nonfinite_op(suspects, rows.healthy)
    if not rows.is_complete:
        return _RankResult(attempt.size, whole, len(rows.bad), most_fail=rows.most_fail, origin=origin)
    bad_rows = attempt.describe_rows(rows.bad, rows.healthy, is_faulty)
    rest = attempt.measure(rows.healthy, _NO_ROWS)
    return _RankResult(attempt.size, rest, len(rows.bad), bad_rows=bad_rows, origin=origin)


def _conclude(step: int, fault: Fault, results: list[_RankResult], checker: HealthChecker) -> Diagnosis:
    rows, bad = sum(found.rows for found in results), sum(found.bad for found in results)
    is_tiny = rows <= _TINY_BATCH_ROWS and step > 1
    most_fail = any(found.most_fail for found in results) or (2 * bad > rows and not is_tiny)
    diagnosis = Diagnosis(
        step=step,
        fault=fault,
        cause="model" if step == 1 else "divergence",
        rows_in_step=rows,
        most_rows_fail=most_fail,
        origin=next((found.origin for found in results if found.origin), None),
    )
    rest = [found.rest for found in results]
    if most_fail or not bad or checker.check_rerun(rest) or not checker.has_usual_spread(rest):
        return diagnosis
    blamed = tuple(rank for rank, found in enumerate(results) if found.bad)
    # Several ranks may have borrowed the same row.
    by_row = {(own.key, own.file, own.line): own for found in results for own in found.bad_rows}
    bad_rows = tuple(by_row.values())
    return replace(diagnosis, cause="data", bad_rows=bad_rows, fault=replace(fault, ranks=blamed))
