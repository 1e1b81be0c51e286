"""A bidirectional encoder, and a decoder with attention."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.models.autoregressive import shift_right, text_model_bundle
from evenkeel.jobs.models.bundle import Generation, ModelBundle, Tensors
from evenkeel.jobs.models.inputs import ids_input_name
from evenkeel.jobs.models.layers import dense, dropout_layer, last_output, recurrent, sequence_lengths
from evenkeel.jobs.spec.models.sequences import INPUT, TARGET, Seq2SeqSpec

# The mask is finite, so that attention over an empty input does not divide zero by zero.
_MASKED = -1e9


class Seq2Seq(keras.Model):  # type: ignore[misc]
    def __init__(self, spec: Seq2SeqSpec, tokens: int) -> None:
        super().__init__(name="seq2seq")
        self._spec, self._tokens = spec, tokens
        self.drop = dropout_layer(spec.dropout)

    def build(self, shapes: Any) -> None:
        cell, units, dim = self._spec.cell, self._spec.units, self._spec.embedding_dim
        self.forwards = recurrent(cell, units // 2, dim, "forwards")
        self.backwards = recurrent(cell, units - units // 2, dim, "backwards")
        self.decoder = recurrent(cell, units, dim, "decoder")
        self.keys = dense(units, units, "keys", use_bias=False)
        self.blend = dense(units, 2 * units, "blend", activation="tanh")
        self.head = dense(self._tokens, units, "head")

    def call(self, inputs: Tensors, training: bool = False) -> Any:
        source, lengths = inputs[INPUT], sequence_lengths(inputs[ids_input_name(INPUT)])
        forwards, backwards = self.forwards(source), self.backwards(_reverse_tokens(source, lengths))
        summary = tf.concat([last_output(forwards, lengths), last_output(backwards, lengths)], axis=1)
        is_token = tf.sequence_mask(lengths, source.shape[1], tf.float32)
        memory = tf.concat([forwards, _reverse_tokens(backwards, lengths)], axis=2) * is_token[:, :, None]
        memory = self.drop(memory, training=training)

        initial_state = [summary, summary] if self._spec.cell == "lstm" else [summary]
        states = self.decoder(shift_right(inputs[TARGET]), initial_state=initial_state)
        scores = tf.matmul(states, self.keys(memory), transpose_b=True) + _MASKED * (1 - is_token[:, None])
        attended = tf.matmul(tf.nn.softmax(scores), memory)
        return self.head(self.drop(self.blend(tf.concat([states, attended], axis=2)), training=training))


def _reverse_tokens(sequences: Any, lengths: Any) -> Any:
    """Reverse each sequence's tokens. Padding stays at the end."""
    return tf.reverse_sequence(sequences, lengths, seq_axis=1, batch_axis=0)


def build(spec: Seq2SeqSpec, layout: Layout, classes: Sequence[str], positive_share: float) -> ModelBundle:
    model = Seq2Seq(spec, layout.features[TARGET].vocabulary_size or 0)
    return text_model_bundle(model, Generation(prompt=INPUT, target=TARGET))
