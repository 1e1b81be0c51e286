"""The objective of a model that gives one number a row for a binary label."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from evenkeel.jobs.metrics.binary import LEAST_PROBABILITY
from evenkeel.jobs.models.bundle import Tensors


def logit_loss(labels: Any, logits: Any) -> Any:
    return tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)


def probability_loss(labels: Any, probabilities: Any) -> Any:
    likelihoods = tf.where(labels > 0, probabilities, 1 - probabilities)
    return -tf.math.log(tf.maximum(likelihoods, LEAST_PROBABILITY))


@dataclass(frozen=True)
class Binary:
    forward: Callable[..., Any]
    """Takes the inputs and `training`."""
    loss: Callable[[Any, Any], Any] = logit_loss

    def train(self, inputs: Tensors, labels: Any, context: Any) -> tuple[Any, Any]:
        outputs = self.forward(inputs, training=True)
        return outputs, self.loss(labels, outputs)

    def predict(self, inputs: Tensors, labels: Any) -> Tensors:
        outputs = self.forward(inputs, training=False)
        return {"output": outputs, "loss": self.loss(labels, outputs)}
