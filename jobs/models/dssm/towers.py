"""The two towers, in Keras."""

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import keras
import tensorflow as tf

from evenkeel.jobs.data.features import Feature, Layout
from evenkeel.jobs.models.inputs import ids_input_name
from evenkeel.jobs.models.layers import (
    Encoders,
    HiddenActivation,
    SumFeatures,
    UnitNorm,
    apply_layers,
    dense,
    dropout_layer,
    only_layers,
)
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.common.errors import InputError

_INITIAL_SCALE = 2.0


class Tower(keras.layers.Layer):  # type: ignore[misc]
    def __init__(self, features: Sequence[Feature], spec: DssmSpec, name: str) -> None:
        super().__init__(name=name)
        self._spec = spec
        self.encoders = Encoders(features)
        self.total = None if spec.layers else SumFeatures(len(features), "sum")
        self.drop = dropout_layer(spec.dropout)
        self.unit_norm = UnitNorm(name="unit_norm") if spec.similarity == "cosine" else None

    @property
    def sequence(self) -> list[Any]:
        """The layers that turn the joined features into the vector. The NumPy pass runs the same list."""
        layers = [self.total, self.drop]
        for layer, hidden in zip_longest(self.stack, self.hidden):
            layers += [layer, *(hidden.sequence if hidden else [])]
        return only_layers(*layers, self.unit_norm)

    def build(self, shapes: Any) -> None:
        spec, widths = self._spec, [sum(self.encoders.widths), *self._spec.layers]
        self.encoders.build(None)
        self.stack = [dense(widths[n], widths[n - 1], f"dense_{n}") for n in range(1, len(widths))]
        self.hidden = [
            HiddenActivation(spec.dropout, spec.layer_norm, f"hidden_{n}") for n in range(1, len(widths) - 1)
        ]
        for hidden, width in zip(self.hidden, spec.layers, strict=False):
            hidden.build((None, width))
        # A cosine cannot say that a user likes everything, or that everyone likes an item.
        self.bias = (
            dense(1, widths[0], "bias", use_bias=False, kernel_initializer="zeros") if spec.biases else None
        )

    def select_inputs(self, inputs: Mapping[str, Any], rows: slice = slice(None)) -> dict[str, Any]:
        names = [key for name in self.encoders.names for key in (name, ids_input_name(name))]
        return {name: inputs[name][rows] for name in names if name in inputs}

    def call(self, inputs: Mapping[str, Any], training: bool = False) -> tuple[Any, Any]:
        """Return each row's vector and bias."""
        joined = tf.concat(self.encoders(inputs), axis=1)
        vector = apply_layers(self.sequence, joined, training)
        return vector, self.bias(joined)[:, 0] if self.bias else tf.zeros_like(vector[:, 0])


class Dssm(keras.Model):  # type: ignore[misc]
    def __init__(self, spec: DssmSpec, layout: Layout, positive_share: float) -> None:
        super().__init__(name="dssm")
        self.user = Tower([layout.features[name] for name in spec.user], spec, "user")
        self.item = Tower([layout.features[name] for name in spec.item], spec, "item")
        if not spec.layers and len({*self.user.encoders.widths, *self.item.encoders.widths}) > 1:
            raise InputError(
                "model.layers is empty, so each tower sums its features. They must all be embeddings of one "
                "width: give numbers `buckets`, or add a layer."
            )
        initial_scale = keras.initializers.Constant(_INITIAL_SCALE)
        self.scale = spec.fixed_scale or self.add_weight(shape=(), initializer=initial_scale, name="scale")
        share = min(max(positive_share, 1e-4), 1 - 1e-4)
        prior = keras.initializers.Constant(math.log(share / (1 - share)))
        self.offset = self.add_weight(shape=(), initializer=prior, name="offset")

    def build(self, shapes: Any) -> None:
        self.user.build(shapes)
        self.item.build(shapes)

    def call(self, inputs: Mapping[str, Any], training: bool = False) -> Any:
        user, user_bias = self.user(self.user.select_inputs(inputs), training=training)
        item, item_bias = self.item(self.item.select_inputs(inputs), training=training)
        return self.scale * tf.reduce_sum(user * item, axis=1) + user_bias + item_bias + self.offset

    def user_vectors(self, inputs: Mapping[str, Any], training: bool = False) -> Any:
        """Fold in the scale and the biases, so that the dot product with an item's vector is the logit."""
        vector, bias = self.user(self.user.select_inputs(inputs), training=training)
        return tf.concat([self.scale * vector, tf.stack([bias + self.offset, tf.ones_like(bias)], 1)], 1)

    def item_vectors(self, inputs: Mapping[str, Any], training: bool = False) -> Any:
        vector, bias = self.item(self.item.select_inputs(inputs), training=training)
        return tf.concat([vector, tf.stack([tf.ones_like(bias), bias], 1)], 1)
