"""The interface through which every kind of model describes its features and labels to the data layer."""

from typing import Literal

from pydantic import model_validator

from evenkeel.jobs.spec.features import FeatureSpec, check_shared_tables, fill_in_defaults
from evenkeel.jobs.spec.tasks import Tasks, TaskSpec
from evenkeel.monitor.common.settings import Section

Labels = Literal["binary", "clicks", "classes", "tasks", "none"]


class ModelSection(Section):
    def declared(self) -> dict[str, FeatureSpec]:
        raise NotImplementedError

    def feature_sections(self) -> dict[str, dict[str, FeatureSpec]]:
        """Return the keys of this section that hold features, with those features."""
        return {
            key: value
            for key, value in self
            if isinstance(value, dict) and all(isinstance(item, FeatureSpec) for item in value.values())
        }

    def default_dim(self) -> int | None:
        return None

    def labels(self) -> Labels:
        """Return the kind of labels. `clicks` are binary, and positive in files without a label. `classes` may be
        many. With `tasks`, the model has no label but those of its tasks."""
        return "tasks" if self.task_specs() else "binary"

    def task_specs(self) -> dict[str, TaskSpec]:
        return {}

    def targets(self) -> set[str]:
        """Return the features that only the loss reads. A file to predict on need not have them."""
        return set()

    def served(self) -> list[str]:
        """Return the features that a file to predict on must have."""
        return [
            name
            for name, feature in self.declared().items()
            if name not in self.targets() and feature.serving_value is None
        ]

    def age_limit(self) -> int | None:
        """Return for how many runs of a chain of warm starts a row counts for histories, if there is a limit."""
        return None

    def windowed(self) -> str | None:
        """Return the text feature, if any, whose rows are windows of `max_length` tokens of whole files."""
        return None

    def unknown_rates(self) -> dict[str, float]:
        """Return the features whose ids training now and then replaces by the unknown id, with their rates."""
        return {name: own.unknown_rate for name, own in self.declared().items() if own.unknown_rate}

    def inputs(self) -> dict[str, FeatureSpec]:
        """Return every feature, with its column, table and dim filled in."""
        return fill_in_defaults(self.declared(), self.default_dim())

    @model_validator(mode="after")
    def _check_features(self) -> "ModelSection":
        check_shared_tables(self.declared(), self.inputs())
        if targets := self.targets() & self.unknown_rates().keys():
            raise ValueError(f"the model learns to predict {min(targets)}, so remove its `unknown_rate`")
        if not self.served():
            raise ValueError("every feature has a `serving_value`, so all predictions would be the same")
        return self


class MultiTaskSection(ModelSection):
    tasks: Tasks | None = None
    """Named tasks, for multi-task learning or regression. By default, the model predicts the binary `data.label`."""

    def task_specs(self) -> dict[str, TaskSpec]:
        return self.tasks or {}


def require_pooling(features: dict[str, FeatureSpec]) -> dict[str, FeatureSpec]:
    if any(feature.pooling == "none" for feature in features.values()):
        raise ValueError("`pooling: none` is for custom models; use mean or sum, or `encoder: lstm`")
    return features
