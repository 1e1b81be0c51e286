"""Scores the summaries of a case against what is known of it.

Gaps are in units of AUC. Where there is no AUC, 1% of the loss counts as 0.005.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.judgement.faults import Fault

Summary = dict[str, Any]

IMPROVEMENT = 0.001
"""The least gain by which a recovery action counts as having improved the result."""
TOLERANCE = 0.005
DAMAGE = 0.02


def main_metric(summary: Summary) -> tuple[str, float] | None:
    """Return the name and value of the metric of the run's last weights, or None if it gave no model."""
    if summary["state"] == "finished":
        metrics = summary["metrics"].get("validation", {})
        for name in ("auc", "logloss", "mse"):
            if metrics.get(name) is not None and math.isfinite(metrics[name]):
                return name, metrics[name]
    return None


def gain(summary: Summary, baseline: Summary) -> float:
    """Return how much better a run is than the baseline. Any model is infinitely better than none."""
    own, other = main_metric(summary), main_metric(baseline)
    if own is None:
        return -math.inf if other else 0.0
    if other is None:
        return math.inf
    return own[1] - other[1] if own[0] == "auc" else (1 - own[1] / other[1]) / 2


@dataclass(frozen=True)
class Outcome:
    seed: int
    kind: str
    description: str
    fault: Fault | None
    guarded: Summary
    off: Summary
    clean: Summary | None = None
    seconds: float = 0.0

    @property
    def incidents(self) -> list[dict[str, Any]]:
        """The guard's incidents, and each data finding as a notice."""
        findings = [
            {"cause": "finding", "action": "notice", "rank": None, "rows": [], "file": own["file"]}
            for own in self.guarded.get("data_findings", [])
        ]
        return [*findings, *self.guarded["incidents"]]

    @property
    def actions(self) -> list[dict[str, Any]]:
        """The incidents that changed the run."""
        return [incident for incident in self.incidents if incident["action"] != "notice"]

    @property
    def gap(self) -> float:
        """The guarded run's gain on the clean twin or, for a healthy job, on the run with the detectors off."""
        return gain(self.guarded, self.clean or self.off)

    @property
    def is_lost(self) -> bool:
        return self.guarded["state"] != "finished"

    @property
    def has_needless_action(self) -> bool:
        return bool(self.actions) and self.gap < IMPROVEMENT

    @property
    def has_only_notices(self) -> bool:
        return bool(self.incidents) and not self.actions

    @property
    def is_worse(self) -> bool:
        return self.gap < -TOLERANCE

    @property
    def has_right_cause(self) -> bool:
        """Some incident has a right cause, and so has each that takes an action."""
        return any(map(self._is_right, self.incidents)) and all(map(self._is_right, self.actions))

    @property
    def is_silent_and_harmless(self) -> bool:
        return not self.incidents and not self.is_lost and not self.is_worse

    @property
    def is_damaged(self) -> bool:
        """The run finished, with a model that is clearly worse than its clean twin's."""
        return not self.is_lost and self.gap < -DAMAGE

    @property
    def is_silently_damaged(self) -> bool:
        return self.is_damaged and not self.incidents

    @property
    def innocent_rows(self) -> list[str]:
        """The rows that incidents name and that are not guilty. A file is named by one of its lines."""
        guilty = self.fault.lines if self.fault else {}
        named = [(Path(row["file"]).name, row["line"]) for found in self.incidents for row in found["rows"]]
        return [f"{name}:{line}" for name, line in dict.fromkeys(named) if line not in guilty.get(name, ())]

    @property
    def misses(self) -> list[str]:
        """The ways in which the guard fell short on this job."""
        if self.fault is None:
            checks = {
                "lost": self.is_lost,
                "needless action": self.has_needless_action,
                "worse than with the detectors off": self.is_worse and not self.is_lost,
            }
        else:
            checks = {
                "wrong cause": bool(self.incidents) and not self.has_right_cause,
                "silent": not self.incidents,
                "damaged": self.is_silently_damaged,
                "innocent rows": bool(self.innocent_rows),
            }
        checks["crashed"] = self.guarded["state"] == "crashed"
        return [name for name, applies in checks.items() if applies]

    def _is_right(self, incident: dict[str, Any]) -> bool:
        if incident["cause"] == "finding":
            return self.fault is not None and Path(incident["file"]).name in self.fault.lines
        return (
            self.fault is not None
            and incident["cause"] in self.fault.causes
            and self.fault.rank in (None, incident["rank"])
        )
