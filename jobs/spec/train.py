"""The `train` section of the job file."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from evenkeel.jobs.spec.paths import JobPath
from evenkeel.jobs.spec.shorthands import ShorthandSection
from evenkeel.monitor.common.settings import Section

_SLOT_COUNTS = {"adam": 2, "adagrad": 1, "rowwise_adagrad": 1, "sgd": 0}
_DEFAULT_LEARNING_RATES = {"adam": 1e-3, "adagrad": 0.05, "rowwise_adagrad": 0.05, "sgd": 0.1}


class UpdateRuleSpec(ShorthandSection):
    """The keys that `optimizer` and `embedding_optimizer` have in common."""

    kind: str
    learning_rate: float | None = Field(None, gt=0, le=1e30)
    """The base learning rate. The default is 0.001 for Adam, 0.05 for Adagrad and 0.1 for SGD."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay, as in AdamW: it is multiplied by the learning rate. Biases and scales do not decay."""
    beta_1: float = Field(0.9, ge=0, lt=1)
    """Adam's decay rate for the first moment (momentum)."""
    beta_2: float = Field(0.999, ge=0, lt=1)
    """Adam's decay rate for the second moment."""
    epsilon: float = 1e-7
    """The small constant that keeps Adam and Adagrad from dividing by zero."""
    initial_accumulator: float = Field(1e-4, ge=0)
    """The initial value of Adagrad's sums of squared gradients."""

    @property
    def base_learning_rate(self) -> float:
        return self.learning_rate or _DEFAULT_LEARNING_RATES[self.kind]

    def slots_shape(self, rows: int, dim: int) -> tuple[int, int, int]:
        """Return the shape of the optimizer's slots for a table of `rows` by `dim` weights."""
        return _SLOT_COUNTS[self.kind], rows, 1 if self.kind == "rowwise_adagrad" else dim

    def row_bytes(self, dim: int) -> int:
        """Return the memory that one table row takes with its slots."""
        return 4 * (dim + math.prod(self.slots_shape(1, dim)))

    @model_validator(mode="after")
    def _check_stability(self) -> Self:
        if self.epsilon < 1e-30:
            raise ValueError("epsilon must be above 0 (1e-30 at least), or a zero gradient gives 0/0")
        if self.base_learning_rate * self.weight_decay >= 1:
            raise ValueError(
                f"learning_rate times weight_decay is {self.base_learning_rate * self.weight_decay:g}; "
                "at 1 or more each update wipes out or flips the weights"
            )
        return self


class OptimizerSpec(UpdateRuleSpec):
    kind: Literal["adam", "adagrad", "sgd"] = "adam"
    """The optimizer. Embedding updates are sparse (lazy): a step changes only the rows that it uses."""
    embedding_l2: float = Field(0.0, ge=0, le=1e3)
    """L2 regularization of the embeddings that each training row uses. The reported loss does not include it."""
    embedding_l2_per_id: float = Field(0.0, ge=0, le=1e6)
    """L2 regularization that counts each id once per epoch, however frequent, so it shrinks rare ids most."""
    clip_norm: float | None = Field(None, gt=0)
    """Gradient clipping: the maximum global norm of a step's gradient, embedding tables included."""


class EmbeddingOptimizerSpec(UpdateRuleSpec):
    kind: Literal["rowwise_adagrad", "adam", "adagrad", "sgd"] = "rowwise_adagrad"
    """The optimizer of the embedding tables. Row-wise Adagrad saves memory by keeping one accumulator per row."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay of the embedding rows that a step uses. It is multiplied by the learning rate."""


class ScheduleSpec(ShorthandSection):
    kind: Literal["constant", "exponential", "cosine", "plateau"] = "constant"
    """How the learning rate decays after the warmup. `plateau` reduces it when `train.best_by` stops improving."""
    warmup_steps: int = Field(0, ge=0)
    """The number of warmup steps, over which the learning rate rises linearly from zero."""
    factor: float = Field(0.5, gt=0, le=1)
    """The decay factor, which `exponential` applies every `decay_steps`, and `plateau` at each plateau."""
    decay_steps: int | None = Field(None, ge=1)
    """The length of the decay. The default is an epoch for `exponential`, and the rest of the run for `cosine`."""
    patience: int = Field(2, ge=1)
    """The number of evaluations without improvement after which `plateau` reduces the learning rate."""
    min_learning_rate: float = Field(0.0, ge=0)
    """The minimum learning rate that the schedule decays to."""


class EarlyStoppingSpec(Section):
    patience: int = Field(3, ge=1)
    """The number of evaluations without improvement after which training stops."""
    min_delta: float = Field(0.0, ge=0)
    """The metric must improve by more than this amount to count as an improvement."""


class TrainSpec(Section):
    epochs: int | None = Field(None, ge=1)
    """The number of passes over the training rows. The default is 1, unless `max_steps` is set."""
    max_steps: int | None = Field(None, ge=1)
    """The run ends after this many steps, or after `epochs` if that comes first."""
    batch_size: int = Field(1024, ge=1, le=1 << 22)
    """The global batch size: the number of rows in a step, summed over all ranks."""
    optimizer: OptimizerSpec = Field(default_factory=OptimizerSpec)
    """The optimizer, with its learning rate, regularization and gradient clipping."""
    embedding_optimizer: EmbeddingOptimizerSpec | None = None
    """A separate optimizer and learning rate for the embedding tables. By default, they use `optimizer`."""
    tables: Literal["auto", "replicated", "sharded"] = "auto"
    """Whether embedding tables are replicated on every rank, or sharded by row. `auto` shards if memory is short."""
    schedule: ScheduleSpec = Field(default_factory=ScheduleSpec)
    """The learning rate schedule: warmup and decay."""
    evaluate_every_steps: int | None = Field(None, ge=1)
    """The number of steps between evaluations. The default is an epoch, and at least 10. The last step is always
    evaluated."""
    best_by: str = "auc"
    """The validation metric for the best model, plateaus and early stopping. If it is undefined, the loss is used."""
    early_stopping: EarlyStoppingSpec | None = None
    """Early stopping, which ends training once `best_by` stops improving."""
    init_from: JobPath | None = None
    """The parent run's folder, for a warm start (fine-tuning, incremental training). This run starts from the parent's
    weights, optimizer state, vocabularies and normalisation."""
    allow_changed_model: bool = False
    """Whether a warm start accepts custom model code that computes other outputs from the parent's weights."""

    @property
    def table_optimizer(self) -> UpdateRuleSpec:
        """The rule that updates the embedding tables."""
        return self.embedding_optimizer or self.optimizer

    def last_step(self, steps_per_epoch: int) -> int:
        by_epochs = self.epochs and self.epochs * steps_per_epoch
        return min((steps for steps in (by_epochs, self.max_steps) if steps), default=steps_per_epoch)
