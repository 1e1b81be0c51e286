"""The DSSM's losses: of a row's label, or of its item against negatives."""

import math
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from evenkeel.jobs.models.binary import logit_loss
from evenkeel.jobs.models.bundle import Tensors
from evenkeel.jobs.models.dssm.item_index import ABSENT, EVERY_GROUP, GROUP, ITEM, LOG_Q
from evenkeel.jobs.models.dssm.towers import Dssm
from evenkeel.jobs.models.numpy_layers.loss_kernels import MASKED
from evenkeel.jobs.models.tasks import TaskLosses, TaskResults, stack_results, unless_nonfinite
from evenkeel.jobs.spec.models import DssmSpec


@dataclass(frozen=True)
class _Negatives:
    """Holds tensors shaped [rows, negatives]."""

    logits: Any
    log_weights: Any
    """The logQ correction: minus the log of the probability that the negative was sampled."""

    def mean(self, values: Any) -> Any:
        weights = tf.nn.softmax(self.log_weights) * tf.cast(self.log_weights > MASKED, tf.float32)
        return tf.reduce_sum(weights * values, axis=1)


@dataclass(frozen=True)
class DssmObjective:
    model: Dssm
    spec: DssmSpec
    tasks: TaskLosses | None = None

    def train(self, inputs: Tensors, labels: Any, context: Any) -> tuple[Any, ...]:
        sampling = self.spec.negative_sampling
        if not (sampling or self.tasks):
            logits = self.model(inputs, training=True)
            return logits, logit_loss(labels, logits)
        rows = labels.shape[0]
        users = self.model.user_vectors(self.model.user.select_inputs(inputs, slice(rows)), training=True)
        items = self.model.item_vectors(inputs, training=True)
        if not sampling:
            assert self.tasks
            results = self.tasks.results(self.model.task_outputs(inputs, users, items), inputs)
            return *self.tasks.summarize(results), stack_results(results)
        logits = tf.reduce_sum(users * items[:rows], axis=1)
        losses = self._losses(logits, labels, _negatives(users, items, context, sampling.file))
        # An item that overflows may affect only other ranks' rows, so its own row must show it.
        logits = tf.where(tf.math.is_finite(tf.reduce_sum(items[:rows] ** 2, axis=1)), logits, math.nan)
        if not self.tasks:
            return logits, losses
        # Negative rows keep their weight for the tasks, so a ranking loss must mask them here.
        is_ranked = (labels > 0) | (self.spec.loss == "logistic")
        retrieval = TaskResults(
            logits, tf.where(is_ranked, losses, 0.0), tf.where(is_ranked, labels, math.nan)
        )
        results = self.tasks.results(self.model.task_outputs(inputs, users, items[:rows]), inputs)
        outputs, task_losses = self.tasks.summarize(results)
        return (
            unless_nonfinite(logits, outputs),
            retrieval.losses + task_losses,
            stack_results([*results, retrieval]),
        )

    def predict(self, inputs: Tensors, labels: Any) -> Tensors:
        users, items = self.model.user_vectors(inputs), self.model.item_vectors(inputs)
        logits = tf.reduce_sum(users * items, axis=1)
        found = {"output": logits, "loss": logit_loss(labels, logits)}
        if self.tasks:
            found = self.tasks.predictions(
                self.tasks.results(self.model.task_outputs(inputs, users, items), inputs)
            )
            if self.spec.negative_sampling:
                found["output"] = unless_nonfinite(logits, found["output"])
        return found | {"user": users, "item": items}

    def _losses(self, logits: Any, labels: Any, groups: list[_Negatives]) -> Any:
        if self.spec.loss == "softmax":
            all_logits = tf.concat(
                [logits[:, None], *(group.logits + group.log_weights for group in groups)], 1
            )
            return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.zeros_like(logits, tf.int32), all_logits)
        if self.spec.loss == "pairwise":
            return sum(group.mean(tf.nn.softplus(group.logits - logits[:, None])) for group in groups)
        if self.spec.loss == "contrastive":
            excess = sum(group.mean(tf.nn.relu(group.logits - self.spec.margin)) for group in groups)
            return 1 - logits + self.spec.negative_weight * excess
        return logit_loss(labels, logits) + labels * sum(g.mean(tf.nn.softplus(g.logits)) for g in groups)


def _negatives(users: Any, items: Any, context: Any, per_row: int) -> list[_Negatives]:
    """A batch holds the rank's rows, then `per_row` negatives for each of them, then those that all rows share."""
    rows = users.shape[0]
    from_file, shared = slice(rows, rows * (1 + per_row)), slice(rows * (1 + per_row), None)

    def group(logits: Any, negatives_context: Any) -> _Negatives:
        # Empty slots are masked, and so are accidental hits: negatives that are the row's own item.
        negative_items = negatives_context[..., ITEM]
        is_valid = (negative_items != ABSENT) & (negative_items != context[:rows, None, ITEM])
        if context.shape[1] > GROUP:
            negative_groups = negatives_context[..., GROUP]
            is_valid &= (negative_groups == EVERY_GROUP) | (negative_groups == context[:rows, None, GROUP])
        return _Negatives(logits, tf.where(is_valid, -negatives_context[..., LOG_Q], MASKED))

    groups = []
    if per_row:
        logits = tf.reduce_sum(users[:, None] * tf.reshape(items[from_file], (rows, per_row, -1)), axis=2)
        groups.append(group(logits, tf.reshape(context[from_file], (rows, per_row, -1))))
    if items.shape[0] > from_file.stop:
        groups.append(group(tf.matmul(users, items[shared], transpose_b=True), context[None, shared]))
    return groups
