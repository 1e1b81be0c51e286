"""Chooses the cheapest recovery action that fits a diagnosis. It uses no model, ranks, clock or disk."""

import math
from dataclasses import dataclass, replace
from functools import partial

from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.journal.events import Action, Cause
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.state import (
    ExcludedRange,
    LastRollback,
    LearningRateCut,
    RecoveryState,
    StepRange,
)

# A run that trained well for a while gets the benefit of the doubt once: its fault may be a one-off, and a
# lasting cut costs accuracy. A run that is bad from its start, or keeps failing, is far off.
GENTLE_CUT, _FIRM_CUT, _HARD_CUT = 0.9, 0.4, 0.1
MIN_FACTOR = 1e-6
# An overflow in a few rows says little against the learning rate, so it may not stop the model from learning.
_MIN_FACTOR_FOR_FEW_ROWS = 0.01
_MIN_QUARANTINE_ROWS = 10
# In the first steps every learning rate that is too high fails at the same step, whatever the data.
_FIRST_STEPS = 10
_MAX_USELESS_CUTS = 2
_MAX_HARDWARE_RESTARTS = 3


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
    skips_step: bool = False
    withdraws_from: int | None = None
    """The position of the first cut that is withdrawn because it did not help."""
    repeats: int = 0
    reason: str = ""
    """Why the run stops, or why a fault gets only a notice."""


def rollback_limit(step: int, fault: Fault, state: RecoveryState, settings: RecoverySettings) -> int:
    """Return the last step from before a divergence. One that has returned must have begun earlier than it seemed."""
    limit = max(0, step - 1 - fault.lasted_steps)
    last = _unresolved_divergence(step, state, settings)
    return min(limit, max(0, last.restored_step - 1)) if last else limit


def gentlest_cut(step: int, state: RecoveryState, settings: RecoverySettings) -> float:
    """Return the least cut for a divergence. It is harder for each earlier one that did not last."""
    last = _unresolved_divergence(step, state, settings)
    return _HARD_CUT if last and last.repeats else _FIRM_CUT if last or state.cuts else GENTLE_CUT


def decide(diagnosis: Diagnosis, state: RecoveryState, settings: RecoverySettings, size: RunSize) -> Decision:
    cause = diagnosis.cause
    assert cause is not None
    if cause == "model" or (cause == "corruption" and diagnosis.step == 1 and state.trouble):
        return _stop("model", "no rollback fixes a fault in the model")
    if cause == "shift" or diagnosis.is_recurring:
        return Decision(action="notice", cause=cause)
    if cause == "divergence":
        decision = _for_divergence(diagnosis, state, settings, size)
    elif cause == "data":
        decision = _for_data(diagnosis, state, settings, size)
    elif cause == "hardware":
        decision = _for_hardware(diagnosis, state, settings)
    elif cause == "transient" and settings.mode == "auto":
        is_spent = state.retries_spent >= settings.max_retries
        spent = f"the budget of recovery.max_retries, {settings.max_retries}, is spent"
        return (
            _give_up(diagnosis, state, settings, size, spent)
            if is_spent
            else Decision(action="retry", cause=cause)
        )
    else:
        decision = Decision(action="rollback", cause=cause, restore_up_to=diagnosis.step - 1)

    if settings.mode == "stop" and decision.action != "notice":
        # A wrong rank may have spoiled checkpoints, which a resume must not take.
        restore_up_to = diagnosis.restore_up_to if cause == "hardware" else None
        return replace(_stop(cause, "recovery.mode is stop"), restore_up_to=restore_up_to)
    if decision.action == "rollback" and state.rollbacks_spent >= settings.max_rollbacks:
        spent = f"the budget of recovery.max_rollbacks, {settings.max_rollbacks}, is spent"
        return _give_up(diagnosis, state, settings, size, spent)
    return decision


