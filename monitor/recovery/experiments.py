"""Finds the cause of an alarm by varying one input of the step at a time: the rank, the rows, and the weights.

Everything here is collective, runs only after an alarm, and leaves the state of training as it was.
"""

from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.divergence import blame_weights
from evenkeel.monitor.recovery.hardware import vary_rank
from evenkeel.monitor.recovery.investigation import Investigation, checkpoint_name
from evenkeel.monitor.recovery.protocols import ReplayableStep
from evenkeel.monitor.recovery.rows_and_weights import vary_rows_and_weights
from evenkeel.monitor.recovery.shift import explain_trend
from evenkeel.monitor.recovery.spot_checks import Mismatch, SpotChecker


def diagnose(
    case: Investigation,
    replayable: ReplayableStep | None,
    spot_checker: SpotChecker,
    mismatch: Mismatch | None,
) -> Diagnosis:
    """Return the cause of an alarm. `replayable` is None if an evaluation or a save raised it."""
    fault, arrays = case.fault, case.train_state.arrays()
    case.evidence += fault.evidence
    if broken := fault if fault.kind == "broken_weights" else case.checker.check_weights(arrays, case.comm):
        # A step may know only that some value is bad, and the tables show in which row.
        case.fault = case.checker.check_tables(case.comm) or broken
        return _broken_weights(case)
    if found := vary_rank(case, replayable, spot_checker, mismatch):
        return found
    if case.fault.kind == "out_of_range":
        case.evidence.append("The outputs are finite, and yet lie outside 0 to 1, which no probability does.")
        return case.conclude("model")
    if case.task:
        case.evidence.append(f"The experiments on rows and weights compare the loss of the task {case.task}.")
    if case.fault.kind == "trend":
        return explain_trend(case)
    return blame_weights(case) if replayable is None else vary_rows_and_weights(case, replayable)


def _broken_weights(case: Investigation) -> Diagnosis:
    last = case.state.trouble
    if last and last.step == case.step > 1 and last.cause in ("corruption", "divergence"):
        case.evidence.append(
            f"Replayed from {checkpoint_name(last.restored_step)}, the weights broke at the same step again, "
            "so the update itself breaks them."
        )
        return blame_weights(case)
    count, ranks = len(case.fault.ranks) or "some", counted(case.comm.world_size, "rank")
    case.evidence.append(f"The weights show the fault without any rows being run, on {count} of {ranks}.")
    return case.conclude("corruption")
