"""The detector of a model that gives every row the same prediction."""

from dataclasses import dataclass, replace

from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.health.step_stats import StepStats

MIN_SPREAD = 1e-5
_PATIENCE_STEPS = 50


@dataclass
class Collapse:
    flat_steps: int = 0
    patience: int = _PATIENCE_STEPS

    def threshold(self) -> float | None:
        return MIN_SPREAD

    def inspect(self, stats: StepStats) -> Fault | None:
        if stats.prediction_spread >= MIN_SPREAD or self.flat_steps + 1 < self.patience:
            return None
        what = f"predictions have been the same for every row for {counted(self.flat_steps + 1, 'step')}"
        return Fault(kind="trend", tensor="predictions", what=what, lasted_steps=self.flat_steps)

    def inspect_final(self, stats: StepStats) -> Fault | None:
        """The final weights have no further steps in which to recover, so they get no patience."""
        return None if self.patience > _PATIENCE_STEPS else replace(self, patience=0).inspect(stats)

    def learn(self, stats: StepStats) -> None:
        if stats.prediction_spread < MIN_SPREAD:
            self.flat_steps += 1
        elif stats.prediction_spread < float("inf"):
            self.flat_steps = 0

    def accept(self, stats: StepStats) -> None:
        self.patience = 4 * max(self.flat_steps + 1, _PATIENCE_STEPS)
