"""The section of the user's own model."""

from typing import Literal, Self

from pydantic import PrivateAttr

from evenkeel.jobs.model_code import ModelCode
from evenkeel.jobs.spec.features import Features, FeatureSpec
from evenkeel.jobs.spec.models.base import MultiTaskSection
from evenkeel.jobs.spec.paths import JobPath


class CustomSpec(MultiTaskSection):
    kind: Literal["custom"]
    """Your own Keras model."""
    file: JobPath
    """A Python file with `build(features)`, and optionally `loss` and `metrics`."""
    features: Features
    """The input features, by name."""
    output: Literal["logit", "probability"] = "logit"
    """Whether the model returns a logit or a probability for a binary label."""
    _code: ModelCode | None = PrivateAttr(None)

    def code(self) -> ModelCode:
        """Return the code to build the model from: that of `with_code`, or else what `file` holds now."""
        return self._code or ModelCode.at(self.file)

    def with_code(self, code: ModelCode) -> Self:
        spec = self.model_copy()
        spec._code = code
        return spec

    def declared(self) -> dict[str, FeatureSpec]:
        for name, feature in self.features.items():
            if feature.mask and mask_name(name) in self.features:
                raise ValueError(f"{mask_name(name)} is the name of the mask of {name}; choose another")
        return self.features


def mask_name(feature: str) -> str:
    return f"{feature}_mask"
