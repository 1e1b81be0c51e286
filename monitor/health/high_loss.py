"""The detector of a loss that stays high."""

import math
from dataclasses import dataclass, replace

from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.health.step_stats import COIN_LOSS, SURPRISE_LOSS, StepStats

_WINDOW_STEPS = 25
_HIGH_WINDOWS = 3
_MARGIN = 1.3
# A loss that is high but has fallen this much is on its way down: the model is adapting to new data.
_RECOVERING = 0.85


@dataclass
class HighLoss:
    """Fires when windows of steps stay above both the run's best and a constant guess, and do not fall.

    The constant guess follows the click rate, which moves the loss of a healthy model severalfold in a day.
    The first step, taken on fresh weights, stands for the best until there is a better window.
    """

    best: float | None = None
    limit: float | None = None
    first_high: float = 0.0
    last_mean: float = 0.0
    high_windows: int = 0
    steps: int = 0
    loss: float = 0.0
    weight: float = 0.0
    rows: float = 0.0
    positives: float | None = 0.0

    def threshold(self) -> float | None:
        return self.limit

    def inspect(self, stats: StepStats) -> Fault | None:
        if self.high_windows < _HIGH_WINDOWS - 1 or (self.steps + 1) % _WINDOW_STEPS:
            return None
        after = replace(self)
        after.learn(stats)
        if after.high_windows < _HIGH_WINDOWS:
            return None
        steps = after.high_windows * _WINDOW_STEPS
        what = f"the loss has stayed near {after.last_mean:.3g} for {steps} steps"
        what += f", over the threshold of {after.limit:.3g}"
        return Fault(kind="trend", tensor="loss", what=what, lasted_steps=steps + _WINDOW_STEPS // 2)

    def learn(self, stats: StepStats) -> None:
        if self.best is None:
            self.best = stats.loss / stats.weight
        self.steps += 1
        self.loss += stats.loss
        self.weight += stats.weight
        self.rows += stats.rows
        is_log_loss = self.positives is not None and not math.isnan(stats.positives)
        self.positives = (self.positives or 0) + stats.positives if is_log_loss else None
        if self.steps % _WINDOW_STEPS == 0:
            self._close_window(self.best)

    def _close_window(self, best: float) -> None:
        mean = self.last_mean = self.loss / self.weight
        if self.positives is None:
            # Nothing says what another loss should be on these rows, so only the fresh weights' loss counts.
            level = max(best, COIN_LOSS)
        else:
            level = max(best, _entropy(self.positives / self.weight))
            self.best = min(best, mean)
            self.positives = 0.0
        self.limit = _MARGIN * level + SURPRISE_LOSS / self.rows
        if mean <= self.limit:
            self.high_windows = 0
        elif not self.high_windows or mean < _RECOVERING * self.first_high:
            self.high_windows, self.first_high = 1, mean
        else:
            self.high_windows += 1
        self.loss = self.weight = self.rows = 0.0


def _entropy(share: float) -> float:
    return -sum(p * math.log(p) for p in (share, 1 - share) if p > 0)
