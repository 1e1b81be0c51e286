"""The factorization machine (Rendle, 2010)."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from evenkeel.jobs.data.features import Layout
from evenkeel.jobs.metrics.binary import Auc, BinaryAccuracy, LogLoss
from evenkeel.jobs.models.binary import BinaryObjective, binary_outputs
from evenkeel.jobs.models.bundle import ModelBundle, Tensors
from evenkeel.jobs.models.layers import Encoders, dense
from evenkeel.jobs.spec.models.fm import FmSpec


def pairwise_interactions(embeddings: Sequence[Any]) -> Any:
    """Return each row's sum of dot products over all pairs of embeddings, in linear time."""
    squares = tf.add_n([tf.square(embedding) for embedding in embeddings])
    return 0.5 * tf.reduce_sum(tf.square(tf.add_n(embeddings)) - squares, axis=1)


class FactorizationMachine(keras.Model):  # type: ignore[misc]
    def __init__(self, layout: Layout, initial_logit: float) -> None:
        super().__init__(name="fm")
        features = list(layout.features.values())
        self._embedded = [n for n, feature in enumerate(features) if feature.dim]
        self._initial_logit = initial_logit
        self.encoders = Encoders(features)

    def build(self, shapes: Any) -> None:
        self.encoders.build(None)
        bias = keras.initializers.Constant(self._initial_logit)
        self.linear = dense(1, sum(self.encoders.widths), "linear", bias_initializer=bias)

    def call(self, inputs: Tensors, training: bool = False) -> Any:
        columns = self.encoders(inputs)
        linear = self.linear(tf.concat(columns, axis=1))[:, 0]
        return linear + pairwise_interactions([columns[n] for n in self._embedded])


def build(spec: FmSpec, layout: Layout, classes: Sequence[str], positive_share: float) -> ModelBundle:
    share = min(max(positive_share, 1e-4), 1 - 1e-4)
    model = FactorizationMachine(layout, math.log(share / (1 - share)))
    model.build(None)
    return ModelBundle(
        model=model,
        objective=BinaryObjective(model),
        metrics=lambda context: [Auc(), LogLoss(), BinaryAccuracy()],
        outputs=binary_outputs(classes),
        output="logit",
        is_log_loss=True,
        sums_features=True,
    )
