"""The detector of a learning rate that is too high from the start, though the loss stays moderate."""

from dataclasses import dataclass

from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.health.step_stats import StepStats

# Earlier, healthy runs overshoot too. Later, a change in the data is the likelier cause, and no cut fixes that.
_WATCHED_STEPS = range(26, 226)
_WINDOW_STEPS = 50
_MIN_STEPS_ABOVE = 46
_MARGIN = 1.08


@dataclass
class Overconfidence:
    """Steps that are too long add noise to the predictions, so the loss lies above what they promise.

    The excess must show in nearly every step, which neither small batches nor sorted data bring about.
    """

    steps: int = 0
    at_start: float = 1.0
    loss: float = 0.0
    expected: float = 0.0
    steps_above: int = 0

    def threshold(self) -> float | None:
        return max(_MARGIN, self.at_start) if self.steps < _WATCHED_STEPS.stop else None

    def inspect(self, stats: StepStats) -> Fault | None:
        threshold = self.threshold()
        if threshold is None or not self._ends_window(self.steps + 1) or self.steps_above < _MIN_STEPS_ABOVE:
            return None
        if self.loss <= threshold * self.expected:
            return None
        excess = self.loss / self.expected - 1
        what = f"for {_WINDOW_STEPS} steps the loss has been {excess:.0%} above what the predictions promise"
        return Fault(kind="trend", tensor="loss", what=what, lasted_steps=self.steps)

    def learn(self, stats: StepStats) -> None:
        self.steps += 1
        if self._ends_window(self.steps):
            self.loss, self.expected, self.steps_above = 0.0, 0.0, 0
        elif not stats.is_log_loss:
            return
        elif stats.expected_loss > 0 and self.steps == 1:
            self.at_start = stats.loss / stats.expected_loss
        elif stats.expected_loss > 0 and self.steps in _WATCHED_STEPS:
            self.loss += stats.loss
            self.expected += stats.expected_loss
            self.steps_above += stats.loss > stats.expected_loss

    def accept(self, stats: StepStats) -> None:
        self.steps = _WATCHED_STEPS.stop

    @staticmethod
    def _ends_window(step: int) -> bool:
        return step in _WATCHED_STEPS and (step - _WATCHED_STEPS.start + 1) % _WINDOW_STEPS == 0
