"""The `accept` section of the job file."""

from pydantic import Field, NonNegativeFloat, model_validator

from evenkeel.monitor.common.settings import Section


class AcceptSpec(Section):
    at_least: dict[str, float] = {}
    """Scores and their least values, such as `{auc: 0.7}`. `SET/auc` names another set than the first."""
    at_most: dict[str, float] = {}
    """Scores and their greatest values, such as `{calibration: 1.1}`."""
    max_drop: dict[str, NonNegativeFloat] = {}
    """Scores, and how much worse than the parent's on the same rows they may be, such as `{auc: 0.01}`."""
    max_auc_dip: float | None = Field(None, ge=0, le=1)
    """How far the training rows' AUC may ever fall below its best so far, as in an hour with wrong labels."""
    max_lost_share: float | None = Field(None, ge=0, le=1)
    """The greatest share of the rows that may be quarantined or skipped."""

    @property
    def metrics(self) -> list[str]:
        return [*self.at_least, *self.at_most, *self.max_drop]

    @model_validator(mode="after")
    def _bounds_leave_room(self) -> "AcceptSpec":
        for score, least in self.at_least.items():
            if least > self.at_most.get(score, least):
                raise ValueError(f"no {score} is at least {least:g} and at most {self.at_most[score]:g}")
        return self


def split_metric_name(name: str) -> tuple[str | None, str]:
    """None stands for the first validation set."""
    of_set, _, score = name.rpartition("/")
    return of_set or None, score
