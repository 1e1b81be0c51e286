"""Everything that training, evaluation, inference and the export know of a model kind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import Layout, Rows
from evenkeel.jobs.metrics.metric import EvaluationContext, Metric
from evenkeel.jobs.model_code import ModelCode
from evenkeel.jobs.models.batches import Batch, Batcher
from evenkeel.monitor.common.arrays import Array, Arrays

if TYPE_CHECKING:
    # That module imports Keras, and inference imports this one before it has silenced TensorFlow.
    from evenkeel.jobs.models.numpy_layers.layers import Views

Tensors = dict[str, Any]


class Objective(Protocol):
    """Runs the model in TensorFlow, on `model_inputs`. Both methods give one output and one loss a row.

    If anything that the model computed for a row is not finite, its output must not be: the guard checks no more.
    """

    def train(self, inputs: Tensors, labels: Any, context: Any) -> tuple[Any, ...]:
        """Return the outputs and losses of a `Batch`, and for a model with `tasks` also their results.

        Those hold the outputs, the losses and the labels, each with a row for each task, and a label of NaN where a
        task is not learned.
        """

    def predict(self, inputs: Tensors, labels: Any) -> Tensors:
        """Return `output`, `loss`, and whatever else the model's metrics and `Outputs` read."""


class NumpyPass(Protocol):
    """Computes what an `Objective` and its gradients do, faster on a CPU. The same rule on NaN holds."""

    def train(self, embedded: Array, batch: Batch, seed: int) -> tuple[Array, ...]:
        """Return the outputs, the weighted sum of losses, its gradient by `embedded` and any results of tasks.

        The dense gradients are written to their views.
        """

    def predict(self, embedded: Array, rows: Rows) -> Arrays:
        """Return what `Objective.predict` does."""


@dataclass(frozen=True)
class Outputs:
    """What `predict` writes, and what the export's default signature returns."""

    compute: Callable[[Tensors], Tensors]
    """Turns the result of `Objective.predict` into named tensors. The export returns all, float64 as float32."""
    columns: Sequence[str]
    """The names that `predict` writes, in order. Each has one value a row."""
    description: str
    """Tells the user of `predict` what the columns mean."""


@dataclass(frozen=True)
class Tower:
    """One side of a retrieval model. The dot product of a user's and an item's vector is their score."""

    features: list[str]
    vectors: Callable[[Tensors], Any]
    """Computes the tower's vectors from the model's inputs."""


@dataclass(frozen=True)
class Generation:
    """Names the text features of a model whose call returns logits for the tokens of `target`."""

    prompt: str
    target: str

    @property
    def continues_prompt(self) -> bool:
        """Whether the model extends its prompt without end. Otherwise it writes a text of its own, which ends."""
        return self.prompt == self.target


OutputKind = Literal["logit", "probability", "other"]


@dataclass(frozen=True)
class TaskOutput:
    """Tells the guard what one task's outputs and losses are. The fields mean what a `ModelBundle`'s do."""

    output: OutputKind = "other"
    is_log_loss: bool = False
    unit: float = 1.0
    """The usual size of the outputs."""
    is_normalized: bool = False
    """Whether this is a regression whose loss is about 1 for a model that predicts the mean."""


@dataclass(frozen=True, kw_only=True)
class ModelBundle:
    model: Any
    """The Keras model, which owns every dense weight."""
    objective: Objective
    metrics: Callable[[EvaluationContext], list[Metric]]
    """Makes the metrics of one evaluation. If two give a value of the same name, the first counts."""
    outputs: Outputs
    towers: dict[str, Tower] | None = None
    """The `user` and `item` towers. They give `recommend`, two signatures and the export's item vectors."""
    generation: Generation | None = None
    """Gives `generate`, and the signature of that name."""
    batcher: Callable[[Dataset, int], Batcher] = Batcher
    output: OutputKind = "other"
    """How the objective's `output` relates to a binary label."""
    is_log_loss: bool = False
    """Whether the loss is the log loss of that label, which lets the detectors check more."""
    tasks: dict[str, TaskOutput] = field(default_factory=dict)
    """The parts of the loss, by name, if the model has tasks. The guard watches each."""
    sums_features: bool = False
    """Whether embeddings are added up, so that those of a feature that a warm start adds must begin at zero."""
    numpy_pass: Callable[[Any, Layout, "Views"], NumpyPass] | None = None
    """Makes the NumPy pass from `model`, if it has one."""
    why_no_numpy_pass: str = "only two-tower models and rankers have a NumPy pass"
    source_file: str | None = None
    """The user's model file, whose lines errors and diagnoses point at."""
    code: ModelCode | None = None
    """The user's code, as far as it has been imported."""
