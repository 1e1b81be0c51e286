"""The section of the classifier."""

from typing import Literal

from pydantic import Field, PositiveInt

from evenkeel.jobs.spec.features import Features, FeatureSpec
from evenkeel.jobs.spec.models.base import Labels, ModelSection, require_pooling
from evenkeel.monitor.common.settings import Section

DOMAIN = "domain"


class Adversary(Section):
    column: str = DOMAIN
    """The column that holds each row's domain, for sources that set no `domain`."""
    strength: float = Field(1.0, ge=0, le=1e3)
    """The gradient reversal coefficient. At 0, the head only measures how well the domain can be predicted."""
    schedule: Literal["sigmoid", "linear", "constant"] = "sigmoid"
    """How `strength` ramps up from zero."""
    ramp_steps: int | None = Field(None, ge=1)
    """The number of steps over which `strength` ramps up. The default is the whole run."""
    layers: list[PositiveInt] = [64]
    """The widths of the head's hidden layers."""


class ClassifierSpec(ModelSection):
    kind: Literal["classifier"]
    """A multilayer perceptron (MLP) for binary or multiclass classification."""
    features: Features
    """The input features, by name."""
    embedding_dim: int = Field(32, ge=1, le=4096)
    """The embedding dimension of features that set no `dim`."""
    layers: list[PositiveInt] = [128, 64]
    """The widths of the hidden layers, each with a ReLU. With none, the model is linear."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout rate of the embeddings and the hidden units."""
    layer_norm: bool = False
    """Whether each hidden layer has layer normalization before its ReLU."""
    adversary: Adversary | None = None
    """Domain adaptation (DANN): a head predicts the domain from the last hidden layer, through gradient reversal."""

    def declared(self) -> dict[str, FeatureSpec]:
        if not self.adversary:
            return require_pooling(self.features)
        if DOMAIN in self.features:
            raise ValueError(f"with an adversary the feature name `{DOMAIN}` is taken; choose another")
        if not self.layers:
            raise ValueError("an adversary needs a hidden layer to work on; set `layers`")
        return require_pooling(self.features) | {DOMAIN: FeatureSpec(kind="id", column=self.adversary.column)}

    def inputs(self) -> dict[str, FeatureSpec]:
        """Return every feature. The domain is a target, so it has no embedding."""
        return {
            name: feature.model_copy(update={"dim": None}) if name in self.targets() else feature
            for name, feature in super().inputs().items()
        }

    def default_dim(self) -> int:
        return self.embedding_dim

    def labels(self) -> Labels:
        return "classes"

    def targets(self) -> set[str]:
        return {DOMAIN} if self.adversary else set()
