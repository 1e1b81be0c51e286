"""What the text models share: each token is predicted from those before it."""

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
from evenkeel.jobs.models.bundle import Generation, ModelBundle, Outputs, Tensors
from evenkeel.jobs.models.inputs import ids_input_name
from evenkeel.jobs.models.layers import sequence_lengths


def shift_right(embedded: Any) -> Any:
    """Give each position the embedding of the token before it, and the first one zeros."""
    return tf.pad(embedded[:, :-1], [[0, 0], [1, 0], [0, 0]])


@dataclass(frozen=True)
class _NextTokenObjective:
    """A row's loss is the mean over its tokens and its weight is their count, so that every token counts once."""

    model: Any
    target: str
    predicts_end: bool
    """Whether the first padding after a text is a token to predict, which marks the text's end."""

    def train(self, inputs: Tensors, labels: Any, context: Any) -> tuple[Any, Any]:
        results = self._forward(inputs, training=True)
        return results["output"], results["loss"]

    def predict(self, inputs: Tensors, labels: Any) -> Tensors:
        return self._forward(inputs, training=False)

    def _forward(self, inputs: Tensors, training: bool) -> Tensors:
        logits, ids = self.model(inputs, training=training), inputs[ids_input_name(self.target)]
        mask = tf.sequence_mask(sequence_lengths(ids) + int(self.predicts_end), ids.shape[1], tf.float32)
        tokens = tf.reduce_sum(mask, axis=1)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(ids, logits)
        loss = tf.reduce_sum(mask * losses, axis=1) / tf.maximum(tokens, 1)
        is_correct = tf.argmax(logits, axis=2, output_type=tf.int32) == ids
        return {
            # The loss shows any logit that is not finite. It cannot be the output, as it varies after a collapse too.
            "output": tf.where(tf.math.is_finite(loss), tf.reduce_mean(logits[:, :, 0], axis=1), math.nan),
            "loss": loss,
            "tokens": tokens,
            "correct_tokens": tf.reduce_sum(mask * tf.cast(is_correct, tf.float32), axis=1),
        }


class _TokenBatcher(Batcher):
    def __init__(self, objective: _NextTokenObjective, data: Dataset, capacity: int) -> None:
        super().__init__(data, capacity)
        self._objective = objective

    def make_batch(self, step: int, rows: Rows) -> Batch:
        ids = rows.cells(self.data.layout, self._objective.target)
        tokens = np.minimum(np.count_nonzero(ids, axis=1) + self._objective.predicts_end, ids.shape[1])
        return Batch.from_rows(replace(rows, weights=rows.weights * tokens.astype(np.float32)))


def _compute_outputs(predictions: Tensors) -> Tensors:
    # The probability of a long text underflows in float32.
    loss, tokens = (tf.cast(predictions[name], tf.float64) for name in ("loss", "tokens"))
    return {
        "probability": tf.exp(-loss * tokens),
        "logloss": predictions["loss"],
        "perplexity": tf.cast(tf.exp(loss), tf.float32),
        "tokens": tf.cast(tokens, tf.int32),
    }


def text_model_bundle(model: Any, generation: Generation) -> ModelBundle:
    """Bundle a model that returns logits shaped [rows, positions, tokens]."""
    model.build(None)
    objective = _NextTokenObjective(model, generation.target, predicts_end=not generation.continues_prompt)
    return ModelBundle(
        model=model,
        objective=objective,
        metrics=lambda context: [Perplexity(with_exact_match=objective.predicts_end)],
        outputs=Outputs(
            _compute_outputs,
            ["probability", "logloss", "perplexity", "tokens"],
            "`probability` is that of the whole text, and `logloss` and `perplexity` are for each token.",
        ),
        generation=generation,
        batcher=partial(_TokenBatcher, objective),
    )
