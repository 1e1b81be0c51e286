"""An encoder that reads both ways, and a decoder that attends to it."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.models.autoregressive import delayed, writer
from evenkeel.jobs.models.bundle import ModelBundle, Tensors
from evenkeel.jobs.models.inputs import ids_of
from evenkeel.jobs.models.layers import at_last_token, dense, dropper, lengths_of, recurrent
from evenkeel.jobs.spec.models.sequences import INPUT, TARGET, Seq2SeqSpec

# Finite, so that attention over an empty input is no 0/0.
_UNSEEN = -1e9


class Seq2Seq(keras.Model):  # type: ignore[misc]
    def __init__(self, spec: Seq2SeqSpec, tokens: int) -> None:
        super().__init__(name="seq2seq")
        self._spec, self._tokens = spec, tokens
        self.drop = dropper(spec.dropout)

    def build(self, shapes: Any) -> None:
        cell, units, dim = self._spec.cell, self._spec.units, self._spec.embedding_dim
        self.forwards = recurrent(cell, units // 2, dim, "forwards")
        self.backwards = recurrent(cell, units - units // 2, dim, "backwards")
        self.decoder = recurrent(cell, units, dim, "decoder")
        self.keys = dense(units, units, "keys", use_bias=False)
        self.blend = dense(units, 2 * units, "blend", activation="tanh")
        self.head = dense(self._tokens, units, "head")

    def call(self, inputs: Tensors, training: bool = False) -> Any:
        source, lengths = inputs[INPUT], lengths_of(inputs[ids_of(INPUT)])
        forwards, backwards = self.forwards(source), self.backwards(_mirrored(source, lengths))
        gist = tf.concat([at_last_token(forwards, lengths), at_last_token(backwards, lengths)], axis=1)
        is_token = tf.sequence_mask(lengths, source.shape[1], tf.float32)
        memory = tf.concat([forwards, _mirrored(backwards, lengths)], axis=2) * is_token[:, :, None]
        memory = self.drop(memory, training=training)

        states = self.decoder(
            delayed(inputs[TARGET]), initial_state=[gist] * (1 + (self._spec.cell == "lstm"))
        )
        scores = tf.matmul(states, self.keys(memory), transpose_b=True) + _UNSEEN * (1 - is_token[:, None])
        attended = tf.matmul(tf.nn.softmax(scores), memory)
        return self.head(self.drop(self.blend(tf.concat([states, attended], axis=2)), training=training))


def _mirrored(sequences: Any, lengths: Any) -> Any:
    """The tokens in reverse order. Padding stays behind them."""
    return tf.reverse_sequence(sequences, lengths, seq_axis=1, batch_axis=0)


def build(spec: Seq2SeqSpec, layout: Layout, classes: Sequence[str], positive_share: float) -> ModelBundle:
    return writer(Seq2Seq(spec, layout.features[TARGET].vocabulary_size or 0), TARGET, ends=True)
