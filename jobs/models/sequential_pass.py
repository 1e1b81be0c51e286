"""The NumPy pass of a model that is one stack of layers over all features, with an output for each task."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evenkeel.jobs.data.features import Layout, Rows, Task
from evenkeel.jobs.models.batches import Batch
from evenkeel.jobs.models.numpy_layers.layers import Views, row_noise
from evenkeel.jobs.models.numpy_layers.losses import task_loss
from evenkeel.jobs.models.numpy_layers.tower import TowerPass
from evenkeel.jobs.models.tasks import TaskLosses, from_head
from evenkeel.monitor.common.arrays import Array, Arrays


class SequentialPass:
    """Implements `NumpyPass`. If the layout has no tasks, the one in `tasks` stands for the job's binary label."""

    def __init__(self, tasks: Sequence[Task], model: Any, layout: Layout, views: Views) -> None:
        self._tasks, self._layout, self._main = tasks, layout, TaskLosses(tasks).main
        self._weights = np.array([task.weight for task in tasks], np.float32)
        self._units = np.array([task.output_unit for task in tasks], np.float32)
        self._stack = TowerPass(model, layout, views)

    def predict(self, embedded: Array, rows: Rows) -> Arrays:
        results = self._run(embedded, rows, None)[0]
        of_tasks = {"tasks": results[0].T} if self._layout.tasks else {}
        return {"output": self._one_output(results), "loss": self._weights @ results[1], **of_tasks}

    def train(self, embedded: Array, batch: Batch, seed: int) -> tuple[Array, ...]:
        results, derivatives = self._run(embedded, batch, row_noise(batch.keys, seed))
        embedding_grads = np.zeros_like(embedded)
        head_grads = derivatives.T * self._units * self._weights * batch.weights[:, None]
        self._stack.backward(head_grads, batch.weights[:0], embedding_grads)
        loss = np.array(self._weights @ results[1] @ batch.weights, np.float32)
        return self._one_output(results), loss, embedding_grads, *([results] if self._layout.tasks else [])

    def _run(self, embedded: Array, rows: Rows | Batch, noise: Array | None) -> tuple[Array, Array]:
        """Return the results of the tasks, and the derivatives of their losses."""
        heads = self._stack.forward(embedded, rows.numbers, slice(None), noise)[0]
        results = np.empty((3, len(self._tasks), len(heads)), np.float32)
        (outputs, losses, labels), derivatives = results, np.empty_like(results[0])
        labels[:] = rows.numbers[:, self._layout.task_labels].T if self._layout.tasks else rows.labels
        for number, task in enumerate(self._tasks):
            outputs[number] = from_head(task, heads[:, number])
            losses[number], derivatives[number] = task_loss(task, outputs[number], labels[number])
            if task.loss == "poisson":
                outputs[number, np.isinf(np.exp(outputs[number]))] = np.inf
        return results, derivatives

    def _one_output(self, results: Array) -> Array:
        return np.where(np.isfinite(results[0]).all(axis=0), results[0, self._main], np.nan)
