"""A recurrent language model over characters or words."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import keras

from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.models.autoregressive import shift_right, text_model_bundle
from evenkeel.jobs.models.bundle import Generation, ModelBundle, Tensors
from evenkeel.jobs.models.layers import dense, dropout_layer, recurrent
from evenkeel.jobs.spec.models.sequences import TEXT, LanguageModelSpec


class LanguageModel(keras.Model):  # type: ignore[misc]
    def __init__(self, spec: LanguageModelSpec, tokens: int) -> None:
        super().__init__(name="language_model")
        self._spec, self._tokens = spec, tokens
        self.drop = dropout_layer(spec.dropout)

    def build(self, shapes: Any) -> None:
        widths = pairwise([self._spec.embedding_dim, *self._spec.layers])
        self.stack = [
            recurrent(self._spec.cell, units, below, f"layer_{n}")
            for n, (below, units) in enumerate(widths, 1)
        ]
        self.head = dense(self._tokens, self._spec.layers[-1], "head")

    def call(self, inputs: Tensors, training: bool = False) -> Any:
        values = shift_right(inputs[TEXT])
        for layer in self.stack:
            values = self.drop(layer(values), training=training)
        return self.head(values)


def build(
    spec: LanguageModelSpec, layout: Layout, classes: Sequence[str], positive_share: float
) -> ModelBundle:
    model = LanguageModel(spec, layout.features[TEXT].vocabulary_size or 0)
    return text_model_bundle(model, Generation(prompt=TEXT, target=TEXT))
