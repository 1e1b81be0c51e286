"""From a symptom to its cause. Runs only after a fault, on all ranks together."""

from dataclasses import dataclass, field, replace

import numpy as np

from evenkeel.monitor.common.arrays import Arrays
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.checker import HealthChecker
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.health.step_stats import Health
from evenkeel.monitor.journal.events import Cause
from evenkeel.monitor.recovery.bisection import sort_rows
from evenkeel.monitor.recovery.protocols import BadRow, Coupled, ReplayableStep

# So few rows say nothing about "most": the last batch of an epoch may be one bad row.
_TINY_BATCH_ROWS = 4
# Weights that have blown up give many rows a huge loss. Outliers in the data are rare.
_OUTLIERS_PER_ROW, _LEAST_OUTLIERS = 0.02, 8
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
class _Finding:
    """What one rank found in its own rows."""

    rows: int
    rest: Health
    guilty: int = 0
    most_fail: bool = False
    bad_rows: list[BadRow] = field(default_factory=list)
    origin: str | None = None


def diagnose(
    step: int,
    fault: Fault,
    attempt: ReplayableStep | None,
    *,
    comm: Communicator,
    inspector: HealthChecker,
    state: Arrays,
) -> Diagnosis:
    """Collective. Without an attempt, as after a failed evaluation, only the state can be examined."""
    if fault.kind == "broken_weights":
        return Diagnosis(step=step, fault=fault, cause="corruption")
    if broken := inspector.scan(state, comm):
        return Diagnosis(step=step, fault=broken, cause="corruption")
    if attempt is None or fault.kind == "trend":
        return Diagnosis(
            step=step, fault=fault, cause="model" if fault.kind == "out_of_range" else "divergence"
        )

    again = comm.all_gather_object(
        attempt.repeat()
        if isinstance(attempt, Coupled)
        else attempt.measure(np.arange(attempt.size), _NO_ROWS)
    )
    repeated = inspector.judge(again)
    if repeated is None:
        return Diagnosis(step=step, fault=fault, cause="transient")
    if repeated.kind == "out_of_range":
        return Diagnosis(step=step, fault=repeated, cause="model")
    findings = comm.all_gather_object(_search(attempt, again[comm.rank], inspector))
    return _weigh(step, repeated, findings, inspector)


def _search(attempt: ReplayableStep, whole: Health, inspector: HealthChecker) -> _Finding:
    def fails(health: Health) -> bool:
        return inspector.judge([health]) is not None

    symptom = inspector.judge([whole])
    if symptom is None:
        return _Finding(attempt.size, whole)
    most = max(_LEAST_OUTLIERS, int(_OUTLIERS_PER_ROW * attempt.size)) if symptom.kind == "spike" else None
    rows = sort_rows(attempt.size, lambda rows, beside: fails(attempt.measure(rows, beside)), most)
    origin = None
    if symptom.kind == "nonfinite":
        suspects = rows.guilty[:1] if len(rows.guilty) else np.arange(attempt.size)
        origin = attempt.locate(suspects, rows.cleared)
    if not rows.is_whole:
        return _Finding(attempt.size, whole, len(rows.guilty), most_fail=rows.most_fail, origin=origin)
    bad_rows = attempt.name(rows.guilty, rows.cleared, fails)
    rest = attempt.measure(rows.cleared, _NO_ROWS)
    return _Finding(attempt.size, rest, len(rows.guilty), bad_rows=bad_rows, origin=origin)


def _weigh(step: int, fault: Fault, findings: list[_Finding], inspector: HealthChecker) -> Diagnosis:
    rows, guilty = sum(found.rows for found in findings), sum(found.guilty for found in findings)
    is_tiny = rows <= _TINY_BATCH_ROWS and step > 1
    most_fail = any(found.most_fail for found in findings) or (2 * guilty > rows and not is_tiny)
    diagnosis = Diagnosis(
        step=step,
        fault=fault,
        cause="model" if step == 1 else "divergence",
        rows_in_step=rows,
        most_rows_fail=most_fail,
        origin=next((found.origin for found in findings if found.origin), None),
    )
    rest = [found.rest for found in findings]
    if most_fail or not guilty or inspector.judge(rest) or not inspector.looks_usual(rest):
        return diagnosis
    blamed = tuple(rank for rank, found in enumerate(findings) if found.guilty)
    # Several ranks may have borrowed the same row.
    by_row = {(own.key, own.file, own.line): own for found in findings for own in found.bad_rows}
    bad_rows = tuple(by_row.values())
    return replace(diagnosis, cause="data", bad_rows=bad_rows, fault=replace(fault, ranks=blamed))
