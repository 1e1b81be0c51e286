"""Detectors of one step that is far above all recent ones."""

from dataclasses import dataclass, field
from typing import ClassVar

from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.health.step_stats import COIN_LOSS, SURPRISE_LOSS, StepStats
from evenkeel.monitor.journal.events import Tensor

_BLOCK_STEPS = 50
_BLOCKS = 8


@dataclass
class _Spike:
    """Compares a step with the peaks of recent blocks of steps.

    Peaks, not means and deviations: with rare clicks and small batches, a healthy step is often a hundred
    deviations from the median. The first step, taken on fresh weights, sets a floor that stays.
    """

    factor: ClassVar[float]
    tensor: ClassVar[Tensor]
    label: ClassVar[str]

    floor: float = 0.0
    peaks: list[float] = field(default_factory=list)
    steps: int = 0
    full_weight: float = 0.0

    def _sum(self, stats: StepStats) -> float:
        raise NotImplementedError

    def _floor(self, first: StepStats) -> float:
        raise NotImplementedError

    def _value(self, stats: StepStats) -> float:
        # Over a full step's weight, so that a last batch of one row is no spike.
        return self._sum(stats) / max(stats.weight, self.full_weight)

    def threshold(self) -> float | None:
        if not self.peaks:
            return None
        median_peak = sorted(self.peaks)[len(self.peaks) // 2]
        level = max(self.floor, median_peak)
        return self.factor * level if level > 0 else None

    def inspect(self, stats: StepStats) -> Fault | None:
        threshold, value = self.threshold(), self._value(stats)
        if threshold is None or value <= threshold:
            return None
        what = f"{self.label} jumped to {value:.3g}, over the threshold of {threshold:.3g}"
        return Fault(kind="spike", tensor=self.tensor, what=what)

    def learn(self, stats: StepStats) -> None:
        value = self._value(stats)
        if not self.steps:
            self.floor = self._floor(stats)
        if self.steps % _BLOCK_STEPS == 0:
            self.peaks = [*self.peaks[1 - _BLOCKS :], value]
        self.peaks[-1] = max(self.peaks[-1], value)
        self.full_weight += (stats.weight - self.full_weight) / min(self.steps + 1, _BLOCK_STEPS)
        self.steps += 1


class LossSpike(_Spike):
    factor = 4.0
    tensor = "loss"
    label = "the loss"

    def _sum(self, stats: StepStats) -> float:
        return stats.loss

    def _floor(self, first: StepStats) -> float:
        return max(first.loss / first.weight, COIN_LOSS, SURPRISE_LOSS / self.factor / first.rows)


class GradientSpike(_Spike):
    factor = 100.0
    tensor = "gradients"
    label = "the gradient norm"

    def _sum(self, stats: StepStats) -> float:
        return stats.gradient_norm

    def _floor(self, first: StepStats) -> float:
        # A first step with a tiny loss has a tiny gradient: scale it to a step with a coin's loss.
        loss = first.loss / first.weight
        return first.gradient_norm / first.weight * (COIN_LOSS / loss if 0 < loss < COIN_LOSS else 1)
