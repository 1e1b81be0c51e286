"""Gives the guard's experiments any step or any rows of the run, with nothing saved or journaled."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from evenkeel.jobs.data.feed import Feed
from evenkeel.jobs.models.batches import NO_KEYS
from evenkeel.jobs.training import bad_ranges, data_shift
from evenkeel.jobs.training.replayable_step import TrainingStep
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.health.step_stats import pack_slot
from evenkeel.monitor.recovery.protocols import BadRange, DataShift, ReplayableStep

_SAMPLE_ROWS = 4096


class TrialRun:
    """Implements `TrialSteps` for the run of a job file."""

    def __init__(self, trainer: Trainer, feed: Feed) -> None:
        self._trainer, self._feed, self._data = trainer, feed, trainer.data
        self.steps_per_epoch, self.is_shuffled = self._data.order.steps_per_epoch, self._data.order.shuffled

    def step(self, step: int, quarantined: Array) -> TrainingStep:
        return TrainingStep(self._trainer, step, self._feed.rows(step).without(quarantined), quarantined)

    def measure(self, step: int, quarantined: Array) -> Array:
        health = self._trainer.compute_trial(step, self._feed.rows(step).without(quarantined), quarantined)
        return self._trainer.exchange_gradients(pack_slot(health, self._trainer.tasks))

    def apply(self, step: int, learning_rate: float) -> None:
        self._trainer.update(step, learning_rate)

    def sample_numbers(self) -> Array:
        return self._sample

    def find_bad_range(self, key: int, is_bad: Callable[[ReplayableStep], bool]) -> BadRange | None:
        def step_of(keys: Array) -> TrainingStep:
            rows = self._data.train.read(keys).without(self._data.train.masked_keys)
            return TrainingStep(self._trainer, 1, rows, NO_KEYS, reads_other_rows=False)

        return bad_ranges.find_bad_range(self._data, key, step_of, is_bad)

    def files_of(self, step: int) -> list[str]:
        keys, starts = (
            self._data.order.shares(range(step, step + 1), 0, 1)[0],
            self._data.train.first_keys_of_files(),
        )
        numbers = np.unique(np.searchsorted(starts, keys, side="right") - 1)
        return [self._data.train.place(int(starts[number]))[0] for number in numbers]

    def describe_shift(self, step: int) -> DataShift:
        return data_shift.describe_shift(self._data, step)

    @cached_property
    def _sample(self) -> Array:
        return self._data.sample_training_rows(_SAMPLE_ROWS).numbers