def record(
    state: RecoveryState, diagnosis: Diagnosis, decision: Decision, restored_step: int | None
) -> RecoveryState:
    """Return the recovery state after a decision was carried out."""
    step = diagnosis.step
    if decision.action in ("quarantine", "rollback") and decision.cause == "data" and not decision.skips_step:
        # Rows that an earlier step trained on must be quarantined in its replay too.
        after = without_rows(
            state, diagnosis, step if restored_step is None else min(step, restored_step + 1)
        )
    else:
        after = state.model_copy(deep=True)
    after.retries_spent += decision.action == "retry"
    if decision.skips_step:
        after.skipped.append(StepRange(first=step, last=step))
    if decision.withdraws_from is not None:
        factor = math.prod(cut.factor for cut in state.cuts[decision.withdraws_from :])
        after.cuts.append(LearningRateCut(from_step=step, factor=1 / factor))
        after.cuts_failed, after.trouble = diagnosis.is_few_rows, None
    if decision.cut != 1 or diagnosis.is_recurring:
        for key in after.provisional:
            after.quarantined.pop(key, None)
        after.provisional = []
    if decision.action == "restart":
        after.hardware_restarts.append(decision.restore_up_to or 0)
    if decision.action != "rollback" or restored_step is None:
        return after

    after.rollbacks_spent += 1
    # Replayed steps are no progress.
    after.refilled_at = max(after.refilled_at, step)
    last, useless = state.trouble, _useless_cuts(diagnosis, state)
    after.trouble = LastRollback(
        step=step,
        cause=decision.cause,
        restored_step=restored_step,
        repeats=decision.repeats,
        severity=diagnosis.severity if math.isfinite(diagnosis.severity or 0) else None,
        useless_cuts=useless,
        cuts_before=last.cuts_before if last and useless else len(state.cuts),
    )
    if decision.cut != 1:
        after.cuts.append(
            LearningRateCut(from_step=step, factor=decision.cut, is_for_few_rows=diagnosis.is_few_rows)
        )
        for cut in after.cuts:
            cut.from_step = min(cut.from_step, restored_step + 1)
    return after


def without_rows(state: RecoveryState, diagnosis: Diagnosis, from_step: int) -> RecoveryState:
    """Return the state in which the diagnosis' bad rows are quarantined, and its range excluded, from a step on."""
    after, keys = state.model_copy(deep=True), [row.key for row in diagnosis.bad_rows]
    if found := diagnosis.bad_range:
        after.excluded.append(
            ExcludedRange(first_key=found.keys[0], last_key=found.keys[-1], from_step=from_step)
        )
    after.quarantined |= dict.fromkeys(keys, from_step)
    after.provisional += keys if diagnosis.is_provisional else []
    return after


def _for_data(
    diagnosis: Diagnosis, state: RecoveryState, settings: RecoverySettings, size: RunSize
) -> Decision:
    rows = size.rows or diagnosis.step * diagnosis.rows_in_step
    is_whole_step = not diagnosis.bad_rows and not diagnosis.bad_range
    if found := diagnosis.bad_range:
        key, used = "max_excluded_share", sum(len(own.keys) for own in state.excluded) + len(found.keys)
        allowed = int(settings.max_excluded_share * rows) if settings.max_skipped_share else 0
    elif is_whole_step:
        key, used = "max_skipped_share", _count_skipped_steps(state) + 1
        allowed = _skip_allowance(diagnosis, settings, size)
    else:
        share = settings.max_quarantined_share
        key, used = "max_quarantined_share", len(state.quarantined) + len(diagnosis.bad_rows)
        allowed = max(_MIN_QUARANTINE_ROWS, int(share * rows)) if share else 0
    if used > allowed:
        unit = "skipped steps" if is_whole_step else "excluded rows" if found else "quarantined rows"
        return _give_up(diagnosis, state, settings, size, f"recovery.{key} allows {allowed:,} {unit}")
    restore_up_to = diagnosis.restore_up_to
    if restore_up_to is None and settings.mode == "rollback":
        restore_up_to = diagnosis.step - 1
    action: Action = "quarantine" if restore_up_to is None else "rollback"
    return Decision(action=action, cause="data", restore_up_to=restore_up_to, skips_step=is_whole_step)


def _for_hardware(diagnosis: Diagnosis, state: RecoveryState, settings: RecoverySettings) -> Decision:
    trusted = diagnosis.restore_up_to or 0
    restarts = sum(earlier >= trusted for earlier in state.hardware_restarts)
    if restarts >= min(settings.max_restarts, _MAX_HARDWARE_RESTARTS):
        reason = (
            f"{restarts} restarts have not got the run any further"
            if restarts
            else "recovery.max_restarts is 0"
        )
        return replace(_stop("hardware", reason), restore_up_to=trusted)
    return Decision(action="restart", cause="hardware", restore_up_to=trusted)


