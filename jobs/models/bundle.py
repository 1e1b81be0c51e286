"""What a model kind hands to training, evaluation and export."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.metrics.metric import EvaluationContext, Metric
from evenkeel.jobs.models.batches import Batcher

Tensors = dict[str, Any]


class Objective(Protocol):
    """Runs the model in TensorFlow, on `model_inputs`. Both methods give one output and one loss a row.

    An output is not finite if anything that the model made of its row is not: the guard checks no more.
    """

    def train(self, inputs: Tensors, labels: Any, context: Any) -> tuple[Any, Any]:
        """The outputs and losses of a `Batch`."""

    def predict(self, inputs: Tensors, labels: Any) -> Tensors:
        """`output`, `loss`, and whatever else the model's tallies read."""


@dataclass(frozen=True, kw_only=True)
class ModelBundle:
    model: Any
    """The Keras model, which owns every dense weight."""
    objective: Objective
    metrics: Callable[[EvaluationContext], list[Metric]]
    """Makes the metrics of one evaluation. Of two scores with one name, the first counts."""
    batcher: Callable[[Dataset, int], Batcher] = Batcher
    output: Literal["logit", "probability", "other"] = "other"
    """What an output says of a binary label."""
    is_log_loss: bool = False
    """Whether the loss is the log loss of that label, of which the detectors know more."""
    numpy_pass: Callable[..., Any] | None = None
    """Makes a faster forward and backward pass for the CPU, as `DssmPass` does."""
    writes: str | None = None
    """The text feature whose tokens the model predicts. Calling the model gives their logits."""
    source_file: str | None = None
    """The user's file, whose lines errors and diagnoses point at."""
