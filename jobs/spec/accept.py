"""The `accept` section of the job file."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field, NonNegativeFloat, field_validator, model_validator

from evenkeel.jobs.spec.shorthands import ShorthandSection, as_list
from evenkeel.monitor.common.settings import Section
from evenkeel.monitor.journal.events import DataFinding, FindingKind


class Waiver(ShorthandSection):
    kind: FindingKind | None = None
    """The kind of data finding to waive. By default, every kind is waived."""
    column: str | None = None
    """The column whose findings are waived. By default, those of all columns and of whole rows are."""
    file: str | None = Field(None, min_length=1)
    """A file name, or a glob for the end of a path. A finding is waived only if all of its files match."""

    @model_validator(mode="after")
    def _check_not_empty(self) -> "Waiver":
        if not (self.kind or self.column or self.file):
            raise ValueError("say which findings are intended, by `kind`, `column` or `file`")
        if self.file and not PurePath(self.file).parts:
            raise ValueError("`file` names no file")
        return self

    def covers(self, kind: FindingKind, column: str | None, files: Sequence[str]) -> bool:
        has_files = self.file is None or all(PurePath(path).match(self.file) for path in files)
        return self.kind in (None, kind) and self.column in (None, column) and has_files


class AcceptSpec(Section):
    data: bool | list[FindingKind] = False
    """The data validation gate: `true` rejects the run before training on any data finding, a list on those kinds."""
    waive: Annotated[list[Waiver], BeforeValidator(as_list)] = []
    """Waivers for data findings that you expect. A waived finding is shown, but rejects nothing and raises no alert."""
    at_least: dict[str, float] = {}
    """Minimum values of metrics, such as `{auc: 0.7}`. Write `SET/auc` for a validation set other than the first."""
    at_most: dict[str, float] = {}
    """Maximum values of metrics, such as `{calibration: 1.1}`."""
    max_drop: dict[str, NonNegativeFloat] = {}
    """How much worse than the parent run each metric may be, on the same rows, such as `{auc: 0.01}`."""
    max_auc_dip: float | None = Field(None, ge=0, le=1)
    """How far the training AUC may fall below its best value so far. It catches an hour of wrong labels."""
    max_lost_share: float | None = Field(None, ge=0, le=1)
    """The largest fraction of the rows that may be quarantined, skipped or excluded by recovery."""

    @property
    def metrics(self) -> list[str]:
        return [*self.at_least, *self.at_most, *self.max_drop]

    def rejecting(self, findings: Sequence[DataFinding]) -> list[DataFinding]:
        """Return the findings that reject a run."""
        kinds = self.data if isinstance(self.data, list) else None
        return [
            own for own in findings if self.data and not own.waived and (kinds is None or own.kind in kinds)
        ]

    @field_validator("data", mode="before")
    @classmethod
    def _check_kinds(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return value
        kinds = get_args(FindingKind)
        for kind in as_list(value):
            if kind not in kinds:
                raise ValueError(f"{kind!r} is not true, false or a kind of finding: {', '.join(kinds)}")
        return as_list(value)

    @model_validator(mode="after")
    def _check_bounds(self) -> "AcceptSpec":
        for metric, minimum in self.at_least.items():
            if minimum > self.at_most.get(metric, minimum):
                raise ValueError(f"no {metric} is at least {minimum:g} and at most {self.at_most[metric]:g}")
        return self


def split_metric_name(name: str) -> tuple[str | None, str]:
    """Split `SET/metric` into its parts. A set of None stands for the first validation set."""
    set_name, _, metric = name.rpartition("/")
    return set_name or None, metric
