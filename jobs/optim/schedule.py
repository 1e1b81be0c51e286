"""Learning rate schedules, and the history of evaluations that plateaus and early stopping depend on."""

import math
from dataclasses import dataclass

from evenkeel.jobs.spec.train import TrainSpec
from evenkeel.monitor.common.metric_names import as_stored, merit
from evenkeel.monitor.journal.events import Scores

# The key of the `EvaluationHistory` in a checkpoint's notes.
EVALUATIONS_KEY = "scoreboard"


@dataclass
class EvaluationHistory:
    """The progress of the tracked metric, which checkpoints store. Metrics are signed so that higher is better."""

    evaluated_step: int = 0
    best: float | None = None
    benchmark: float | None = None
    """The last value that counted as progress."""
    stale: int = 0
    """The number of evaluations since then."""
    plateaus: int = 0

    def record(self, step: int, scores: Scores, spec: TrainSpec, *, is_regular: bool) -> bool:
        """Returns whether this is the best model so far.

        An evaluation that happens only because the run ends leaves the patience alone, so that a run that is
        extended goes on like one that was long from the start.
        """
        self.evaluated_step = step
        name = tracked_metric(scores, spec)
        if (found := scores.get(name)) is None:
            return False
        value = merit(name, found)
        if is_regular:
            least_gain = spec.early_stopping.min_delta if spec.early_stopping else 0.0
            if self.benchmark is None or value > self.benchmark + least_gain:
                self.benchmark, self.stale = value, 0
            else:
                self.stale += 1
                self.plateaus += self.stale % spec.schedule.patience == 0
        if self.best is not None and value <= self.best:
            return False
        self.best = value
        return True

    def is_out_of_patience(self, spec: TrainSpec) -> bool:
        return spec.early_stopping is not None and self.stale >= spec.early_stopping.patience


def tracked_metric(scores: Scores, spec: TrainSpec) -> str:
    """Return `train.best_by`, or the loss where that is undefined, as the AUC of one class or of tasks is."""
    name = as_stored(spec.best_by, scores)
    if scores.get(name) is not None:
        return name
    return "logloss" if "logloss" in scores else "loss"


def scheduled_learning_rate(
    spec: TrainSpec, step: int, *, steps_per_epoch: int, last_step: int, plateaus: int
) -> float:
    schedule, peak = spec.schedule, spec.optimizer.base_learning_rate
    if step <= schedule.warmup_steps:
        return peak * step / schedule.warmup_steps
    done = step - 1 - schedule.warmup_steps
    floor = min(schedule.min_learning_rate, peak)
    match schedule.kind:
        case "exponential":
            return max(
                floor, peak * math.pow(schedule.factor, done / (schedule.decay_steps or steps_per_epoch))
            )
        case "cosine":
            progress = min(1, done / (schedule.decay_steps or max(1, last_step - schedule.warmup_steps)))
            return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2
        case "plateau":
            return max(floor, peak * schedule.factor**plateaus)
    return peak
