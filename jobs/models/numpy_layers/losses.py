"""The losses of labels, with their derivatives, on NumPy. A test holds them to `TaskLosses`."""

import numpy as np

from evenkeel.jobs.data.features import Task
from evenkeel.jobs.models.numpy_layers.loss_kernels import LEAST_EXPONENT
from evenkeel.monitor.common.arrays import Array


def label_loss(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Return each row's log loss, and its derivative by the logit."""
    losses, probabilities = softplus(logits)
    return losses - labels * logits, probabilities - labels


def softplus(values: Array) -> tuple[Array, Array]:
    """Return the softplus and its derivative, the sigmoid."""
    odds = np.exp(np.maximum(-np.abs(values), LEAST_EXPONENT))
    return np.maximum(values, 0) + np.log1p(odds), np.where(values < 0, odds, 1) / (1 + odds)


def task_loss(task: Task, outputs: Array, labels: Array) -> tuple[Array, Array]:
    """Return each row's loss, and its derivative by the output. Both are zero where the label is NaN."""
    losses, derivatives = (
        label_loss(outputs, labels) if task.is_binary else _regression_loss(task, outputs, labels)
    )
    is_missing = np.isnan(labels)
    losses[is_missing] = derivatives[is_missing] = 0
    return losses, derivatives


def _regression_loss(task: Task, outputs: Array, labels: Array) -> tuple[Array, Array]:
    unit = task.loss_unit or 1.0
    if task.loss == "poisson":
        means, logs = np.exp(outputs), np.log(np.where(labels > 0, labels, 1))
        return (means - labels * (1 + outputs - logs)) / unit**2, (means - labels) / unit**2
    errors = (outputs - labels) / unit
    if task.delta is None:
        return errors * errors, errors * (2 / unit)
    slopes = np.clip(errors, -task.delta / unit, task.delta / unit)
    return slopes * (errors - slopes / 2), slopes / unit
