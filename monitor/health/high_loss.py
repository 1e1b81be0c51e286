"""The detector of a loss that stays above what the run has already achieved."""

import math
from dataclasses import dataclass, field

from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.health.step_stats import StepStats

_WINDOW_STEPS = 25
_WINDOWS = 3
_SPAN_STEPS = _WINDOWS * _WINDOW_STEPS
_MARGIN = 0.1
_STANDARD_ERRORS = 5.0
_NOISE_MEMORY_STEPS = 400


@dataclass
class HighLoss:
    """Fires when the mean loss of 75 steps is above the lowest such mean, by a margin and beyond the noise.

    The noise is measured from the differences between consecutive steps, which a trend hardly changes. Until there
    are 75 steps, the first one stands for the lowest mean.
    """

    steps: int = 0
    lowest: float = 0.0
    lowest_steps: int = 1
    """How many steps `lowest` is the mean of."""
    variance: float = 0.0
    last_loss: float = 0.0
    window_sum: float = 0.0
    window_means: list[float] = field(default_factory=list)

    def threshold(self) -> float | None:
        if not self.steps:
            return None
        error = math.sqrt(self.variance * (1 / self.lowest_steps + 1 / _SPAN_STEPS))
        return self.lowest + max(_MARGIN * abs(self.lowest), _STANDARD_ERRORS * error)

    def inspect(self, stats: StepStats) -> Fault | None:
        if self.steps % _WINDOW_STEPS or len(self.window_means) < _WINDOWS:
            return None
        mean, threshold = sum(self.window_means) / _WINDOWS, self.threshold()
        if threshold is None or mean <= threshold or self.window_means[-1] <= threshold:
            return None
        what = f"the loss has been {mean:.3g} for {_SPAN_STEPS} steps, over the threshold of {threshold:.3g}"
        return Fault(kind="trend", tensor="loss", what=what, lasted_steps=_SPAN_STEPS + _WINDOW_STEPS)

    def learn(self, stats: StepStats) -> None:
        loss = stats.loss / stats.weight
        if self.steps:
            jump = (loss - self.last_loss) ** 2 / 2
            self.variance += (jump - self.variance) / min(self.steps, _NOISE_MEMORY_STEPS)
        else:
            self.lowest = loss
        self.steps, self.last_loss, self.window_sum = self.steps + 1, loss, self.window_sum + loss
        if self.steps % _WINDOW_STEPS == 0:
            self.window_means = [*self.window_means[1 - _WINDOWS :], self.window_sum / _WINDOW_STEPS]
            self.window_sum, mean = 0.0, sum(self.window_means) / _WINDOWS
            if len(self.window_means) == _WINDOWS and mean < self.lowest:
                self.lowest, self.lowest_steps = mean, _SPAN_STEPS

    def accept(self, stats: StepStats) -> None:
        loss = stats.loss / stats.weight if stats.weight else self.lowest
        self.lowest, self.lowest_steps = max(self.lowest, *self.window_means, loss), _WINDOW_STEPS
        self.window_means = []
