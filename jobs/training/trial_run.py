"""Steps of a run with nothing saved or journaled, to try learning rates on and to replay."""

from dataclasses import dataclass

from evenkeel.jobs.data.feed import Feed
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.monitor import Guard
from evenkeel.monitor.common.arrays import Array


@dataclass(frozen=True)
class TrialRun:
    trainer: Trainer
    feed: Feed

    def reset(self) -> None:
        self.trainer.reset()

    def measure(self, step: int, left_out: Array) -> Array:
        health = self.trainer.compute_trial(step, self.feed.rows(step).without(left_out), left_out)
        return self.trainer.exchange_gradients((*health, *[0.0] * (Guard.slot_width - len(health))))

    def apply(self, step: int, learning_rate: float) -> None:
        self.trainer.update(step, learning_rate)
