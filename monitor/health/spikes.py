"""Detectors of one step that is far above all recent ones."""

import math
import statistics
from dataclasses import dataclass, field
from itertools import pairwise
from typing import ClassVar

from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.health.step_stats import StepStats
from evenkeel.monitor.journal.events import Tensor

_BLOCK_STEPS = 50
_BLOCKS = 8
# The log loss has a known scale. With rare clicks, a healthy step's can be a thousand times the last one's, but it
# is never far above a coin's, plus that of a few rows that the model all but ruled out.
_COIN_LOSS, _SURPRISE_LOSS = math.log(2), 40.0
_FIRST_REGRESSION_LOSS = 30.0


@dataclass
class _Spike:
    """Compares a step with the peaks of recent blocks of steps, and allows more where the peaks vary.

    It uses peaks rather than a mean and a deviation, because with rare classes or heavy tails a healthy step is
    often a hundred deviations from the median. The first step, taken on fresh weights, sets a floor that stays.
    """

    factor: ClassVar[float]
    tensor: ClassVar[Tensor]
    label: ClassVar[str]

    floor: float = 0.0
    peaks: list[float] = field(default_factory=list)
    steps: int = 0
    full_weight: float = 0.0
    limit: float = 0.0
    """The threshold that the finished blocks give."""
    accepted: float = 0.0
    """The largest spike that diagnosis found harmless."""

    def _value(self, stats: StepStats) -> float:
        raise NotImplementedError

    def _floor(self, first: StepStats) -> float:
        raise NotImplementedError

    def _first_threshold(self, first: StepStats) -> float | None:
        return None

    def _per_row(self, total: float, stats: StepStats) -> float:
        # Divided by a full step's weight, so that a last batch of one row is no spike.
        return total / max(stats.weight, self.full_weight)

    def threshold(self) -> float | None:
        if not self.peaks:
            return None
        return max(self.limit or self.factor * max(self.floor, *self.peaks), 2 * self.accepted) or None

    def inspect(self, stats: StepStats) -> Fault | None:
        threshold, value = self.threshold() or self._first_threshold(stats), self._value(stats)
        if threshold is None or value <= threshold:
            return None
        what = f"{self.label} jumped to {value:.3g}, over the threshold of {threshold:.3g}"
        return Fault(kind="spike", tensor=self.tensor, what=what, excess=value / threshold)

    def learn(self, stats: StepStats) -> None:
        value = abs(self._value(stats))
        if not self.steps:
            self.floor = self._floor(stats)
        if self.steps % _BLOCK_STEPS == 0:
            self.limit = self._limit_of_blocks()
            self.peaks = [*self.peaks[1 - _BLOCKS :], value]
        self.peaks[-1] = max(self.peaks[-1], value)
        self.full_weight += (stats.weight - self.full_weight) / min(self.steps + 1, _BLOCK_STEPS)
        self.steps += 1

    def accept(self, stats: StepStats) -> None:
        self.accepted = max(self.accepted, self._value(stats))

    def _limit_of_blocks(self) -> float:
        logs = [math.log(peak) for peak in self.peaks if peak > 0]
        if not logs:
            return 0.0
        middle = statistics.median_high(logs)
        # The noise is the median gap between neighbouring blocks, so that a falling loss does not count as noise.
        gaps = [abs(later - earlier) for earlier, later in pairwise(logs)]
        noise = statistics.median(gaps) if len(gaps) > 2 else 0.0
        return self.factor * max(self.floor, math.exp(middle + noise))


class LossSpike(_Spike):
    factor = 4.0
    tensor = "loss"
    label = "the loss"

    def _value(self, stats: StepStats) -> float:
        return self._per_row(stats.loss, stats)

    def _floor(self, first: StepStats) -> float:
        known = max(_COIN_LOSS, _SURPRISE_LOSS / self.factor / first.rows) if first.is_log_loss else 0.0
        return max(abs(first.loss) / first.weight, known)

    def _first_threshold(self, first: StepStats) -> float | None:
        # A shuffled file of absurd labels is in every step, so it would set the floor and never stand out.
        if first.is_log_loss or not first.expected_loss > 0:
            return None
        return max(_FIRST_REGRESSION_LOSS * first.expected_loss / first.weight, 2 * self.accepted)


class GradientSpike(_Spike):
    factor = 10.0
    tensor = "gradients"
    label = "the gradient norm"

    def _value(self, stats: StepStats) -> float:
        return self._per_row(stats.gradient_norm, stats)

    def _floor(self, first: StepStats) -> float:
        # A first step with a tiny log loss has a tiny gradient, so it is scaled to a step with a coin's loss.
        loss = first.loss / first.weight
        scale = _COIN_LOSS / loss if first.is_log_loss and 0 < loss < _COIN_LOSS else 1
        return scale * first.gradient_norm / first.weight


class StatisticsSpike(_Spike):
    """Batch norm hides an outlier from the loss and the gradients, but not from its moving variance."""

    factor = 10.0
    tensor = "weights"
    label = "the relative growth of a moving variance"

    def _value(self, stats: StepStats) -> float:
        return stats.statistics_growth

    def _floor(self, first: StepStats) -> float:
        return 1 / self.factor

    def threshold(self) -> float | None:
        # Growth has no unit, so even the first step can be judged.
        return super().threshold() if self.peaks else max(self.factor, 2 * self.accepted)

    def learn(self, stats: StepStats) -> None:
        # Growth is relative, so it is large only until the statistics have left their initial values.
        self.floor, self.peaks = self._floor(stats), [stats.statistics_growth]
