"""The section of the factorization machine."""

from typing import Literal

from pydantic import Field, model_validator

from evenkeel.jobs.spec.features import Features, FeatureSpec
from evenkeel.jobs.spec.models.base import ModelSection, require_pooling


class FmSpec(ModelSection):
    kind: Literal["fm"]
    """A factorization machine: a linear model plus the dot product of each pair of embeddings."""
    features: Features
    """The model's inputs. A number without `buckets` enters only the linear term."""
    embedding_dim: int = Field(16, ge=1, le=4096)
    """The width of every embedding."""

    def declared(self) -> dict[str, FeatureSpec]:
        return require_pooling(self.features)

    def default_dim(self) -> int:
        return self.embedding_dim

    @model_validator(mode="after")
    def _check_widths(self) -> "FmSpec":
        widths = [feature.dim for feature in self.inputs().values() if feature.dim]
        if len(widths) < 2 or len(set(widths)) > 1:
            raise ValueError("a factorization machine needs two or more id features, all with the same `dim`")
        return self
