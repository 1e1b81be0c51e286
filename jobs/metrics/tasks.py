"""The metrics of a model with tasks. Each task has those of its label, on the rows that it is learned on."""

from dataclasses import replace

import numpy as np

from evenkeel.jobs.data.features import Layout, Rows, Task
from evenkeel.jobs.metrics.binary import Auc, BinaryAccuracy, LogLoss, to_probabilities
from evenkeel.jobs.metrics.metric import (
    EvaluationContext,
    MeanLoss,
    Metric,
    MetricGroup,
    MetricResult,
    Predictions,
)
from evenkeel.jobs.metrics.regression import RegressionErrors
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.distributed.communicator import Communicator


class OfTask(MetricGroup):
    """Computes metrics on one task's labels and outputs, and prefixes their names with the task's name."""

    def __init__(self, layout: Layout, task: str, *metrics: Metric) -> None:
        super().__init__(metrics)
        self._task, self._number = task, list(layout.tasks).index(task)
        self._column = layout.task_labels.start + self._number

    def update(self, rows: Rows, predictions: Predictions) -> None:
        labels = rows.numbers[:, self._column]
        has_label = ~np.isnan(labels)
        outputs = predictions["tasks"][has_label, self._number]
        super().update(replace(rows, labels=labels)[has_label], {"output": outputs})

    def result(self, comm: Communicator) -> MetricResult:
        found = super().result(comm)
        return MetricResult(
            {f"{self._task}_{name}": value for name, value in found.values.items()},
            task_curves={self._task: found.curve} if found.curve else {},
        )


def task_metrics(context: EvaluationContext, *, are_logits: bool = True) -> list[Metric]:
    """Return each task's metrics, and `loss`, the weighted sum of the tasks' losses."""
    found: list[Metric] = []
    for name, task in context.layout.tasks.items():
        binary = [Auc(are_logits), LogLoss(are_logits), BinaryAccuracy(are_logits)]
        own = binary if task.is_binary else [RegressionErrors(is_count=task.loss == "poisson")]
        found.append(OfTask(context.layout, name, *own))
    return [*found, MeanLoss("loss")]


def to_predictions(task: Task, are_logits: bool, outputs: Array) -> Array:
    """Return a task's outputs as `predict` writes them."""
    if task.is_binary:
        return to_probabilities(outputs, are_logits)
    return np.exp(outputs) if task.loss == "poisson" else outputs
