"""The DSSM's losses: of a row's label, or of its item against negatives."""

import math
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from evenkeel.jobs.models.binary import logit_loss
from evenkeel.jobs.models.bundle import Tensors
from evenkeel.jobs.models.dssm.negatives import ABSENT, ITEM, LOG_CHANCE
from evenkeel.jobs.models.dssm.towers import Dssm
from evenkeel.jobs.spec.models import DssmSpec

# Finite, so that a row without any negative has a loss of zero and no NaN.
_NEVER = -1e30


@dataclass(frozen=True)
class _Negatives:
    """Shaped [rows, negatives]."""

    logits: Any
    log_weights: Any
    """How many items of the catalogue each stands for."""

    def mean(self, values: Any) -> Any:
        shares = tf.nn.softmax(self.log_weights) * tf.cast(self.log_weights > _NEVER, tf.float32)
        return tf.reduce_sum(shares * values, axis=1)


@dataclass(frozen=True)
class Matching:
    model: Dssm
    spec: DssmSpec

    def train(self, inputs: Tensors, labels: Any, context: Any) -> tuple[Any, Any]:
        if not self.spec.negative_sampling:
            logits = self.model(inputs, training=True)
            return logits, logit_loss(labels, logits)
        rows = labels.shape[0]
        users = self.model.user_vectors(self.model.user.own(inputs, slice(rows)), training=True)
        items = self.model.item_vectors(inputs, training=True)
        logits = tf.reduce_sum(users * items[:rows], axis=1)
        losses = self._losses(
            logits, labels, _negatives(users, items, context, self.spec.negative_sampling.file)
        )
        # An item that overflows may spoil only other ranks' rows, so its own row must show it.
        return tf.where(tf.math.is_finite(tf.reduce_sum(items[:rows] ** 2, axis=1)), logits, math.nan), losses

    def predict(self, inputs: Tensors, labels: Any) -> Tensors:
        users, items = self.model.user_vectors(inputs), self.model.item_vectors(inputs)
        logits = tf.reduce_sum(users * items, axis=1)
        return {"output": logits, "loss": logit_loss(labels, logits), "user": users, "item": items}

    def _losses(self, logits: Any, labels: Any, groups: list[_Negatives]) -> Any:
        if self.spec.loss == "softmax":
            every = tf.concat([logits[:, None], *(group.logits + group.log_weights for group in groups)], 1)
            return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.zeros_like(logits, tf.int32), every)
        if self.spec.loss == "pairwise":
            return sum(group.mean(tf.nn.softplus(group.logits - logits[:, None])) for group in groups)
        return logit_loss(labels, logits) + labels * sum(g.mean(tf.nn.softplus(g.logits)) for g in groups)


def _negatives(users: Any, items: Any, context: Any, each: int) -> list[_Negatives]:
    """A batch holds the rank's rows, then `each` negatives for each of them, then those that all rows share."""
    rows = users.shape[0]
    own, shared = slice(rows, rows * (1 + each)), slice(rows * (1 + each), None)

    def group(logits: Any, theirs: Any) -> _Negatives:
        counts = (theirs[..., ITEM] != ABSENT) & (theirs[..., ITEM] != context[:rows, None, ITEM])
        return _Negatives(logits, tf.where(counts, -theirs[..., LOG_CHANCE], _NEVER))

    groups = []
    if each:
        logits = tf.reduce_sum(users[:, None] * tf.reshape(items[own], (rows, each, -1)), axis=2)
        groups.append(group(logits, tf.reshape(context[own], (rows, each, -1))))
    if items.shape[0] > own.stop:
        groups.append(group(tf.matmul(users, items[shared], transpose_b=True), context[None, shared]))
    return groups
