"""The job file as a whole."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator, model_validator

from evenkeel.jobs.spec.accept import AcceptSpec, split_metric_name
from evenkeel.jobs.spec.cluster import ClusterSpec
from evenkeel.jobs.spec.data import DataSpec, Label
from evenkeel.jobs.spec.models import ModelSpec
from evenkeel.jobs.spec.train import TrainSpec
from evenkeel.monitor.common.metric_names import sliced_set
from evenkeel.monitor.common.settings import MonitorSettings

JOB_FORMAT = 1


class Job(MonitorSettings):
    format: int = Field(JOB_FORMAT, ge=1)
    """The version of the job file's format."""
    name: str = Field(min_length=1, max_length=200)
    """The job's name, which names the run folder and labels the metrics. The default is the job file's stem."""
    ranks: int = Field(1, ge=1)
    """The number of training processes (workers). If hosts are given and this is not, each slot gets one."""
    engine: Literal["mpi", "horovod"] = "mpi"
    """The library that runs collective operations, such as all-reduce."""
    seed: int = Field(0, ge=0, lt=1 << 32)
    """The random seed, which fixes the initial weights, the validation split, the order of the rows and dropout."""
    data: DataSpec
    """The training and validation data."""
    model: ModelSpec
    """The model to train."""
    train: TrainSpec = Field(default_factory=TrainSpec)
    """The optimizer, the learning rate schedule, the batch size and the length of training."""
    accept: AcceptSpec = Field(default_factory=AcceptSpec)
    """Quality gates on the data and the model. A run that fails one is `rejected`, and exits with status 5."""
    cluster: ClusterSpec = Field(default_factory=ClusterSpec)
    """The hosts that the ranks run on, and the settings for MPI, Slurm and Kubernetes."""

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
            set_name = split_metric_name(name)[0]
            if set_name and set_name not in sets and not sliced_set(set_name, sets):
                raise ValueError(f"accept: {name} names no validation set; there are: {', '.join(sets)}")
        if self.accept.max_drop and not self.train.init_from:
            raise ValueError(
                "accept.max_drop needs a parent in train.init_from; for a first run, --set accept.max_drop={}"
            )
        return self

    @model_validator(mode="after")
    def _check_slices(self) -> "Job":
        features = self.model.inputs()
        if self.data.slices and self.model.windowed():
            raise ValueError("data.slices: a language model's rows are plain text, and have no columns")
        for name in filter(None, (own.unseen for own in self.data.slices)):
            if name not in features or features[name].kind != "id":
                ids = ", ".join(own for own, feature in features.items() if feature.kind == "id") or "none"
                raise ValueError(
                    f"data.slices: `unseen` needs a feature of kind id, and not {name}; there are: {ids}"
                )
            if features[features[name].table or name].hash_buckets:
                raise ValueError(
                    f"data.slices: {name} is hashed, so the model cannot tell which ids it has seen"
                )
        return self

    @property
    def names_metrics(self) -> bool:
        """Whether the job names a metric that its model may lack."""
        return self.train.best_by != "auc" or bool(self.accept.metrics)

    @property
    def label_columns(self) -> list[str]:
        own = [] if self.model.labels() == "tasks" else [self.data.label]
        labels: list[Label] = [*own, *(task.label for task in self.model.task_specs().values())]
        return list(dict.fromkeys(label.column for label in labels))

    @property
    def feature_order(self) -> list[list[str]]:
        """The names of the features of each part of the model."""
        return [list(part) for part in self.model.feature_sections().values()]

    def with_feature_order(self, order: Sequence[Sequence[str]]) -> "Job":
        """Return the same job with these features first in each part of the model, in this order."""
        sections = {
            key: {name: features[name] for name in names if name in features} | features
            for (key, features), names in zip(self.model.feature_sections().items(), order, strict=False)
        }
        return self.model_copy(update={"model": self.model.model_copy(update=sections)})

    def inheriting_from(self, folder: Path | None) -> "Job":
        """Return the same job, with its parent's `features` found in another folder."""
        if folder is None:
            return self
        return self.model_copy(update={"train": self.train.model_copy(update={"init_from": str(folder)})})
