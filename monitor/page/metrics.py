"""The rows of the page's tables of metrics: a run's latest evaluation beside its parent's on the same rows."""

import math
from dataclasses import dataclass

from evenkeel.monitor.common.metric_names import brief_metrics, is_count, merit, sliced_set
from evenkeel.monitor.journal.run_state import RunState

_BASELINE_PREFIX = "popularity_"


@dataclass(frozen=True)
class MetricRow:
    metric: str
    own: float | None
    parent: float | None
    popularity: float | None = None
    """The same metric for a ranking by popularity, if a retrieval model reports it."""

    @property
    def is_count(self) -> bool:
        return is_count(self.metric)

    @property
    def is_unbeaten(self) -> bool:
        """Whether popularity does at least as well as the run, where there is room to do better."""
        return (
            self.own is not None
            and self.popularity is not None
            and self.own <= self.popularity
            and self.own < 1
        )

    @property
    def change(self) -> float | None:
        """The run's value less its parent's. A count of rows has none."""
        if self.own is None or self.parent is None or is_count(self.metric):
            return None
        return self.own - self.parent if math.isfinite(self.own - self.parent) else None

    @property
    def verdict(self) -> str:
        """Whether the run is `better` or `worse` than its parent. It is empty if it is neither."""
        if self.own is None or self.parent is None or not self.change:
            return ""
        return "better" if merit(self.metric, self.own) > merit(self.metric, self.parent) else "worse"


def build_metric_rows(state: RunState) -> dict[str, list[MetricRow]]:
    """Return the rows of each validation set that the run or its parent has been evaluated on."""
    own_sets, parent_sets = state.evaluation.metrics if state.evaluation else {}, state.parent_metrics or {}
    tables = {}
    for name in (name for name in own_sets | parent_sets if not sliced_set(name, own_sets | parent_sets)):
        own, parent = own_sets.get(name, {}), parent_sets.get(name, {})
        both = own | parent
        # A task may be called `popularity` too, and its metrics are no baselines.
        baseline_names = {
            _BASELINE_PREFIX + metric for metric in both if "_at_" in metric or metric.endswith("mrr")
        }
        baselines = {metric: value for metric, value in (parent | own).items() if metric in baseline_names}
        rows = [
            MetricRow(metric, own.get(metric), parent.get(metric), baselines.get(_BASELINE_PREFIX + metric))
            for metric in both
            if metric not in baseline_names
        ]
        tables[name] = [row for row in rows if row.metric != "left_out_rows" or row.own or row.parent]
    return tables


def build_slice_rows(state: RunState) -> dict[str, dict[str, float | None]]:
    """Return the main metrics of each slice, and its number of rows."""
    sets = state.evaluation.metrics if state.evaluation else {}
    return {
        name: {metric: values.get(metric) for metric in (*brief_metrics(sets[whole]), "rows")}
        for name, values in sets.items()
        if (whole := sliced_set(name, sets))
    }
