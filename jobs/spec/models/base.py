"""What every kind of model tells the data about itself."""

from typing import Literal

from pydantic import model_validator

from evenkeel.jobs.spec.features import FeatureSpec, check_shared_tables, fill_in_defaults
from evenkeel.monitor.common.settings import Section

Labels = Literal["binary", "clicks", "classes", "none"]


class ModelSection(Section):
    def declared(self) -> dict[str, FeatureSpec]:
        raise NotImplementedError

    def feature_sections(self) -> dict[str, dict[str, FeatureSpec]]:
        """The keys of this section that hold features."""
        return {
            key: value
            for key, value in self
            if isinstance(value, dict) and all(isinstance(item, FeatureSpec) for item in value.values())
        }

    def default_dim(self) -> int | None:
        return None

    def labels(self) -> Labels:
        """`clicks` are binary, and all positive in files that have no label. `classes` may be more than two."""
        return "binary"

    def targets(self) -> set[str]:
        """Features that only the loss reads. A file to predict on need not have them."""
        return set()

    def windowed(self) -> str | None:
        """The text feature whose rows are not lines, but stretches of `max_length` tokens of whole files."""
        return None

    def inputs(self) -> dict[str, FeatureSpec]:
        """Every feature, with its column, table and dim filled in."""
        return fill_in_defaults(self.declared(), self.default_dim())

    @model_validator(mode="after")
    def _shared_tables_exist(self) -> "ModelSection":
        check_shared_tables(self.declared(), self.inputs())
        return self


def require_pooling(features: dict[str, FeatureSpec]) -> dict[str, FeatureSpec]:
    if any(feature.pooling == "none" for feature in features.values()):
        raise ValueError("`pooling: none` is for custom models; use mean or sum, or `encoder: lstm`")
    return features
