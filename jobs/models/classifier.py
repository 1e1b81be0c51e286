"""A classifier for two classes or many, with an optional adversary that hides the domain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import FIRST_ID_ROW, Layout, Rows
from evenkeel.jobs.metrics.binary import Auc, BinaryAccuracy, LogLoss
from evenkeel.jobs.metrics.metric import EvaluationContext, MeanLoss, Metric
from evenkeel.jobs.metrics.multiclass import DomainAuc, LabelledRowsOnly, MulticlassAccuracy
from evenkeel.jobs.models.batches import Batch, Batcher
from evenkeel.jobs.models.binary import binary_outputs, logit_loss
from evenkeel.jobs.models.bundle import ModelBundle, Outputs, Tensors
from evenkeel.jobs.models.layers import Encoders, HiddenActivation, dense, dropout_layer
from evenkeel.jobs.spec.models.classifier import DOMAIN, Adversary, ClassifierSpec
from evenkeel.monitor.common.errors import InputError


class Classifier(keras.Model):  # type: ignore[misc]
    def __init__(self, spec: ClassifierSpec, layout: Layout, classes: int, domains: int) -> None:
        super().__init__(name="classifier")
        self._spec, self._classes, self._domains = spec, classes, domains
        self._is_embedded = [bool(layout.features[name].dim) for name in spec.features]
        self.encoders = Encoders([layout.features[name] for name in spec.features])
        self.drop = dropout_layer(spec.dropout)

    def build(self, shapes: Any) -> None:
        spec, widths = self._spec, [sum(self.encoders.widths), *self._spec.layers]
        self.encoders.build(None)
        self.stack = [dense(widths[n], widths[n - 1], f"dense_{n}") for n in range(1, len(widths))]
        self.hidden = [
            HiddenActivation(spec.dropout, spec.layer_norm, f"hidden_{n}") for n in range(1, len(widths))
        ]
        for hidden, width in zip(self.hidden, spec.layers, strict=True):
            hidden.build((None, width))
        self.head = dense(1 if self._classes == 2 else self._classes, widths[-1], "head")
        if spec.adversary:
            widths = [widths[-1], *spec.adversary.layers, self._domains]
            activations = ["relu" for _ in spec.adversary.layers] + [None]
            self.adversary = [
                dense(widths[n], widths[n - 1], f"adversary_{n}", activation=activation)
                for n, activation in enumerate(activations, 1)
            ]

    def encode(self, inputs: Tensors, training: bool) -> Any:
        """Return the activations of the last hidden layer."""
        columns = zip(self.encoders(inputs), self._is_embedded, strict=True)
        values = tf.concat(
            [self.drop(c, training=training) if is_embedded else c for c, is_embedded in columns], 1
        )
        for layer, hidden in zip(self.stack, self.hidden, strict=True):
            values = hidden(layer(values), training=training)
        return values

    def call(self, inputs: Tensors, training: bool = False) -> Any:
        """Return one logit for two classes, and otherwise one for each class."""
        return self.head(self.encode(inputs, training))

    def domain_logits(self, hidden: Any) -> Any:
        for layer in self.adversary:
            hidden = layer(hidden)
        return hidden


def reverse_gradient(values: Any, strength: Any) -> Any:
    """Return the same values, but multiply their gradient by minus `strength`."""
    fixed = tf.stop_gradient(values)
    return fixed - strength * (values - fixed)


@dataclass(frozen=True)
class ClassifierObjective:
    model: Classifier
    has_adversary: bool

    def train(self, inputs: Tensors, labels: Any, context: Any) -> tuple[Any, Any]:
        hidden = self.model.encode(inputs, training=True)
        outputs, losses = _outputs_and_losses(self.model.head(hidden), labels)
        if self.has_adversary:
            logits = self.model.domain_logits(reverse_gradient(hidden, context))
            losses += _class_losses(inputs[DOMAIN] - FIRST_ID_ROW, logits)
        return outputs, losses

    def predict(self, inputs: Tensors, labels: Any) -> Tensors:
        hidden = self.model.encode(inputs, training=False)
        logits = self.model.head(hidden)
        outputs, losses = _outputs_and_losses(logits, labels)
        domains = {"domain_logits": self.model.domain_logits(hidden)} if self.has_adversary else {}
        return {"output": outputs, "loss": losses, "logits": logits, **domains}


def _outputs_and_losses(logits: Any, labels: Any) -> tuple[Any, Any]:
    if logits.shape[1] == 1:
        return logits[:, 0], logit_loss(labels, logits[:, 0]) * tf.cast(labels >= 0, tf.float32)
    return tf.reduce_mean(tf.abs(logits), axis=1), _class_losses(tf.cast(labels, tf.int32), logits)


def _class_losses(classes: Any, logits: Any) -> Any:
    """Return each row's cross-entropy, or zero if its class is negative, which means that it has none."""
    return -tf.reduce_sum(tf.one_hot(classes, logits.shape[1]) * tf.nn.log_softmax(logits), axis=1)


