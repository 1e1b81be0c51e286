"""The tasks of a model that predicts several labels, or a number."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from evenkeel.jobs.spec.data import Label
from evenkeel.jobs.spec.shorthands import Names, ShorthandSection

TaskLoss = Literal["logistic", "mse", "huber", "poisson"]

MAX_TASKS = 32
RETRIEVAL_TASK = "retrieval"

# A task's name begins the names of its metrics, and is that of a column, a layer and a tensor.
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_TAKEN_NAMES = (
    RETRIEVAL_TASK,
    "problem",
    "probability",
    "score",
    "user",
    "left_out",
    "ranked",
    "domain",
    "pr",
)
_METRIC_PREFIXES = ("pr", "user")


class TaskSpec(ShorthandSection):
    shorthand_key = "label"
    label: Label
    """The task's label: a column name, or a mapping. A row without this label trains only the other tasks."""
    loss: TaskLoss = "logistic"
    """The loss function: `logistic` for a binary label, `mse` or `huber` for regression, and `poisson` for counts."""
    weight: float = Field(1.0, ge=1e-6, le=1e6)
    """The task's loss weight in the total loss."""
    given: str | None = None
    """An earlier binary task. This task trains and is evaluated only on its positive rows, as conversion given
    click."""
    missing: Names | None = None
    """Values that mean that a row has no label, such as -1, in addition to the source's `missing`."""
    normalize: bool = True
    """Whether a regression loss is scaled by the label's spread, so that its unit does not outweigh other tasks."""
    delta: float | None = Field(None, gt=0, le=1e30)
    """The Huber threshold, in the label's unit. The default is the label's standard deviation."""

    @property
    def is_binary(self) -> bool:
        return self.loss == "logistic"

    @model_validator(mode="after")
    def _check_options(self) -> "TaskSpec":
        if not self.is_binary and (self.label.at_least is not None or self.label.positive is not None):
            raise ValueError(f"`at_least` and `positive` make a binary label, and the loss is {self.loss}")
        if self.delta and self.loss != "huber":
            raise ValueError(f"`delta` is for `loss: huber`, and the loss is {self.loss}")
        return self


def _check_tasks(tasks: dict[str, TaskSpec]) -> dict[str, TaskSpec]:
    earlier_binary: list[str] = []
    for name, task in tasks.items():
        if not _NAME.fullmatch(name):
            raise ValueError(f"name the task {name!r} with a letter, then up to 63 letters, digits and `_`")
        if name in _TAKEN_NAMES or name in [f"{own}_{end}" for own in tasks for end in _METRIC_PREFIXES]:
            raise ValueError(f"the name {name} is taken by a metric or an output; choose another")
        if task.given and task.given not in earlier_binary:
            raise ValueError(
                f"{name} is given {task.given}, which must be a binary task above it; "
                f"there are: {', '.join(earlier_binary) or 'none'}"
            )
        if task.is_binary:
            earlier_binary.append(name)
    return tasks


Tasks = Annotated[
    dict[str, TaskSpec], Field(min_length=1, max_length=MAX_TASKS), AfterValidator(_check_tasks)
]
