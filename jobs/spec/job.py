"""The job file as a whole."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from evenkeel.jobs.spec.accept import AcceptSpec, split_metric_name
from evenkeel.jobs.spec.cluster import ClusterSpec
from evenkeel.jobs.spec.data import DataSpec
from evenkeel.jobs.spec.models import ModelSpec
from evenkeel.jobs.spec.train import TrainSpec
from evenkeel.monitor.common.settings import MonitorSettings

JOB_FORMAT = 1


class Job(MonitorSettings):
    format: int = Field(JOB_FORMAT, ge=1)
    """The version of the job file's format."""
    name: str = Field(min_length=1, max_length=200)
    """Names the run folder and labels the metrics. Else the job file's stem."""
    ranks: int = Field(1, ge=1)
    """How many processes train. With hosts and no number here, one for each slot."""
    engine: Literal["mpi", "horovod"] = "mpi"
    """The library that runs the collectives."""
    seed: int = Field(0, ge=0, lt=1 << 32)
    """Fixes the initial weights, the validation split, the order of the rows and dropout."""
    data: DataSpec
    """The training and validation data."""
    model: ModelSpec
    """The model to train."""
    train: TrainSpec = Field(default_factory=TrainSpec)
    """The optimizer, the schedule and the length of training."""
    accept: AcceptSpec = Field(default_factory=AcceptSpec)
    """Gates on the result. A run that fails one is `rejected`, and exits with status 5."""
    cluster: ClusterSpec = Field(default_factory=ClusterSpec)
    """Where the ranks run."""

    @field_validator("format")
    @classmethod
    def _check_format(cls, found: int) -> int:
        if found > JOB_FORMAT:
            raise ValueError(f"this Evenkeel reads formats up to {JOB_FORMAT}; upgrade Evenkeel")
        return found

    @model_validator(mode="after")
    def _check_validation_exists(self) -> "Job":
        needs_metric = self.train.early_stopping or self.train.schedule.kind == "plateau"
        if needs_metric and not (self.data.validation.share or self.data.validation.sets):
            raise ValueError("early stopping and the plateau schedule need data.validation")
        return self

    @model_validator(mode="after")
    def _check_gates(self) -> "Job":
        sets = (["validation"] if self.data.validation.share else []) + list(self.data.validation.sets)
        for name in self.accept.metrics:
            if not sets:
                raise ValueError(f"accept: a gate on {name} needs data.validation")
            if split_metric_name(name)[0] not in (None, *sets):
                raise ValueError(f"accept: {name} names no validation set; there are: {', '.join(sets)}")
        if self.accept.max_drop and not self.train.init_from:
            raise ValueError(
                "accept.max_drop needs a parent in train.init_from; for a first run, --set accept.max_drop={}"
            )
        return self

    def with_source_defaults(self, defaults: Mapping[str, Any]) -> "Job":
        """Return the same job, with these options for each source that does not set them."""
        if not defaults:
            return self
        data = self.data.model_dump()
        for source in chain(data["train"], data["join"], *data["validation"]["sets"].values()):
            source.update({key: source[key] or value for key, value in defaults.items()})
        return self.model_copy(update={"data": DataSpec.model_validate(data)})

    def inheriting_from(self, folder: Path | None) -> "Job":
        """Return the same job, with its parent's `features` found in another folder."""
        if folder is None:
            return self
        return self.model_copy(update={"train": self.train.model_copy(update={"init_from": str(folder)})})
