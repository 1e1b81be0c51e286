"""The section of the ranking model."""

from typing import Literal

from pydantic import Field, PositiveInt, model_validator

from evenkeel.jobs.spec.features import Features, FeatureSpec
from evenkeel.jobs.spec.models.base import MultiTaskSection, require_pooling


class RankerSpec(MultiTaskSection):
    kind: Literal["ranker"]
    """Cross layers, dense layers and a head for each task, over all features together."""
    features: Features
    """The model's inputs."""
    embedding_dim: int = Field(32, ge=1, le=4096)
    """The width of embeddings that set no `dim`."""
    cross_layers: int = Field(0, ge=0, le=16)
    """How many DCN-v2 cross layers the joined features pass first."""
    layers: list[PositiveInt] = [128, 64]
    """The widths of the dense layers that the tasks share, or of each expert's. Each has a ReLU."""
    experts: int = Field(1, ge=1, le=64)
    """How many copies of `layers` there are. With several, each task mixes them by its own gate (MMoE)."""
    task_layers: list[PositiveInt] = []
    """The widths of each task's own dense layers, before its output."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The share of hidden units that a training step drops."""
    layer_norm: bool = False
    """Whether each hidden layer is normalised before its ReLU."""

    def declared(self) -> dict[str, FeatureSpec]:
        return require_pooling(self.features)

    def default_dim(self) -> int:
        return self.embedding_dim

    @model_validator(mode="after")
    def _check_experts(self) -> "RankerSpec":
        if self.experts > 1 and not self.layers:
            raise ValueError("an expert needs a layer; set `layers`, or remove `experts`")
        return self
