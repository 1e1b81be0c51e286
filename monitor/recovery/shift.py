"""Explains an alarm whose numbers are all finite and plausible: a change in the data, in the weights, or noise."""

import math

import numpy as np

from evenkeel.monitor.health.collapse import MIN_SPREAD
from evenkeel.monitor.health.statistics import find_level_change, is_worse, mean_loss
from evenkeel.monitor.recovery.bad_data import blame_rows
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.divergence import blame_weights
from evenkeel.monitor.recovery.investigation import (
    REFERENCE_STEPS,
    Investigation,
    checkpoint_name,
    loss_in_words,
)
from evenkeel.monitor.recovery.row_search import NO_ROWS, RowSearch

# Rows with ordinary inputs are blamed only for a spike this many times over its threshold. A rare class or a rare
# large target can give thousands, so without a column at fault it takes more, and only the first few are blamed.
_ABSURD_WITH_A_COLUMN, _ABSURD_GRADIENT = 100.0, 10_000.0
_MAX_ABSURD_ROWS = 3
_LASTING_STEPS = 3
_WORSE_MARGIN = 0.1


def explain_spike(case: Investigation, rows: RowSearch) -> Diagnosis:
    """Explain a spike of rows that are as bad on earlier weights, and whose inputs are within range."""
    if (
        rows.is_few
        and case.fault.excess >= _ABSURD_WITH_A_COLUMN
        and (found := _blame_absurd_rows(case, rows))
    ):
        return found
    if case.trials.steps.is_shuffled if case.trials else rows.is_few:
        return case.conclude(None)
    reference = case.step_losses(case.reference)
    reference = reference[np.isfinite(reference)]
    if not len(reference):
        return case.conclude(None)
    if case.trials:
        steps = range(case.step + 1, case.step + 1 + _LASTING_STEPS)
        losses, what = case.step_losses(map(case.trials.step, steps)), f"The next {_LASTING_STEPS} steps"
    else:
        halves = [rows.step.measure(half, NO_ROWS) for half in np.array_split(np.arange(rows.step.size), 2)]
        mine = [half.loss / half.weight for half in halves if half.weight]
        losses, what = np.concatenate(case.comm.all_gather_object(mine)), "Both halves of the batch"
    losses = losses[~np.isnan(losses)]
    if not len(losses):
        return case.conclude(None)
    if not (losses > 2 * np.abs(reference).mean()).all() or losses.min() <= np.quantile(reference, 0.9):
        return case.conclude(None)
    case.evidence.append(
        f"{what} give {loss_in_words(losses.min())} or more, so the rows have changed as a whole."
    )
    return _shift(case, case.step)


def _blame_absurd_rows(case: Investigation, rows: RowSearch) -> Diagnosis | None:
    case.evidence.append(f"They put the step {case.fault.excess:,.0f} times over the threshold.")
    # A label with a heavy tail is at fault only if it lies far beyond that tail, which has been ruled out.
    if all(row.column and not row.task for row in rows.describe(rows.bad)):
        return blame_rows(case, rows, rows.bad)
    stats, threshold = case.checker.stats, case.checker.detectors.thresholds().get("gradient_spike")
    if not threshold or stats.gradient_norm / stats.weight < _ABSURD_GRADIENT * threshold:
        return None
    if len(case.state.provisional) < _MAX_ABSURD_ROWS:
        return blame_rows(case, rows, rows.bad, is_provisional=True)
    case.evidence.append(f"{len(case.state.provisional)} earlier rows were quarantined for the same reason.")
    return case.conclude("data", is_recurring=True)


def explain_trend(case: Investigation) -> Diagnosis:
    """Run the steps of a trend on the present weights, and on those from before it."""
    can_shift = case.trials is None or not case.trials.steps.is_shuffled
    count = case.fault.lasted_steps + REFERENCE_STEPS if can_shift else REFERENCE_STEPS
    steps = case.steps_before(count)
    if not steps:
        return case.conclude(None)
    now = case.step_losses(steps)
    checkpoint = next(step for step in case.checkpoints if case.weights.load_checkpoint(step))
    then, name = case.step_losses(steps), checkpoint_name(checkpoint)
    spread = max(case.comm.all_gather_object(steps[-1].rerun().of_task(case.task).prediction_spread))
    latest_now, latest_then = now[-REFERENCE_STEPS:], then[-REFERENCE_STEPS:]
    case.evidence.append(
        f"The last {len(latest_now)} steps give {loss_in_words(mean_loss(latest_now))} on the present weights, "
        f"and {loss_in_words(mean_loss(latest_then))} on {name}."
    )
    if is_worse(latest_now, latest_then, _WORSE_MARGIN) and (case.trials or _is_worse_for_all_rows(case)):
        severity = mean_loss(latest_now) / (abs(mean_loss(latest_then)) or 1.0)
        return blame_weights(case, checkpoint=checkpoint, severity=severity)
    if case.trials and can_shift:
        for losses, weights in ((then, name), (now, "the present weights")):
            if position := find_level_change(losses):
                onset = case.step - len(losses) + position
                case.evidence.append(
                    f"On {weights}, the steps before {onset} give {loss_in_words(mean_loss(losses[:position]))}, and "
                    f"those from it on {loss_in_words(mean_loss(losses[position:]))}."
                )
                return _shift(case, onset)
    if (
        case.fault.detector == "collapse"
        and spread >= MIN_SPREAD
        and mean_loss(latest_now) > mean_loss(latest_then) / 2
    ):
        case.evidence.append(f"On {name}, the predictions for the same rows vary by {spread:.3g}.")
        # A run that would end with such a model gets an incident even if no cut helps.
        return blame_weights(
            case, checkpoint=checkpoint, severity=math.inf if case.updates == case.step else 1.0
        )
    if case.trials and case.fault.detector == "overconfidence":
        return blame_weights(case, checkpoint=checkpoint, severity=1.0)
    threshold = case.checker.detectors.thresholds().get("high_loss")
    if not case.trials and checkpoint and threshold and mean_loss(latest_then) > threshold:
        return _shift(case, case.step)
    return case.conclude(None)


def _is_worse_for_all_rows(case: Investigation) -> bool:
    """Tell a divergence from a model that has yet to adapt to a shift, where no trial can. The checkpoint is loaded."""
    if case.checker.is_loss_falling():
        case.evidence.append("The loss is falling again by itself.")
        return False
    then = case.step_losses(case.older)
    case.weights.load_present()
    now = case.step_losses(case.older)
    if case.older:
        case.evidence.append(
            f"{len(now)} older batches give {loss_in_words(mean_loss(now))}, against {loss_in_words(mean_loss(then))}."
        )
    return not case.older or is_worse(now, then, _WORSE_MARGIN)


def _shift(case: Investigation, onset: int) -> Diagnosis:
    shift = case.trials.steps.describe_shift(onset) if case.trials else None
    if shift:
        case.evidence.append(shift.description)
    return case.conclude("shift", shift=shift)
