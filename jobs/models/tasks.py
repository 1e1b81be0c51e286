"""The objective and the outputs of a model with tasks, whatever its kind.

For each task the model gives a logit or a probability, a prediction in the label's unit, or the log of a mean count.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from evenkeel.jobs.data.features import Task
from evenkeel.jobs.metrics.tasks import task_metrics
from evenkeel.jobs.models.binary import logit_loss, probability_loss, to_probability
from evenkeel.jobs.models.bundle import ModelBundle, Outputs, TaskOutput, Tensors
from evenkeel.jobs.models.inputs import TASK_LABELS


class TaskResults(NamedTuple):
    """One task's numbers for each row."""

    outputs: Any
    losses: Any
    labels: Any


def stack_results(results: Sequence[TaskResults]) -> Any:
    """Return the results of the tasks as `Objective.train` defines them."""
    return tf.stack([tf.stack(own) for own in results], axis=1)


@dataclass(frozen=True)
class TaskLosses:
    tasks: Sequence[Task]
    are_logits: bool = True
    user_losses: Mapping[str, Callable[[Any, Any], Any]] = field(default_factory=dict)

    @property
    def main(self) -> int:
        """The position of the task whose output stands for the model's: the first binary one, if there is one."""
        return next((number for number, task in enumerate(self.tasks) if task.is_binary), 0)

    def results(self, outputs: Sequence[Any], inputs: Tensors) -> list[TaskResults]:
        """`outputs` may be those of only the first rows of `inputs`."""
        results = []
        for number, (task, output) in enumerate(zip(self.tasks, outputs, strict=True)):
            if TASK_LABELS in inputs:
                labels = inputs[TASK_LABELS][: output.shape[0], number]
            else:
                labels = tf.fill(tf.shape(output), math.nan)
            is_missing = tf.math.is_nan(labels)
            # A NaN that is masked afterwards would still reach the gradient.
            losses = self._losses(
                task, tf.where(is_missing, 0.0 if task.is_binary else task.mean, labels), output
            )
            if task.loss == "poisson":
                output = unless_nonfinite(output, tf.exp(output))
            results.append(TaskResults(output, tf.where(is_missing, 0.0, losses), labels))
        return results

    def summarize(self, results: Sequence[TaskResults]) -> tuple[Any, Any]:
        """Return each row's one output and loss. The output shows whatever is wrong with that of any task."""
        output, pairs = results[self.main].outputs, list(zip(self.tasks, results, strict=True))
        for task, own in pairs:
            if task.is_binary and not self.are_logits:
                output = tf.where((own.outputs < 0) | (own.outputs > 1), own.outputs, output)
        for own in results:
            output = unless_nonfinite(output, own.outputs)
        return output, tf.add_n([task.weight * own.losses for task, own in pairs])

    def predictions(self, results: Sequence[TaskResults]) -> Tensors:
        output, loss = self.summarize(results)
        return {"output": output, "loss": loss, "tasks": tf.stack([own.outputs for own in results], axis=1)}

    def watched(self) -> dict[str, TaskOutput]:
        return {
            task.name: TaskOutput(
                "logit" if self.are_logits else "probability", task.name not in self.user_losses
            )
            if task.is_binary
            else TaskOutput(
                unit=task.output_unit,
                is_normalized=bool(task.loss_unit) and task.name not in self.user_losses,
            )
            for task in self.tasks
        }

    def outputs(self) -> Outputs:
        def compute(predictions: Tensors) -> Tensors:
            columns = zip(self.tasks, tf.unstack(predictions["tasks"], axis=1), strict=True)
            return {task.name: self._prediction(task, output) for task, output in columns}

        description = (
            "Each task's column is the probability of its label, or for a regression the predicted label."
        )
        return Outputs(compute, [task.name for task in self.tasks], description)

    def _prediction(self, task: Task, output: Any) -> Any:
        if task.is_binary and self.are_logits:
            return to_probability(output)
        return tf.exp(output) if task.loss == "poisson" else output

    def _losses(self, task: Task, labels: Any, outputs: Any) -> Any:
        if task.name in self.user_losses:
            return self.user_losses[task.name](labels, outputs)
        if task.is_binary:
            return (logit_loss if self.are_logits else probability_loss)(labels, outputs)
        unit = task.loss_unit or 1.0
        if task.loss == "poisson":
            # Half the deviance, which unlike the usual form is zero for a perfect prediction.
            return (tf.exp(outputs) - labels * (1 + outputs) + tf.math.xlogy(labels, labels)) / unit**2
        errors = (outputs - labels) / unit
        if task.delta is None:
            return errors * errors
        slopes = tf.clip_by_value(errors, -task.delta / unit, task.delta / unit)
        return slopes * (errors - slopes / 2)


@dataclass(frozen=True)
class TaskObjective:
    forward: Callable[..., Sequence[Any]]
    """Takes the inputs and `training`, and returns the outputs of each task."""
    losses: TaskLosses

    def train(self, inputs: Tensors, labels: Any, context: Any) -> tuple[Any, Any, Any]:
        results = self.losses.results(self.forward(inputs, training=True), inputs)
        return *self.losses.summarize(results), stack_results(results)

    def predict(self, inputs: Tensors, labels: Any) -> Tensors:
        return self.losses.predictions(self.losses.results(self.forward(inputs, training=False), inputs))


def unless_nonfinite(values: Any, others: Any) -> Any:
    """Return `values`, but `others` where those are not finite. So a NaN can be traced back to its op."""
    return tf.where(tf.math.is_finite(others), values, others)


def from_head(task: Task, output: Any) -> Any:
    """Turn what a built-in model's head gives, which is of the size of 1, into the task's output."""
    return task.output_offset + task.output_unit * output


def bundle_with_tasks(model: Any, forward: Callable[..., Sequence[Any]], losses: TaskLosses) -> ModelBundle:
    """Return the bundle of a model whose whole loss is that of its tasks."""
    watched = losses.watched()
    return ModelBundle(
        model=model,
        objective=TaskObjective(forward, losses),
        metrics=partial(task_metrics, are_logits=losses.are_logits),
        outputs=losses.outputs(),
        output=watched[losses.tasks[losses.main].name].output,
        tasks=watched,
    )
