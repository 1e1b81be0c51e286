"""What the models that write text share: each token is predicted from those before it."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.metrics.tokens import Perplexity
from evenkeel.jobs.models.batches import Batch, Batcher
from evenkeel.jobs.models.bundle import ModelBundle, Tensors
from evenkeel.jobs.models.inputs import ids_of
from evenkeel.jobs.models.layers import lengths_of


def delayed(embedded: Any) -> Any:
    """Each position gets the embedding of the token before it, and the first gets zeros."""
    return tf.pad(embedded[:, :-1], [[0, 0], [1, 0], [0, 0]])


@dataclass(frozen=True)
class _Writing:
    """A row's loss is the mean over its tokens, and it weighs as many: so each token counts once, on any ranks."""

    model: Any
    target: str
    ends: bool
    """Whether the first padding after a text is a token to predict: its end."""

    def train(self, inputs: Tensors, labels: Any, context: Any) -> tuple[Any, Any]:
        scored = self._scored(inputs, training=True)
        return scored["output"], scored["loss"]

    def predict(self, inputs: Tensors, labels: Any) -> Tensors:
        return self._scored(inputs, training=False)

    def _scored(self, inputs: Tensors, training: bool) -> Tensors:
        logits, ids = self.model(inputs, training=training), inputs[ids_of(self.target)]
        counts = tf.sequence_mask(lengths_of(ids) + int(self.ends), ids.shape[1], tf.float32)
        tokens = tf.reduce_sum(counts, axis=1)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(ids, logits)
        loss = tf.reduce_sum(counts * losses, axis=1) / tf.maximum(tokens, 1)
        is_right = tf.argmax(logits, axis=2, output_type=tf.int32) == ids
        return {
            # A logit that is not finite spoils the loss. The loss itself varies even once a model has collapsed.
            "output": tf.where(tf.math.is_finite(loss), tf.reduce_mean(logits[:, :, 0], axis=1), math.nan),
            "loss": loss,
            "tokens": tokens,
            "right_tokens": tf.reduce_sum(counts * tf.cast(is_right, tf.float32), axis=1),
        }


class _TokenBatcher(Batcher):
    def __init__(self, objective: _Writing, data: Dataset, capacity: int) -> None:
        super().__init__(data, capacity)
        self._objective = objective

    def make_batch(self, step: int, rows: Rows) -> Batch:
        ids = rows.cells(self.data.layout, self._objective.target)
        tokens = np.minimum(np.count_nonzero(ids, axis=1) + self._objective.ends, ids.shape[1])
        return Batch.from_rows(replace(rows, weights=rows.weights * tokens.astype(np.float32)))


def writer(model: Any, target: str, *, ends: bool) -> ModelBundle:
    """For a model that gives logits shaped [rows, positions, tokens] for the feature `target`."""
    model.build(None)
    objective = _Writing(model, target, ends)
    return ModelBundle(
        model=model,
        objective=objective,
        metrics=lambda scoring: [Perplexity(scores_whole_rows=ends)],
        batcher=partial(_TokenBatcher, objective),
        writes=target,
    )
