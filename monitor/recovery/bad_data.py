"""Names the rows, the range or the file at fault, once the experiments have cleared the rank and the weights."""

from dataclasses import replace
from typing import Any

import numpy as np

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.health.statistics import range_excess
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.investigation import Investigation
from evenkeel.monitor.recovery.protocols import BadRange, BadRow, ReplayableStep
from evenkeel.monitor.recovery.row_search import NO_ROWS, RowSearch
from evenkeel.monitor.recovery.trials import step_losses

_PROBED_STEPS = 8
_UNUSABLE_INPUT = np.sqrt(np.finfo(np.float32).max)


def blame_rows(
    case: Investigation, rows: RowSearch, bad: Array, *, by_value: bool = False, **found: Any
) -> Diagnosis:
    """Blame a few rows, or the range that they lie in. `by_value` means that they show by their extreme inputs."""
    bad_rows = rows.describe(bad)
    bad_range = _find_range(case, bad_rows, by_value or not case.fault.is_fatal)
    if bad_range:
        bad_rows = tuple(row for row in bad_rows if row.key not in bad_range.keys)
    ranks = tuple(rank for rank, count in enumerate(case.comm.all_gather_object(len(bad))) if count)
    fault = replace(case.fault, ranks=case.fault.ranks if by_value else ranks)
    return case.conclude(
        "data", fault=fault, bad_rows=bad_rows, bad_range=bad_range, rows_in_step=rows.rows_in_step, **found
    )


def blame_step(case: Investigation, rows: RowSearch, *, origin: str | None) -> Diagnosis:
    """Blame the range that a step's bad rows lie in, or else the step. If no step is healthy, blame the model."""
    if case.fault.is_fatal and case.step == 1 and not _has_healthy_steps(case, rows):
        return case.conclude("model", origin=origin)
    bad_range = _find_range(case, rows.describe(rows.bad[-1:]), not case.fault.is_fatal)
    return case.conclude("data", bad_range=bad_range, rows_in_step=rows.rows_in_step, origin=origin)


def _has_healthy_steps(case: Investigation, rows: RowSearch) -> bool:
    if not case.trials:
        if any(case.comm.all_gather_object(not (np.abs(rows.step.numbers()) < _UNUSABLE_INPUT).all())):
            case.evidence.append("The batch holds inputs that are not finite, or whose square is not.")
            return True
        case.evidence.append("This is the script's first batch, so no other rows could be tried.")
        return False
    numbers = np.unique(np.linspace(1, case.trials.steps.steps_per_epoch, _PROBED_STEPS, dtype=int)).tolist()
    healthy = int(np.isfinite(step_losses(map(case.trials.step, numbers), case.comm)).sum())
    case.evidence.append(
        f"Of {len(numbers)} steps from all over the data, {healthy} are healthy on the same weights."
    )
    return 2 * healthy > len(numbers)


def _find_range(case: Investigation, rows: tuple[BadRow, ...], by_value: bool) -> BadRange | None:
    """Return the range of bad rows that the first or the last of these rows lies in."""
    trials, found = case.trials, None

    def is_bad(step: ReplayableStep) -> bool:
        if by_value:
            return bool((range_excess(step.numbers(), case.sample_numbers) > 1).any())
        fault = case.checker.check_rerun([step.measure(np.arange(step.size), NO_ROWS)])
        return fault is not None and fault.is_fatal

    if trials and case.comm.rank == 0:
        keys = dict.fromkeys(row.key for row in (*rows[:1], *rows[-1:]))
        found = next(filter(None, (trials.steps.find_bad_range(key, is_bad) for key in keys)), None)
    if found := case.comm.all_gather_object(found)[0]:
        case.evidence.append(found.evidence)
    return found
