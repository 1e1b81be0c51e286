"""Finds a learning rate for a run that is bad from its start, by trying its first steps at lower ones.

The highest rate that raises no alarm is a poor choice: Adam does best ten times below it, and SGD just under it.
"""

import math
from collections.abc import Callable

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.settings import DetectorSettings
from evenkeel.monitor.health.checker import HealthChecker
from evenkeel.monitor.recovery.policy import GENTLE_CUT
from evenkeel.monitor.recovery.protocols import TrialSteps

_RATIO = 3.0
_MAX_TRIALS = 30
# Short trials flatter high rates, so the next lower one is taken if it is this close.
_CLOSE = 0.01
# Fewer steps in a row that are not finite may be bad rows, which the run itself will quarantine.
_FAILED_STEPS = 3


def best_cut(loss_with: Callable[[float], float]) -> tuple[float, int] | None:
    """Lower the learning rate until the loss rises again. Return the cut and the number of trials, or None."""
    cuts = [GENTLE_CUT / _RATIO**trial for trial in range(_MAX_TRIALS)]
    losses: list[float] = []
    best = 0
    for cut in cuts:
        losses.append(loss_with(cut))
        best = losses.index(min(losses))
        if math.isfinite(losses[best]) and best < len(losses) - 1:
            break
    if math.isinf(losses[best]):
        return None
    # The gentlest cut is not undercut: it wins when the rate was right and the fault a one-off.
    is_close = 0 < best < len(losses) - 1 and losses[best + 1] <= losses[best] + _CLOSE * abs(losses[best])
    return cuts[best + is_close], len(losses)


def trial_loss(trials: TrialSteps, rates: list[float], left_out: Array, detectors: DetectorSettings) -> float:
    """Train from fresh weights, and return the mean loss of the later half, or infinity after a fault. Collective."""
    checker = HealthChecker(detectors, lambda event: None)
    loss = weight = 0.0
    failed = 0
    trials.reset()
    for step, rate in enumerate(rates, 1):
        slots = trials.measure(step, left_out)
        if fault := checker.verdict(step, slots):
            failed += 1
            if fault.kind != "nonfinite" or failed == _FAILED_STEPS:
                return math.inf
            continue
        failed = 0
        trials.apply(step, rate)
        checker.learn()
        if 2 * step > len(rates):
            loss, weight = loss + checker.stats.loss, weight + checker.stats.weight
    return loss / weight if weight else math.inf