def _for_divergence(
    diagnosis: Diagnosis, state: RecoveryState, settings: RecoverySettings, size: RunSize
) -> Decision:
    step, last = diagnosis.step, _unresolved_divergence(diagnosis.step, state, settings)
    limit = diagnosis.restore_up_to
    limit = rollback_limit(step, diagnosis.fault, state, settings) if limit is None else limit
    is_early = step - diagnosis.fault.lasted_steps <= _FIRST_STEPS
    cut = diagnosis.tested_cut or (_HARD_CUT if is_early else gentlest_cut(step, state, settings))
    can_go_on = not diagnosis.fault.is_fatal or diagnosis.is_few_rows
    for_few_rows = [number for number, own in enumerate(state.cuts) if own.is_for_few_rows]
    few_rows_factor = math.prod(state.cuts[number].factor for number in for_few_rows)
    give_up = partial(_give_up, diagnosis, state, settings, size)
    no_help = "lower learning rates have not helped"
    has_useless_cuts = not diagnosis.tested_cut and _useless_cuts(diagnosis, state) >= _MAX_USELESS_CUTS

    if diagnosis.is_few_rows and diagnosis.fault.is_fatal and state.cuts_failed:
        return give_up(no_help)
    if can_go_on and diagnosis.trials and diagnosis.tested_cut is None:
        return give_up("no lower learning rate did better in trials")
    if can_go_on and last and has_useless_cuts:
        return give_up(no_help, withdraws_from=last.cuts_before)
    if diagnosis.is_few_rows and for_few_rows and few_rows_factor * cut < _MIN_FACTOR_FOR_FEW_ROWS:
        return give_up(no_help, withdraws_from=for_few_rows[0])
    if state.rate_factor(step) * cut < MIN_FACTOR:
        return give_up("the learning rate is at its floor", withdraws_from=0)
    repeats = last.repeats + 1 if last else 0
    return Decision(action="rollback", cause="divergence", restore_up_to=limit, cut=cut, repeats=repeats)


def _give_up(
    diagnosis: Diagnosis,
    state: RecoveryState,
    settings: RecoverySettings,
    size: RunSize,
    reason: str,
    withdraws_from: int | None = None,
) -> Decision:
    """Go on as an unguarded run would if the step is finite, skip it if only a few rows are not, and else stop."""
    cause = diagnosis.cause
    assert cause is not None
    if not diagnosis.fault.is_fatal:
        return Decision(action="notice", cause=cause, reason=reason, withdraws_from=withdraws_from)
    if (
        cause == "divergence"
        and diagnosis.is_few_rows
        and _count_skipped_steps(state) < _skip_allowance(diagnosis, settings, size)
    ):
        return Decision(
            action="quarantine", cause=cause, reason=reason, skips_step=True, withdraws_from=withdraws_from
        )
    return _stop(cause, reason)


def _unresolved_divergence(
    step: int, state: RecoveryState, settings: RecoverySettings
) -> LastRollback | None:
    """Return the last rollback, if it was for a divergence and the run has not got well past it."""
    last = state.trouble
    return last if last and last.cause == "divergence" and step <= last.step + settings.refill_steps else None


def _useless_cuts(diagnosis: Diagnosis, state: RecoveryState) -> int:
    """Count the latest cuts after which the fault came no later and was no milder."""
    last = state.trouble
    if last is None or last.cause != "divergence" or diagnosis.step > last.step:
        return 0
    if diagnosis.severity is None or last.severity is None:
        return 0 if diagnosis.step <= _FIRST_STEPS else last.useless_cuts + 1
    return 0 if diagnosis.severity < last.severity / 2 else last.useless_cuts + 1


def _count_skipped_steps(state: RecoveryState) -> int:
    return sum(len(skipped.steps) for skipped in state.skipped)


def _skip_allowance(diagnosis: Diagnosis, settings: RecoverySettings, size: RunSize) -> int:
    return math.ceil(settings.max_skipped_share * (size.steps or diagnosis.step))


def _stop(cause: Cause, reason: str) -> Decision:
    return Decision(action="stop", cause=cause, reason=reason)
