"""The model with its embedding tables in TensorFlow, for any number of rows: from ids to inputs, and to text."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from evenkeel.jobs.data.features import PADDING_ROW, UNKNOWN_ROW, Layout
from evenkeel.jobs.inference.model import Model
from evenkeel.jobs.models.bundle import Tensors
from evenkeel.jobs.models.inputs import ids_of
from evenkeel.jobs.models.layers import lengths_of

_NEVER = float("-inf")


class Graph:
    def __init__(self, model: Model, layout: Layout, *, texts_end: bool) -> None:
        self.bundle, self._layout, self._texts_end = model.bundle, layout, texts_end
        # Variables are saved beside a graph, and constants inside it, where protobuf allows 2 GB.
        with tf.device("CPU"):
            self.tables = {name: tf.Variable(table, trainable=False) for name, table in model.tables.items()}

    def inputs(self, cells: Mapping[str, Any]) -> Tensors:
        """What `Embeddings.look_up` and `model_inputs` make of each feature's columns of `Rows`."""
        inputs = {}
        for name, values in cells.items():
            feature = self._layout.features[name]
            if not feature.dim:
                inputs[name] = values if feature.shape else values[:, 0]
                continue
            is_present = tf.cast(values != PADDING_ROW, tf.float32)[:, :, None]
            embedded = tf.gather(self.tables[str(feature.table)], values) * is_present
            if len(feature.shape) == 2:
                inputs |= {name: embedded, ids_of(name): values}
                continue
            if feature.pooling == "mean":
                embedded *= 1 / tf.maximum(tf.reduce_sum(is_present, axis=1, keepdims=True), 1)
            inputs[name] = tf.reduce_sum(embedded, axis=1)
        return inputs

    def write(self, cells: Mapping[str, Any], length: Any, temperature: Any, top_k: Any, seed: Any) -> Any:
        """Up to `length` new tokens a row, padded.

        `cells` holds a seq2seq model's input, or the last tokens of a language model's prompt, fewer than
        its window. A temperature of 0 takes the likeliest token, and a `top_k` of 0 is no limit.
        """
        target = str(self.bundle.writes)
        window, rows = self._layout.features[target].width, tf.shape(next(iter(cells.values())))[0]
        given = self.inputs({name: values for name, values in cells.items() if name != target})
        length = tf.minimum(length, window) if self._texts_end else length

        def step(done: Any, text: Any, has_ended: Any, written: Any) -> tuple[Any, ...]:
            places = tf.fill([rows], done) if self._texts_end else lengths_of(text)
            reach = text[:, : tf.reduce_max(places) + 1]
            logits = self.bundle.model(given | self.inputs({target: reach}), training=False)
            tokens = self._drawn(tf.gather(logits, places, batch_dims=1), temperature, top_k, [seed, done])
            tokens = tf.where(has_ended, PADDING_ROW, tokens)
            text += tf.one_hot(places, window, dtype=tf.int32) * tokens[:, None]
            if not self._texts_end:
                text = tf.where(places[:, None] == window - 1, tf.pad(text[:, 1:], [[0, 0], [0, 1]]), text)
            text = tf.ensure_shape(text, [None, window])
            return done + 1, text, tokens == PADDING_ROW, written.write(done, tokens)

        *_, written = tf.while_loop(
            lambda done, text, has_ended, written: (done < length) & ~tf.reduce_all(has_ended),
            step,
            (
                0,
                cells.get(target, tf.zeros([rows, window], tf.int32)),
                tf.zeros([rows], tf.bool),
                tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[None]),
            ),
        )
        return tf.cond(
            written.size() > 0, lambda: tf.transpose(written.stack()), lambda: tf.zeros([rows, 0], tf.int32)
        )

    def _drawn(self, logits: Any, temperature: Any, top_k: Any, seed: list[Any]) -> Any:
        tokens = tf.range(logits.shape[1])
        is_barred = (tokens == UNKNOWN_ROW) if self._texts_end else (tokens <= UNKNOWN_ROW)
        logits = tf.where(is_barred, _NEVER, logits)
        best = tf.math.top_k(logits, tf.where(top_k > 0, tf.minimum(top_k, logits.shape[1]), logits.shape[1]))
        scaled = (best.values - best.values[:, :1]) / tf.maximum(temperature, 1e-30)
        drawn = tf.random.stateless_categorical(scaled, 1, tf.stack(seed), tf.int32)[:, 0]
        return tf.gather(best.indices, tf.where(temperature > 0, drawn, 0), batch_dims=1)


def writing_function(graph: Graph, name: str, width: int) -> Any:
    """`Graph.write` for the ids of one feature, traced once."""
    scalars = [tf.TensorSpec([], dtype) for dtype in (tf.int32, tf.float32, tf.int32, tf.int32)]
    return tf.function(
        lambda ids, *settings: graph.write({name: ids}, *settings),
        input_signature=[tf.TensorSpec([None, width], tf.int32), *scalars],
        autograph=False,
    )
