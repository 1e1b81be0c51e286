"""Chooses the cheapest recovery action that fits a diagnosis. It uses no model, ranks, clock or disk."""

from dataclasses import dataclass, replace

from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.journal.events import Action, Cause
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.state import LastRollback, LearningRateCut, RecoveryState, StepRange

# A run that trained well for a while gets the benefit of the doubt once: its fault may be a one-off, and a
# lasting cut costs accuracy. A run that is bad from its start, or keeps failing, is far off.
GENTLE_CUT, _FIRM_CUT, _HARD_CUT = 0.9, 0.4, 0.1
_MIN_QUARANTINE_ROWS = 10
# In the first steps every learning rate that is too high fails at the same step, whatever the data.
_FIRST_STEPS = 10
_REPEATS_BEFORE_SKIPPING = 2


@dataclass(frozen=True)
class RunSize:
    """The length of the run. A field is None if a script does not give it, and budgets then go by the run so far."""

    rows: int | None
    steps: int | None


@dataclass(frozen=True, kw_only=True)
class Decision:
    action: Action
    cause: Cause
    restore_up_to: int | None = None
    cut: float = 1.0
    skip: StepRange | None = None
    repeats: int = 0
    rates_tried: int = 0
    """How many learning rates were tried, if the cut comes from a search."""
    why_stop: str = ""


def decide(diagnosis: Diagnosis, state: RecoveryState, settings: RecoverySettings, size: RunSize) -> Decision:
    cause = diagnosis.cause
    fresh_weights_are_broken = cause == "corruption" and diagnosis.step == 1 and state.trouble is not None
    if cause == "model" or fresh_weights_are_broken:
        return _stop("model", "no rollback fixes a fault in the model")
    if settings.mode == "stop":
        return _stop(cause, "recovery.mode is stop")
    if cause == "data":
        allowed = _quarantine_allowance(settings, size.rows or diagnosis.step * diagnosis.rows_in_step)
        if len(state.quarantined) + len(diagnosis.bad_rows) > allowed:
            return _stop(cause, f"recovery.max_quarantined_share allows {allowed:,} quarantined rows")
        if settings.mode == "auto":
            return Decision(action="quarantine", cause=cause)
    if cause == "transient" and settings.mode == "auto":
        if state.retries_spent >= settings.max_retries:
            return _stop(cause, f"the budget of recovery.max_retries, {settings.max_retries}, is spent")
        return Decision(action="retry", cause=cause)

    decision = _rollback(diagnosis, state, settings, size)
    if state.rollbacks_spent >= settings.max_rollbacks:
        return _stop(
            decision.cause, f"the budget of recovery.max_rollbacks, {settings.max_rollbacks}, is spent"
        )
    return decision


def record(
    state: RecoveryState, diagnosis: Diagnosis, decision: Decision, restored_step: int | None
) -> RecoveryState:
    """Return the recovery state after a decision was carried out."""
    after = state.model_copy(deep=True)
    if decision.action == "stop":
        return after
    after.quarantined |= dict.fromkeys((bad_row.key for bad_row in diagnosis.bad_rows), diagnosis.step)
    after.retries_spent += decision.action == "retry"
    if restored_step is None:
        return after

    after.rollbacks_spent += 1
    # Replayed steps are no progress.
    after.refilled_at = max(after.refilled_at, diagnosis.step)
    last = state.trouble
    in_place = last if last and last.step == diagnosis.step else None
    after.trouble = LastRollback(
        step=diagnosis.step,
        cause=decision.cause,
        restored_step=restored_step,
        repeats=decision.repeats,
        repeats_in_place=in_place.repeats_in_place + 1 if in_place else 0,
        cuts_before=in_place.cuts_before if in_place else len(state.cuts),
    )
    if decision.skip:
        after.skipped.append(decision.skip)
        # The cuts that did not move this fault did not fix it.
        del after.cuts[after.trouble.cuts_before :]
    if decision.cut != 1:
        after.cuts.append(LearningRateCut(from_step=restored_step + 1, factor=decision.cut))
        for cut in after.cuts:
            cut.from_step = min(cut.from_step, restored_step + 1)
    return after


def _rollback(
    diagnosis: Diagnosis, state: RecoveryState, settings: RecoverySettings, size: RunSize
) -> Decision:
    step, cause, last = diagnosis.step, diagnosis.cause, state.trouble
    before = max(0, step - 1 - diagnosis.fault.lasted_steps)
    plain = Decision(action="rollback", cause=cause, restore_up_to=before)
    # Broken weights that return at the same step are the update's own doing, not the hardware's.
    if cause == "corruption" and last and last.step == step and last.cause in ("corruption", "divergence"):
        cause = "divergence"
    if cause != "divergence":
        return plain
    plain = replace(plain, cause=cause)
    if last is None or last.cause != "divergence" or step > last.step + settings.refill_steps:
        return replace(plain, cut=_cut(before, strikes=1 if state.cuts else 0))

    plain = replace(plain, repeats=last.repeats + 1)
    steps = _steps_to_skip(diagnosis, state, last)
    if steps is not None:
        allowed = int(settings.max_skipped_share * (size.steps or step)) - sum(
            len(s.steps) for s in state.skipped
        )
        if allowed > 0:
            return replace(
                plain,
                skip=StepRange(
                    first=step, last=min(steps.last, step + allowed - 1, size.steps or steps.last)
                ),
            )
    return replace(
        plain,
        cut=_cut(before, strikes=plain.repeats),
        restore_up_to=min(before, max(1, last.restored_step - 1)),
    )


def _cut(healthy_steps: int, strikes: int) -> float:
    return _HARD_CUT if healthy_steps < _FIRST_STEPS or strikes > 1 else _FIRM_CUT if strikes else GENTLE_CUT


def _steps_to_skip(diagnosis: Diagnosis, state: RecoveryState, last: LastRollback) -> StepRange | None:
    """Return the steps to skip, if the fault returns at the same step whatever the learning rate."""
    step = diagnosis.step
    if diagnosis.fault.kind == "trend" or step <= _FIRST_STEPS:
        return None
    if state.skipped and state.skipped[-1].last + 1 == step:
        return StepRange(first=step, last=step + 4 * len(state.skipped[-1].steps) - 1)
    if last.step == step and last.repeats_in_place + 1 >= _REPEATS_BEFORE_SKIPPING:
        return StepRange(first=step, last=step)
    return None


def _quarantine_allowance(settings: RecoverySettings, rows: int) -> int:
    share = settings.max_quarantined_share
    return max(_MIN_QUARANTINE_ROWS, int(share * rows)) if share else 0


def _stop(cause: Cause, why: str) -> Decision:
    return Decision(action="stop", cause=cause, why_stop=why)
