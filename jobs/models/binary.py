"""The objective and the outputs of a model that gives one number a row for a binary label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from evenkeel.jobs.metrics.binary import MIN_PROBABILITY
from evenkeel.jobs.models.bundle import Outputs, Tensors


def logit_loss(labels: Any, logits: Any) -> Any:
    return tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)


def probability_loss(labels: Any, probabilities: Any) -> Any:
    likelihoods = tf.where(labels > 0, probabilities, 1 - probabilities)
    return -tf.math.log(tf.maximum(likelihoods, MIN_PROBABILITY))


def to_probability(logits: Any) -> Any:
    return tf.cast(tf.sigmoid(tf.cast(logits, tf.float64)), tf.float32)


def binary_outputs(classes: Sequence[str], *, are_logits: bool = True) -> Outputs:
    """Give the positive class's `probability`, and the logit as `score` if there is one."""

    def compute(predictions: Tensors) -> Tensors:
        output = predictions["output"]
        if not are_logits:
            return {"probability": output}
        return {"probability": to_probability(output), "score": output}

    return Outputs(compute, ["probability"], f"`probability` is that of the class {classes[1]}.")


@dataclass(frozen=True)
class BinaryObjective:
    forward: Callable[..., Any]
    """Takes the inputs and `training`."""
    loss: Callable[[Any, Any], Any] = logit_loss

    def train(self, inputs: Tensors, labels: Any, context: Any) -> tuple[Any, Any]:
        outputs = self.forward(inputs, training=True)
        return outputs, self.loss(labels, outputs)

    def predict(self, inputs: Tensors, labels: Any) -> Tensors:
        outputs = self.forward(inputs, training=False)
        return {"output": outputs, "loss": self.loss(labels, outputs)}