def reversal_strength(spec: Adversary, step: int, last_step: int) -> float:
    progress = min(1, (step - 1) / (spec.ramp_steps or last_step))
    ramps = {"sigmoid": math.tanh(5 * progress), "linear": progress, "constant": 1}
    return spec.strength * ramps[spec.schedule]


class _ClassBatcher(Batcher):
    def __init__(self, adversary: Adversary | None, data: Dataset, capacity: int) -> None:
        super().__init__(data, capacity)
        self._adversary = adversary

    def make_batch(self, step: int, rows: Rows) -> Batch:
        if self._adversary is None:
            return Batch.from_rows(replace(rows, weights=rows.weights * (rows.labels >= 0)))
        strength = reversal_strength(self._adversary, step, self.data.last_step)
        return Batch.from_rows(rows, np.full((len(rows), 1), strength, np.float32))


def _binary_outputs(classes: Sequence[str]) -> Outputs:
    def compute(predictions: Tensors) -> Tensors:
        logits = predictions["output"]
        return binary_outputs(classes).compute(predictions) | {
            "label": tf.gather(classes, tf.cast(logits >= 0, tf.int32)),
            "probabilities": tf.sigmoid(tf.stack([-logits, logits], 1)),
        }

    description = f"`probability` is that of the class {classes[1]}, whatever the row's `label`."
    return Outputs(compute, ["label", "probability"], description)


def _multiclass_outputs(classes: Sequence[str]) -> Outputs:
    def compute(predictions: Tensors) -> Tensors:
        probabilities = tf.nn.softmax(predictions["logits"])
        return {
            "label": tf.gather(classes, tf.argmax(predictions["logits"], axis=1)),
            "probability": tf.reduce_max(probabilities, axis=1),
            "probabilities": probabilities,
        }

    return Outputs(compute, ["label", "probability"], "`probability` is that of the row's `label`.")


def build(spec: ClassifierSpec, layout: Layout, classes: Sequence[str], positive_share: float) -> ModelBundle:
    domains = (layout.features[DOMAIN].vocabulary_size or 0) - FIRST_ID_ROW if spec.adversary else 0
    if spec.adversary and not 2 <= domains <= 1000:
        raise InputError(
            f"model.adversary needs 2 to 1,000 domains, and the training rows have {domains:,}. "
            f"Check the column {spec.adversary.column}, or give each source a `domain`."
        )
    model, is_binary = Classifier(spec, layout, len(classes), domains), len(classes) == 2
    model.build(None)

    def metrics(context: EvaluationContext) -> list[Metric]:
        binary = [Auc(), LogLoss(), BinaryAccuracy(classes=classes)]
        multiclass = [MulticlassAccuracy(classes), MeanLoss("logloss")]
        domain_metrics = [DomainAuc(layout, DOMAIN, domains)] if domains else []
        return [*map(LabelledRowsOnly, binary if is_binary else multiclass), *domain_metrics]

    return ModelBundle(
        model=model,
        objective=ClassifierObjective(model, bool(domains)),
        metrics=metrics,
        outputs=_binary_outputs(classes) if is_binary else _multiclass_outputs(classes),
        batcher=partial(_ClassBatcher, spec.adversary),
        output="logit" if is_binary else "other",
        is_log_loss=is_binary and not domains,
    )
