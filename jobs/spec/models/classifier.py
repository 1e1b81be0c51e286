"""The section of the classifier."""

from typing import Literal

from pydantic import Field, PositiveInt

from evenkeel.jobs.spec.features import Features, FeatureSpec
from evenkeel.jobs.spec.models.base import Labels, ModelSection, require_pooling
from evenkeel.monitor.common.settings import Section

DOMAIN = "domain"


class Adversary(Section):
    column: str = DOMAIN
    """Holds each row's domain, in sources that set no `domain`."""
    strength: float = Field(1.0, ge=0, le=1e3)
    """Multiplies the reversed gradient. At 0 the head only measures how well the domain can be told."""
    schedule: Literal["sigmoid", "linear", "constant"] = "sigmoid"
    """How the strength rises from zero."""
    ramp_steps: int | None = Field(None, ge=1)
    """The steps over which it rises. Else the whole run."""
    layers: list[PositiveInt] = [64]
    """The widths of the head's hidden layers."""


class ClassifierSpec(ModelSection):
    kind: Literal["classifier"]
    """Dense layers over the features, for two classes or many."""
    features: Features
    """The model's inputs."""
    embedding_dim: int = Field(32, ge=1, le=4096)
    """The width of embeddings that set no `dim`."""
    layers: list[PositiveInt] = [128, 64]
    """The widths of the hidden layers, each with a ReLU. With none, the model is linear."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The share of embeddings and hidden units that a training step drops."""
    layer_norm: bool = False
    """Whether each hidden layer is normalised before its ReLU."""
    adversary: Adversary | None = None
    """A domain-adversarial head, which predicts each row's domain from the last hidden layer by gradient reversal."""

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
