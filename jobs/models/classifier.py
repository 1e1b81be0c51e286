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
from evenkeel.jobs.metrics.binary import Auc, Decisions, LogLoss
from evenkeel.jobs.metrics.classes import Classes, Domains, Labelled
from evenkeel.jobs.metrics.metric import EvaluationContext, MeanLoss, Metric
from evenkeel.jobs.models.batches import Batch, Batcher
from evenkeel.jobs.models.binary import logit_loss
from evenkeel.jobs.models.bundle import ModelBundle, Tensors
from evenkeel.jobs.models.layers import Encoders, Hidden, dense, dropper
from evenkeel.jobs.spec.models.classifier import DOMAIN, Adversary, ClassifierSpec
from evenkeel.monitor.common.errors import InputError


class Classifier(keras.Model):  # type: ignore[misc]
    def __init__(self, spec: ClassifierSpec, layout: Layout, classes: int, domains: int) -> None:
        super().__init__(name="classifier")
        self._spec, self._classes, self._domains = spec, classes, domains
        self._is_embedded = [bool(layout.features[name].dim) for name in spec.features]
        self.encoders = Encoders([layout.features[name] for name in spec.features])
        self.drop = dropper(spec.dropout)

    def build(self, shapes: Any) -> None:
        spec, widths = self._spec, [sum(self.encoders.widths), *self._spec.layers]
        self.encoders.build(None)
        self.stack = [dense(widths[n], widths[n - 1], f"dense_{n}") for n in range(1, len(widths))]
        self.hidden = [Hidden(spec.dropout, spec.layer_norm, f"hidden_{n}") for n in range(1, len(widths))]
        for hidden, width in zip(self.hidden, spec.layers, strict=True):
            hidden.build((None, width))
        self.head = dense(1 if self._classes == 2 else self._classes, widths[-1], "head")
        if spec.adversary:
            widths = [widths[-1], *spec.adversary.layers, self._domains]
            self.adversary = [
                dense(
                    widths[n],
                    widths[n - 1],
                    f"adversary_{n}",
                    activation="relu" * (n < len(widths) - 1) or None,
                )
                for n in range(1, len(widths))
            ]

    def summarise(self, inputs: Tensors, training: bool) -> Any:
        """The last hidden layer."""
        columns = zip(self.encoders(inputs), self._is_embedded, strict=True)
        values = tf.concat(
            [self.drop(c, training=training) if is_embedded else c for c, is_embedded in columns], 1
        )
        for layer, hidden in zip(self.stack, self.hidden, strict=True):
            values = hidden(layer(values), training=training)
        return values

    def call(self, inputs: Tensors, training: bool = False) -> Any:
        """One logit for two classes, and else one for each."""
        return self.head(self.summarise(inputs, training))

    def domain_logits(self, summary: Any) -> Any:
        for layer in self.adversary:
            summary = layer(summary)
        return summary


def reversed_gradient(values: Any, strength: Any) -> Any:
    """The same values, through which the gradient flows back times minus the strength."""
    fixed = tf.stop_gradient(values)
    return fixed - strength * (values - fixed)


@dataclass(frozen=True)
class Classifying:
    model: Classifier
    has_adversary: bool

    def train(self, inputs: Tensors, labels: Any, context: Any) -> tuple[Any, Any]:
        summary = self.model.summarise(inputs, training=True)
        outputs, losses = _scored(self.model.head(summary), labels)
        if self.has_adversary:
            logits = self.model.domain_logits(reversed_gradient(summary, context))
            losses += _class_losses(inputs[DOMAIN] - FIRST_ID_ROW, logits)
        return outputs, losses

    def predict(self, inputs: Tensors, labels: Any) -> Tensors:
        summary = self.model.summarise(inputs, training=False)
        logits = self.model.head(summary)
        outputs, losses = _scored(logits, labels)
        domains = {"domain_logits": self.model.domain_logits(summary)} if self.has_adversary else {}
        return {"output": outputs, "loss": losses, "logits": logits, **domains}


def _scored(logits: Any, labels: Any) -> tuple[Any, Any]:
    if logits.shape[1] == 1:
        return logits[:, 0], logit_loss(labels, logits[:, 0]) * tf.cast(labels >= 0, tf.float32)
    return tf.reduce_mean(tf.abs(logits), axis=1), _class_losses(tf.cast(labels, tf.int32), logits)


def _class_losses(classes: Any, logits: Any) -> Any:
    """Zero for a row whose class is negative, which means that it has none."""
    return -tf.reduce_sum(tf.one_hot(classes, logits.shape[1]) * tf.nn.log_softmax(logits), axis=1)


def reversal_strength(spec: Adversary, step: int, last_step: int) -> float:
    progress = min(1, (step - 1) / (spec.ramp_steps or last_step))
    return (
        spec.strength * {"sigmoid": math.tanh(5 * progress), "linear": progress, "constant": 1}[spec.schedule]
    )


class _ClassBatcher(Batcher):
    def __init__(self, adversary: Adversary | None, data: Dataset, capacity: int) -> None:
        super().__init__(data, capacity)
        self._adversary = adversary

    def make_batch(self, step: int, rows: Rows) -> Batch:
        if self._adversary is None:
            return Batch.from_rows(replace(rows, weights=rows.weights * (rows.labels >= 0)))
        strength = reversal_strength(self._adversary, step, self.data.last_step)
        return Batch.from_rows(rows, np.full((len(rows), 1), strength, np.float32))


def build(spec: ClassifierSpec, layout: Layout, classes: Sequence[str], positive_share: float) -> ModelBundle:
    domains = (layout.features[DOMAIN].vocabulary_size or 0) - FIRST_ID_ROW if spec.adversary else 0
    if spec.adversary and not 2 <= domains <= 1000:
        raise InputError(
            f"model.adversary needs 2 to 1,000 domains, and the training rows have {domains:,}. "
            f"Check the column {spec.adversary.column}, or give each source a `domain`."
        )
    model, is_binary = Classifier(spec, layout, len(classes), domains), len(classes) == 2
    model.build(None)

    def metrics(scoring: EvaluationContext) -> list[Metric]:
        own: list[Metric] = (
            [Auc(), LogLoss(), Decisions(classes=classes)]
            if is_binary
            else [Classes(classes), MeanLoss("logloss")]
        )
        return [*map(Labelled, own), *([Domains(layout, DOMAIN, domains)] if domains else [])]

    return ModelBundle(
        model=model,
        objective=Classifying(model, bool(domains)),
        metrics=metrics,
        batcher=partial(_ClassBatcher, spec.adversary),
        output="logit" if is_binary else "other",
        is_log_loss=is_binary and not domains,
    )
