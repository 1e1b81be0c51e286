"""The signatures of each kind of model, and the SavedModel that holds them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from evenkeel.jobs.data.features import FIRST_ID_ROW, PADDING_ROW
from evenkeel.jobs.export.raw_features import RawFeatures, last_ones
from evenkeel.jobs.inference.graph import Graph
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.models.bundle import Tensors
from evenkeel.jobs.spec.models import DssmSpec, Seq2SeqSpec
from evenkeel.jobs.spec.models.sequences import INPUT
from evenkeel.jobs.user_errors import reporting_user_errors
from evenkeel.monitor.common.errors import InputError

_SAMPLING = {"length": tf.int32, "temperature": tf.float32, "top_k": tf.int32, "seed": tf.int32}


class Servable:
    def __init__(self, run: TrainedRun) -> None:
        self._run, spec = run, run.job.model
        self._graph = graph = Graph(run.model, run.layout, texts_end=isinstance(spec, Seq2SeqSpec))
        model, writes = graph.bundle.model, graph.bundle.writes
        self._features = list(run.layout.features) if writes else run.inputs
        self.raw = RawFeatures(run.features, self._features)
        self._root = root = tf.Module()
        root.tables, root.vocabularies = list(graph.tables.values()), list(self.raw.vocabularies.values())
        root.dense, root.resources = [variable.value for variable in model.variables], _resources_of(model)
        with reporting_user_errors(graph.bundle.source_file):
            self.signatures = {"serving_default": self._traced(self._scores, self._features)}
        if isinstance(spec, DssmSpec):
            self.signatures["user"] = self._tower(model.user_vectors, list(spec.user))
            self.signatures["item"] = self._tower(model.item_vectors, list(spec.item))
        if writes:
            tokens = [""] * FIRST_ID_ROW + run.features.vocabulary(writes).to_pylist()
            root.tokens = tf.Variable(tokens, trainable=False)
            sampling = [tf.TensorSpec([], dtype, name) for name, dtype in _SAMPLING.items()]
            self.signatures["generate"] = self._traced(self._texts, run.inputs, sampling)

    def save(self, folder: Path) -> None:
        file = self._graph.bundle.source_file
        with reporting_user_errors(file):
            try:
                tf.saved_model.save(self._root, str(folder), self.signatures)
            except tf.errors.OpError as error:
                raise InputError(f"The export cannot be written: {error.message}") from None
        if file and b"PyFunc" in (folder / "saved_model.pb").read_bytes():
            raise InputError(
                f"{file} calls Python through tf.py_function or tf.numpy_function, which a SavedModel cannot hold."
            )

    def _traced(
        self, function: Callable[[Tensors], Tensors], features: Sequence[str], more: Sequence[Any] = ()
    ) -> Any:
        specs = {spec.name: spec for spec in (*map(self.raw.spec, features), *more)}
        return tf.function(function, autograph=False).get_concrete_function(specs)

    def _tower(self, vectors: Callable[[Tensors], Any], features: list[str]) -> Any:
        def tower(given: Tensors) -> Tensors:
            return {"vector": vectors(self._graph.inputs(self.raw.cells(given, features)))}

        return self._traced(tower, features)

    def _scores(self, given: Tensors) -> Tensors:
        bundle, classes = self._graph.bundle, self._run.features.classes
        cells = self.raw.cells(given, self._features)
        labels = tf.zeros(tf.shape(cells[self._features[0]])[:1])
        found = bundle.objective.predict(self._graph.inputs(cells), labels)
        if bundle.writes:
            return {
                "probability": tf.exp(-found["loss"] * found["tokens"]),
                "logloss": found["loss"],
                "perplexity": tf.exp(found["loss"]),
                "tokens": tf.cast(found["tokens"], tf.int32),
            }
        if len(classes) > 2:
            every = tf.nn.softmax(found["logits"])
            label = tf.gather(classes, tf.argmax(found["logits"], axis=1))
            return {"label": label, "probability": tf.reduce_max(every, axis=1), "probabilities": every}
        if bundle.output == "probability":
            return {"probability": found["output"]}
        positive = tf.sigmoid(found["output"])
        scores = {"probability": positive, "score": found["output"]}
        if self._run.job.model.labels() != "classes":
            return scores
        label = tf.gather(classes, tf.cast(found["output"] >= 0, tf.int32))
        return scores | {
            "label": label,
            "probabilities": tf.stack([tf.sigmoid(-found["output"]), positive], 1),
        }

    def _texts(self, given: Tensors) -> Tensors:
        run, name = self._run, str(self._graph.bundle.writes)
        if name in run.inputs:
            window = run.layout.features[name].width
            cells = {name: last_ones(self.raw.tokens(name, given[name]), window - 1, window)}
        else:
            cells = self.raw.cells(given, [INPUT])
        written = self._graph.write(cells, *(given[setting] for setting in _SAMPLING))
        tokens = tf.gather(self._root.tokens, written)
        between = " " * (run.features.columns[name].tokens == "words")
        text = tf.strings.reduce_join(
            tf.ragged.boolean_mask(tokens, written != PADDING_ROW), 1, separator=between
        )
        return {"text": text, "tokens": tokens}


def _resources_of(model: Any) -> list[Any]:
    """Such as the table of a Keras lookup layer in a user's model."""
    owned = (value for layer in model._flatten_layers() for value in vars(layer).values())
    return [value for value in owned if isinstance(value, tf.saved_model.experimental.TrackableResource)]
