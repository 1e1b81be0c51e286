"""Follows up on weights that have got worse: finds the step and the layer that did it, and tries recovery actions."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.health.statistics import is_worse, mean_loss, range_excess
from evenkeel.monitor.recovery import policy
from evenkeel.monitor.recovery.bad_data import blame_rows
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.investigation import (
    Investigation,
    checkpoint_name,
    loss_in_words,
    result_in_words,
)
from evenkeel.monitor.recovery.learning_rate_search import MARGIN, search_cut
from evenkeel.monitor.recovery.protocols import ReplayableStep
from evenkeel.monitor.recovery.row_search import RowSearch, search_rows
from evenkeel.monitor.recovery.trials import Trials, step_losses

_STEPS_PAST_THE_ALARM, _MIN_TRIAL_STEPS = 25, 100
# Each trial replays all steps since its checkpoint, so only a young run tries every learning rate.
_MAX_FULL_SEARCH_STEPS = 1000
_SCORED_ROWS, _MIN_SCORED_STEPS, _MAX_SCORED_STEPS = 8192, 32, 256
_RATIO_JUMP, _MIN_JUMPED_RATIO = 10.0, 0.05
# The rows that did it hold all but this share of their step's gradient, with inputs this far beyond the range.
_REST_OF_THE_GRADIENT, _MIN_EXCESS = 1 / 8, 2.0
# With no recovery action at hand, a loss that has grown less than this is not worth an incident.
_NOTEWORTHY_SEVERITY = 2.0


@dataclass
class _Replay:
    first_failing_step: int | None = None
    """The step after which the failing rows first fail."""
    first_jump: tuple[int, str, float, float] | None = None
    """The step, the layer, and its usual and new update ratio."""


def blame_weights(
    case: Investigation, rows: RowSearch | None = None, checkpoint: int | None = None, **found: Any
) -> Diagnosis:
    """Return a divergence since `checkpoint`, or the rows of the earlier step that caused it."""
    if checkpoint is None or (checkpoint == 0 and not case.can_start_afresh):
        checkpoint = case.checkpoints[0] if checkpoint is None else case.good_steps[:2][-1]
    if case.fault.is_fatal:
        found["severity"] = None
    trials, replay = case.trials, _Replay()
    if case.state.cuts_failed and found.get("is_few_rows"):
        trials = None
    # A damaged checkpoint gives way to an earlier one.
    checkpoint = next(
        own
        for own in (checkpoint, *case.checkpoints)
        if own <= checkpoint and case.weights.load_checkpoint(own)
    )
    if trials:
        replay = _replay(case, trials, checkpoint, rows)
        if traced := _trace_to_rows(case, trials, checkpoint, replay):
            return traced
    _name_first_layer(case, checkpoint, replay)
    if trials:
        found |= _try_learning_rates(case, trials, checkpoint)
        if (
            not found["tested_cut"]
            and not case.fault.is_fatal
            and found.get("severity", math.inf) < _NOTEWORTHY_SEVERITY
        ):
            return case.conclude(None)
    return case.conclude("divergence", restore_up_to=checkpoint, **found)


def _replay(case: Investigation, trials: Trials, checkpoint: int, rows: RowSearch | None) -> _Replay:
    """Train again from the checkpoint, unchanged, and watch the update ratios and the failing rows."""
    replay = _Replay()
    history: dict[str, list[float]] = defaultdict(list)
    for update in trials.updates(range(checkpoint + 1, case.updates + 1), watch=True):
        for layer, ratio in sorted(update.update_ratios.items(), key=lambda item: -item[1]):
            usual = statistics.median(history[layer][-20:]) if len(history[layer]) > 2 else math.inf
            if not replay.first_jump and ratio > max(_RATIO_JUMP * usual, _MIN_JUMPED_RATIO):
                replay.first_jump = update.step, layer, usual, ratio
            history[layer].append(ratio)
        if (
            rows
            and not replay.first_failing_step
            and case.checker.check_rerun(rows.measure(is_script=case.is_script))
        ):
            replay.first_failing_step = update.step
    # Each rank watches its own rows of a table, so the ranks' ratios differ.
    replay.first_jump = min(filter(None, case.comm.all_gather_object(replay.first_jump)), default=None)
    if rows:
        step = replay.first_failing_step
        outcome = (
            f"the rows first fail after step {step}"
            if step
            else "training is healthy, so the fault was a one-off"
        )
        case.evidence.append(f"Replayed unchanged from {checkpoint_name(checkpoint)}, {outcome}.")
    return replay


def _trace_to_rows(case: Investigation, trials: Trials, checkpoint: int, replay: _Replay) -> Diagnosis | None:
    """Look for outliers in the steps at which the replay went wrong, and replay once more without them."""
    jumped = replay.first_jump[0] if replay.first_jump else None
    suspects = {jumped, replay.first_failing_step, 1 if checkpoint == 0 and case.updates else None}
    for step in sorted(filter(None, suspects)):
        case.weights.load_checkpoint(checkpoint)
        trials.train(range(checkpoint + 1, step))
        replayable = trials.step(step)
        if not any(case.comm.all_gather_object(_has_outliers(case, replayable.numbers()))):
            continue
        rows = _rows_with_most_gradient(case, replayable)
        outliers, excess = rows.outliers(case.sample_numbers, _MIN_EXCESS)
        if not rows.is_few or excess < _MIN_EXCESS:
            continue
        attempt = replace(case, evidence=[*case.evidence])
        attempt.evidence.append(
            f"In step {step}, {rows.count} of {rows.rows_in_step:,} rows give nearly all of the gradient, with an "
            f"input {excess:,.0f} times beyond the range of its column."
        )
        diagnosis = blame_rows(attempt, rows, outliers, by_value=True, restore_up_to=checkpoint)
        without = trials.with_state(policy.without_rows(case.state, diagnosis, checkpoint + 1))
        case.weights.load_checkpoint(checkpoint)
        without.train(range(checkpoint + 1, case.updates + 1))
        result = case.comm.all_gather_object(without.step(case.step).rerun())
        if not case.checker.check_rerun(result) and (
            case.fault.kind != "trend" or _beats_present_weights(case, without)
        ):
            proof = f"Replayed without them, step {case.step} gives {result_in_words(result)}."
            return replace(diagnosis, evidence=(*diagnosis.evidence, proof))
    return None


def _beats_present_weights(case: Investigation, trials: Trials) -> bool:
    """Return whether the loaded weights do better on the coming steps. One step cannot show that a trend is gone."""
    steps = [trials.step(step) for step in range(case.step, case.step + _MIN_SCORED_STEPS)]
    losses = case.step_losses(steps)
    case.weights.load_present()
    return is_worse(case.step_losses(steps), losses, MARGIN)


def _rows_with_most_gradient(case: Investigation, step: ReplayableStep) -> RowSearch:
    limit = _REST_OF_THE_GRADIENT * max(case.comm.all_gather_object(step.rerun().gradient_norm))
    return search_rows(step, lambda health: health.gradient_norm > limit, case.comm, max_share=0.25)


def _has_outliers(case: Investigation, numbers: Array) -> bool:
    return bool((range_excess(numbers, case.sample_numbers) >= _MIN_EXCESS).any())


def _name_first_layer(case: Investigation, checkpoint: int, replay: _Replay) -> None:
    if replay.first_jump:
        step, layer, usual, ratio = replay.first_jump
        case.evidence.append(
            f"The layer {layer} went first: at step {step} its update ratio jumped from {usual:.2g} to {ratio:.2g}."
        )
    elif case.weights.load_checkpoint(checkpoint):
        measure = case.train_state.watch_update()
        case.weights.load_present()
        if moves := case.comm.all_gather_object(measure())[0]:
            furthest = sorted(moves, key=lambda layer: -moves[layer])[:3]
            case.evidence.append(
                f"These layers have moved furthest from {checkpoint_name(checkpoint)}, as "
                f"multiples of their size: {', '.join(f'{layer} ({moves[layer]:.2g})' for layer in furthest)}."
            )


def _try_learning_rates(case: Investigation, trials: Trials, checkpoint: int) -> dict[str, Any]:
    """Train past the alarm at lower learning rates, and evaluate each trial on the steps that follow.

    After a finite alarm, a cut must also beat going on with the present weights.
    """
    last = max(case.updates + _STEPS_PAST_THE_ALARM, _MIN_TRIAL_STEPS)
    last = min(last, case.size.steps or last)
    count = _SCORED_ROWS // max(1, case.train_state.rows_in(range(1, 2)))
    count = min(max(count, _MIN_SCORED_STEPS), _MAX_SCORED_STEPS)
    scored = [trials.step(step) for step in range(last + 1, last + 1 + count)]
    factor = case.state.rate_factor(case.step)

    def losses_after(first: int, factor: float) -> Array:
        is_healthy = trials.train(range(first, last + 1), factor, must_pass=case.step)
        losses = step_losses(scored, case.comm)
        return losses if is_healthy else losses + math.inf

    def losses_with(cut: float) -> Array:
        case.weights.load_checkpoint(checkpoint)
        return losses_after(checkpoint + 1, factor * cut)

    best_known = next(
        own
        for own in sorted({checkpoint, *case.checkpoints}, reverse=True)
        if case.weights.load_checkpoint(own)
    )
    start = step_losses(scored, case.comm)
    result = search_cut(
        losses_with,
        start,
        gentlest=policy.gentlest_cut(case.step, case.state, case.settings),
        floor=policy.MIN_FACTOR / factor,
        is_fresh=best_known == 0 and case.step <= _MAX_FULL_SEARCH_STEPS,
    )
    cut, scheduled = result.cut, factor * case.train_state.learning_rate(case.step)
    table = ", ".join(
        f"{scheduled * own:.3g}: {mean_loss(losses):.4g}" for own, losses in result.losses.items()
    )
    losses = "sums of the tasks' losses" if case.checker.tasks else "losses"
    case.evidence.append(
        f"Trials from {checkpoint_name(checkpoint)} to step {last} give these {losses} on the next {count} steps, "
        f"by the learning rate at step {case.step}: {table or 'none is above the floor'}. "
        f"On {checkpoint_name(best_known)} those steps give {loss_in_words(mean_loss(start))}."
    )
    if cut and not case.fault.is_fatal:
        case.weights.load_present()
        unchanged = losses_after(case.updates + 1, factor)
        case.evidence.append(f"Going on unchanged, they give {loss_in_words(mean_loss(unchanged))}.")
        cut = cut if is_worse(unchanged, result.losses[cut], MARGIN) else None
    return {"tested_cut": cut, "trials": max(1, len(result.losses))}
