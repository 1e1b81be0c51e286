"""The `model` section of the job file."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt, model_validator

from evenkeel.jobs.spec.data import JobPath
from evenkeel.jobs.spec.features import Features, FeatureSpec, check_shared_tables, filled_in
from evenkeel.monitor.settings import Section

Labels = Literal["binary", "clicks", "classes", "none"]


class _ModelSpec(Section):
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
        return filled_in(self.declared(), self.default_dim())

    @model_validator(mode="after")
    def _shared_tables_exist(self) -> "_ModelSpec":
        check_shared_tables(self.declared(), self.inputs())
        return self


class DssmSpec(_ModelSpec):
    kind: Literal["dssm"]
    """Two towers, whose outputs are compared."""
    user: Features
    """The features of the user tower."""
    item: Features
    """The features of the item tower."""
    embedding_dim: int = Field(32, ge=1, le=4096)
    """The width of embeddings that set no `dim`."""
    layers: list[PositiveInt] = Field([128, 64], min_length=1)
    """The widths of each tower's layers. All but the last end in a ReLU."""
    similarity: Literal["cosine", "dot"] = "cosine"
    """How the towers' outputs are compared. The result has a learned scale."""
    biases: bool = True
    """Whether each tower adds a learned bias for its user or item."""

    def declared(self) -> dict[str, FeatureSpec]:
        for name in self.user.keys() & self.item.keys():
            if self.user[name] != self.item[name]:
                raise ValueError(f"{name} differs between the towers; give one another name, and a `column`")
        features = self.user | self.item
        if any(feature.pooling == "none" for feature in features.values()):
            raise ValueError("`pooling: none` is for custom models; a tower needs mean or sum")
        return features

    def default_dim(self) -> int:
        return self.embedding_dim


class CustomSpec(_ModelSpec):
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


ModelSpec = Annotated[DssmSpec | CustomSpec, Field(discriminator="kind")]
