"""The model with its embedding tables in TensorFlow, for any number of rows, for generation and the export."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from evenkeel.jobs.data.features import PADDING_ROW, UNKNOWN_ROW, Feature, Layout
from evenkeel.jobs.inference.model import TrainedModel
from evenkeel.jobs.models.bundle import Tensors
from evenkeel.jobs.models.inputs import ids_input_name
from evenkeel.jobs.models.layers import sequence_lengths

_MASKED = float("-inf")
_SAMPLING = {"length": tf.int32, "temperature": tf.float32, "top_k": tf.int32, "seed": tf.int32}
SAMPLING_SPECS = [tf.TensorSpec([], dtype, name) for name, dtype in _SAMPLING.items()]


class InferenceGraph:
    def __init__(self, model: TrainedModel, layout: Layout, tables: Mapping[str, Any]) -> None:
        """`tables` holds a tensor or a variable for each embedding table."""
        self.tables = tables
        self.bundle, self._layout, generation = model.bundle, layout, model.bundle.generation
        self._texts_end = generation is not None and not generation.continues_prompt

    def inputs(self, cells: Mapping[str, Any]) -> Tensors:
        """Build the model's inputs from each feature's cells, as `Embeddings.look_up` and `model_inputs` do."""
        inputs = {}
        for name, values in cells.items():
            feature = self._layout.features[name]
            if not feature.dim:
                inputs[name] = values if feature.shape else values[:, 0]
                continue
            if feature.is_weighted:
                inputs[name] = self._pool_by_weight(feature, values)
                continue
            is_present = tf.cast(values != PADDING_ROW, tf.float32)[:, :, None]
            embedded = tf.gather(self.tables[str(feature.table)], values) * is_present
            if len(feature.shape) == 2:
                inputs |= {name: embedded, ids_input_name(name): values}
                continue
            if feature.pooling == "mean":
                embedded *= 1 / tf.maximum(tf.reduce_sum(is_present, axis=1, keepdims=True), 1)
            inputs[name] = tf.reduce_sum(embedded, axis=1)
        return inputs

    def _pool_by_weight(self, feature: Feature, cells: Any) -> Any:
        ids, bits = tf.split(cells, 2, axis=1)
        shares = tf.cast(tf.bitcast(bits, tf.float32), tf.float64)
        if feature.pooling == "mean":
            shares = tf.math.divide_no_nan(shares, tf.reduce_sum(tf.abs(shares), axis=1, keepdims=True))
        embedded = tf.gather(self.tables[str(feature.table)], ids)
        return tf.reduce_sum(embedded * tf.cast(shares, tf.float32)[:, :, None], axis=1)

    def generate(self, cells: Mapping[str, Any], length: Any, temperature: Any, top_k: Any, seed: Any) -> Any:
        """Return up to `length` new tokens a row, padded.

        `cells` holds a seq2seq model's input, or the last tokens of a language model's prompt, fewer than
        its window. A temperature of 0 is greedy decoding, and a `top_k` of 0 is no limit.
        """
        assert self.bundle.generation
        target = self.bundle.generation.target
        window, rows = self._layout.features[target].width, tf.shape(next(iter(cells.values())))[0]
        prompt_inputs = self.inputs({name: values for name, values in cells.items() if name != target})
        length = tf.minimum(length, window) if self._texts_end else length

        def step(done: Any, text: Any, has_ended: Any, generated: Any) -> tuple[Any, ...]:
            positions = tf.fill([rows], done) if self._texts_end else sequence_lengths(text)
            prefix = text[:, : tf.reduce_max(positions) + 1]
            logits = self.bundle.model(prompt_inputs | self.inputs({target: prefix}), training=False)
            tokens = self._sample(
                tf.gather(logits, positions, batch_dims=1), temperature, top_k, [seed, done]
            )
            tokens = tf.where(has_ended, PADDING_ROW, tokens)
            text += tf.one_hot(positions, window, dtype=tf.int32) * tokens[:, None]
            if not self._texts_end:
                text = tf.where(positions[:, None] == window - 1, tf.pad(text[:, 1:], [[0, 0], [0, 1]]), text)
            text = tf.ensure_shape(text, [None, window])
            return done + 1, text, tokens == PADDING_ROW, generated.write(done, tokens)

        *_, generated = tf.while_loop(
            lambda done, text, has_ended, generated: (done < length) & ~tf.reduce_all(has_ended),
            step,
            (
                0,
                cells.get(target, tf.zeros([rows, window], tf.int32)),
                tf.zeros([rows], tf.bool),
                tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[None]),
            ),
        )
        return tf.cond(
            generated.size() > 0,
            lambda: tf.transpose(generated.stack()),
            lambda: tf.zeros([rows, 0], tf.int32),
        )

    def _sample(self, logits: Any, temperature: Any, top_k: Any, seed: list[Any]) -> Any:
        tokens = tf.range(logits.shape[1])
        is_masked = (tokens == UNKNOWN_ROW) if self._texts_end else (tokens <= UNKNOWN_ROW)
        logits = tf.where(is_masked, _MASKED, logits)
        best = tf.math.top_k(logits, tf.where(top_k > 0, tf.minimum(top_k, logits.shape[1]), logits.shape[1]))
        scaled = (best.values - best.values[:, :1]) / tf.maximum(temperature, 1e-30)
        sampled = tf.random.stateless_categorical(scaled, 1, tf.stack(seed), tf.int32)[:, 0]
        return tf.gather(best.indices, tf.where(temperature > 0, sampled, 0), batch_dims=1)


def trace_generate(graph: InferenceGraph, name: str, width: int) -> Any:
    """Trace `InferenceGraph.generate` once, for the ids of one feature."""
    return tf.function(
        lambda ids, *settings: graph.generate({name: ids}, *settings),
        input_signature=[tf.TensorSpec([None, width], tf.int32), *SAMPLING_SPECS],
        autograph=False,
    )
