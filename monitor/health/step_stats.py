"""The health numbers of one step, and the slots in which they travel with the gradients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from evenkeel.monitor.common.arrays import Array

# With fewer rows, equal predictions may just be equal rows.
MIN_ROWS_FOR_SPREAD = 8
# Batch norm adds this to a variance by default, so the growth of a smaller one has no effect.
VARIANCE_EPSILON = 1e-3


class Health(NamedTuple):
    """The numbers that one rank measured on its own rows in one step, before the all-reduce and the update.

    They hold sums and not means, because the total sample weight of all ranks is known only after the all-reduce.
    """

    loss: float = 0.0
    """The sum of the rows' losses, each times its sample weight."""
    weight: float = 0.0
    """The sum of the rows' sample weights."""
    rows: float = 0.0
    """The number of rows."""
    gradient_norm: float = 0.0
    """The norm of the summed loss's gradient. It is not finite if any gradient, or its square, is not."""
    nonfinite_predictions: float = 0.0
    """Above 0 if a prediction is NaN or infinite."""
    predictions_out_of_range: float = 0.0
    """Above 0 if a prediction that should be a probability lies outside 0 to 1."""
    nonfinite_state: float = 0.0
    """Above 0 if state that this step would update, such as batch-norm statistics, would be NaN or infinite."""
    prediction_spread: float = math.inf
    """The standard deviation of the predictions. It is infinite if it is unknown, as with too few rows."""
    positives: float = math.nan
    """The total sample weight of the positive rows. It is NaN unless the loss is the log loss of binary labels."""
    expected_loss: float = math.nan
    """The log loss that the model would have on average if its probabilities were true.

    For a normalised regression it is the loss of predicting the mean. Otherwise it is NaN.
    """
    nonfinite_weights: float = 0.0
    """Above 0 if a weight of the model is NaN or infinite."""
    weights_altered: float = 0.0
    """1 if the weights are not what the last update left."""
    weights_digest: float = 0.0
    """A checksum of the model's weights, as a whole number below `2**24`. Ranks with equal weights agree on it."""
    statistics_growth: float = 0.0
    """The most by which this step would raise a moving variance, as a share of its present value."""

    @property
    def tasks(self) -> Mapping[str, "Health"]:
        """For a multi-task model, the numbers of each task, over the rows that the task learns from."""
        return {}

    def with_tasks(self, tasks: Mapping[str, "Health"]) -> "Health":
        """Return these numbers with those of each task attached, by the task's name."""
        if not tasks:
            return self
        health = _HealthWithTasks(*self)
        health.by_task = tasks
        return health

    def of_task(self, task: str | None) -> "Health":
        """Return these numbers with one task's loss and predictions in place of the whole model's."""
        if task is None:
            return self
        own = self.tasks.get(task, Health())
        return self._replace(loss=own.loss, weight=own.weight, prediction_spread=own.prediction_spread)


class _HealthWithTasks(Health):
    """A `Health` with tasks. They are not a field, since programs rely on a `Health` being a tuple of numbers."""

    by_task: Mapping[str, Health]

    @property
    def tasks(self) -> Mapping[str, Health]:
        return self.by_task

    def _replace(self, /, **changes: float) -> Any:
        return Health(*self)._replace(**changes).with_tasks(self.by_task)


class Slot(IntEnum):
    """The columns of the slots, which have one row a rank: `Health`, the guard's own, then each task's `Health`."""

    LOSS = 0
    WEIGHT = 1
    ROWS = 2
    GRADIENT_NORM = 3
    NONFINITE_PREDICTIONS = 4
    PREDICTIONS_OUT_OF_RANGE = 5
    NONFINITE_STATE = 6
    PREDICTION_SPREAD = 7
    POSITIVES = 8
    EXPECTED_LOSS = 9
    NONFINITE_WEIGHTS = 10
    WEIGHTS_ALTERED = 11
    WEIGHTS_DIGEST = 12
    STATISTICS_GROWTH = 13
    WANTS_STOP = 14
    WANTS_SAVE = 15
    SAVE_CHECKED = 16
    DATA_SECONDS = 17
    COMPUTE_SECONDS = 18
    WAIT_SECONDS = 19
    MEMORY_BYTES = 20
    EXCHANGED_BYTES = 21


SLOT_WIDTH = len(Slot)


def slot_width(tasks: Sequence[str]) -> int:
    return SLOT_WIDTH + len(Health._fields) * len(tasks)


def pack_slot(health: Health, tasks: Sequence[str] = (), of_guard: Sequence[float] = ()) -> tuple[float, ...]:
    """Return a rank's slot. Without the guard's own numbers, those are zero."""
    of_guard = of_guard or [0.0] * (SLOT_WIDTH - len(Health._fields))
    of_tasks = (number for name in tasks for number in health.tasks.get(name, Health()))
    return (*health, *of_guard, *of_tasks)


def task_slots(slots: Array, tasks: Sequence[str]) -> dict[str, Array]:
    """Return each task's columns of the slots, which `Slot` numbers as it does the whole model's."""
    width = len(Health._fields)
    return {name: slots[..., SLOT_WIDTH + n * width :][..., :width] for n, name in enumerate(tasks)}


def healths_of(slots: Array, tasks: Sequence[str] = ()) -> list[Health]:
    healths = [Health(*numbers) for numbers in slots[:, : len(Health._fields)].tolist()]
    if not tasks:
        return healths
    by_task = {name: healths_of(own) for name, own in task_slots(slots, tasks).items()}
    return [own.with_tasks({name: by_task[name][rank] for name in tasks}) for rank, own in enumerate(healths)]


@dataclass(frozen=True, slots=True)
class StepStats:
    """The whole job's step as detectors see it. Sums are not divided, as in `Health`."""

    loss: float
    weight: float
    rows: float
    gradient_norm: float
    prediction_spread: float
    positives: float
    expected_loss: float
    statistics_growth: float = 0.0
    tasks: Mapping[str, "StepStats"] = field(default_factory=dict)

    @property
    def is_log_loss(self) -> bool:
        return not math.isnan(self.positives)

    @classmethod
    def of(cls, healths: list[Health]) -> "StepStats":
        healths = [health for health in healths if health.weight] or [Health()]
        by_field: Any = Health._make(zip(*healths, strict=True))
        return cls(
            loss=sum(by_field.loss),
            weight=sum(by_field.weight),
            rows=sum(by_field.rows),
            gradient_norm=math.hypot(*by_field.gradient_norm),
            prediction_spread=max(by_field.prediction_spread),
            positives=sum(by_field.positives),
            expected_loss=sum(by_field.expected_loss),
            statistics_growth=max(by_field.statistics_growth),
            tasks={name: cls.of([own.tasks[name] for own in healths]) for name in healths[0].tasks},
        )
