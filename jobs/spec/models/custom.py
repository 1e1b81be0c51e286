"""The section of the user's own model."""

from typing import Literal

from evenkeel.jobs.spec.features import Features, FeatureSpec
from evenkeel.jobs.spec.models.base import ModelSection
from evenkeel.jobs.spec.paths import JobPath


class CustomSpec(ModelSection):
    kind: Literal["custom"]
    """The user's own Keras model."""
    file: JobPath
    """A Python file with `build(features)`, and optionally `loss` and `metrics`."""
    features: Features
    """The model's inputs."""
    output: Literal["logit", "probability"] = "logit"
    """What the model returns for each row."""

    def declared(self) -> dict[str, FeatureSpec]:
        return self.features
