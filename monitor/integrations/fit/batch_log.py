"""The batches of one `fit`, by step, so that lost steps can be trained again and coming ones tried out."""

import bisect
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from evenkeel.monitor.integrations.batches import Batch
from evenkeel.monitor.integrations.fit.inputs import FitInputs

END_OF_DATA = (StopIteration, tf.errors.OutOfRangeError)

MAX_BYTES = 256 << 20
_MIN_STEPS, _MAX_STEPS = 8, 10_000
_STEPS_BETWEEN_SIZES = 64


class BatchLog:
    """Takes batches from Keras' iterator, and keeps the latest. It never changes which batch Keras' next step gets."""

    def __init__(self, inputs: FitInputs) -> None:
        self.steps_per_epoch: int | None = None
        """What Keras expects, if it knows."""
        self.epochs: list[int] = []
        self.first_steps: list[int] = []
        """The first step of each of `epochs`."""
        self.handed = 0
        """How many steps Keras has asked for."""
        self._inputs = inputs
        self._kept: dict[int, Batch] = {}
        self._newest = 0
        self._capacity = _MAX_STEPS
        self._iterator: Any = None
        self._end: BaseException | None = None
        self._second_pass: tuple[int, Iterator[Batch]] | None = None

    def begin_epoch(self, epoch: int) -> None:
        if self.first_steps and self.steps_per_epoch is None:
            self.steps_per_epoch = self.handed + 1 - self.first_steps[-1]
        self.epochs.append(epoch)
        self.first_steps.append(self.handed + 1)
        self._iterator = self._end = None

    def take(self, iterator: Any) -> Batch:
        """Return the batch of Keras' next step, or raise what the iterator raises at its end."""
        self._iterator = iterator
        if self.handed == self._newest:
            self._read()
        self.handed += 1
        while len(self._kept) > self._capacity and (oldest := self._oldest) < self.handed:
            del self._kept[oldest]
        return self._kept[self.handed]

    def pass_over(self) -> None:
        """Count a step without reading its batch."""
        self._kept.clear()
        self._newest = self.handed = self.handed + 1

    def get(self, step: int) -> Batch:
        """Return the batch of any step.

        A coming one is read ahead within this epoch, and beyond it an earlier batch stands in. One that is no
        longer kept comes from a new pass over the data, unless that is a generator.
        """
        while self._newest < step and self._can_read_ahead():
            try:
                self._read()
            except END_OF_DATA:
                break
        if step in self._kept:
            return self._kept[step]
        if self._inputs.can_be_read_again and (step <= self._newest or not self._kept):
            return self._read_again(step)
        count = min(len(self._kept), self._newest + 1 - self.first_steps[-1] or len(self._kept))
        return self._kept[self._newest + 1 - count + (step - self._newest - 1) % count]

    def is_lost(self, step: int) -> bool:
        return step < self._oldest and not self._inputs.can_be_read_again

    def position_of(self, step: int) -> tuple[int, int]:
        """Return a step's epoch, and the number of its batch in that epoch, from 0."""
        place = bisect.bisect_right(self.first_steps, step) - 1
        return self.epochs[place], step - self.first_steps[place]

    @property
    def _oldest(self) -> int:
        return self._newest + 1 - len(self._kept)

    def _can_read_ahead(self) -> bool:
        is_within = (
            self.steps_per_epoch is None or self._newest + 1 < self.first_steps[-1] + self.steps_per_epoch
        )
        return self._iterator is not None and self._end is None and is_within

    def _read(self) -> None:
        if self._end:
            raise self._end
        try:
            data = next(self._iterator)
        except END_OF_DATA as end:
            self._end = end
            raise
        self._newest += 1
        self._kept[self._newest] = batch = self._inputs.training_batch(data)
        if len(self._kept) == 1 or self._newest % _STEPS_BETWEEN_SIZES == 0:
            self._capacity = max(_MIN_STEPS, min(self._capacity, MAX_BYTES // (batch.count_bytes() or 1)))

    def _read_again(self, step: int) -> Batch:
        if self._second_pass is None or self._second_pass[0] != step:
            is_one_stream = self._inputs.options.get("steps_per_epoch") is not None
            position = step - 1 if is_one_stream else self.position_of(step)[1]
            self._second_pass = step, self._inputs.read_again(position)
        batches = self._second_pass[1]
        self._second_pass = step + 1, batches
        return next(batches)
