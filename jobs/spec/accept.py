"""The `accept` section of the job file."""

from pydantic import Field, NonNegativeFloat, model_validator

from evenkeel.monitor.common.settings import Section


class AcceptSpec(Section):
    at_least: dict[str, float] = {}
    """Metrics and their minimum values, such as `{auc: 0.7}`. `SET/auc` names another set than the first."""
    at_most: dict[str, float] = {}
    """Metrics and their maximum values, such as `{calibration: 1.1}`."""
    max_drop: dict[str, NonNegativeFloat] = {}
    """Metrics, and how much worse than the parent's on the same rows they may be, such as `{auc: 0.01}`."""
    max_auc_dip: float | None = Field(None, ge=0, le=1)
    """How far the training rows' AUC may ever fall below its best so far, as in an hour with wrong labels."""
    max_lost_share: float | None = Field(None, ge=0, le=1)
    """The greatest share of the rows that may be quarantined or skipped."""

    @property
    def metrics(self) -> list[str]:
        return [*self.at_least, *self.at_most, *self.max_drop]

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
