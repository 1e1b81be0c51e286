"""The section of the ranking model."""

from typing import Literal

from pydantic import Field, PositiveInt, model_validator

from evenkeel.jobs.spec.features import Features, FeatureSpec
from evenkeel.jobs.spec.models.base import MultiTaskSection, require_pooling


class RankerSpec(MultiTaskSection):
    kind: Literal["ranker"]
    """A ranking (CTR) model over all features: cross layers, dense layers and a head for each task."""
    features: Features
    """The input features, by name."""
    embedding_dim: int = Field(32, ge=1, le=4096)
    """The embedding dimension of features that set no `dim`."""
    cross_layers: int = Field(0, ge=0, le=16)
    """The number of DCN-v2 cross layers, which come before the dense layers."""
    layers: list[PositiveInt] = [128, 64]
    """The widths of the dense layers of the shared bottom, or of each expert. Each has a ReLU."""
    experts: int = Field(1, ge=1, le=64)
    """The number of experts, each with its own `layers`. With several, each task has a gate that mixes them (MMoE)."""
    task_layers: list[PositiveInt] = []
    """The widths of each task's own dense layers, before its output."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout rate of the hidden units."""
    layer_norm: bool = False
    """Whether each hidden layer has layer normalization before its ReLU."""

    def declared(self) -> dict[str, FeatureSpec]:
        return require_pooling(self.features)

    def default_dim(self) -> int:
        return self.embedding_dim

    @model_validator(mode="after")
    def _check_experts(self) -> "RankerSpec":
        if self.experts > 1 and not self.layers:
            raise ValueError("an expert needs a layer; set `layers`, or remove `experts`")
        return self
