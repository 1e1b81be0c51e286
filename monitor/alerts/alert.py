"""The alerts that a run sends itself, and the rule for which of them are firing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.settings import AlertSettings
from evenkeel.monitor.journal.events import Checkpoint, DataChecked, Ended, Incident
from evenkeel.monitor.journal.run_state import RunState

# The names are those of the rules in deploy/, so that one runbook entry and one route serve both.
Name = Literal[
    "EvenkeelDiverged",
    "EvenkeelRecovered",
    "EvenkeelHardwareFault",
    "EvenkeelNotice",
    "EvenkeelDataFinding",
    "EvenkeelCheckpointFailing",
    "EvenkeelGaveUp",
    "EvenkeelRejected",
]
Identity = tuple[tuple[str, str], ...]

_MAX_GROUPED = 50
_MAX_FINDINGS_IN_SUMMARY, _MAX_FINDINGS_IN_MESSAGE = 3, 20
_ACTION_PHRASES = {
    "retry": "retried the step",
    "quarantine": "quarantined rows",
    "rollback": "rolled back",
    "restart": "restarted its ranks",
}


@dataclass(frozen=True)
class Origin:
    """The run that an alert is about."""

    run: str
    folder: str
    labels: dict[str, str]
    page_url: str | None = None


@dataclass(frozen=True)
class Alert:
    name: Name
    origin: Origin
    event: Incident | Checkpoint | DataChecked | Ended
    resolved_at: float | None = None
    count: int = 1
    """How many events the alert stands for: more than one after a storm."""
    earlier: tuple[Incident, ...] = ()
    """The latest of the incidents that were grouped with `event`, oldest first."""

    @property
    def severity(self) -> Literal["page", "ticket"]:
        return "page" if self.name in ("EvenkeelGaveUp", "EvenkeelRejected") else "ticket"

    @property
    def labels(self) -> dict[str, str]:
        """The labels identify the alert, so they hold nothing that changes between occurrences."""
        labels = self.origin.labels | {"run": self.origin.run, "instance": self.origin.folder}
        if isinstance(self.event, Incident) and self.severity == "ticket":
            labels |= {"cause": self.event.cause, "action": self.event.action}
        return labels | {"alertname": self.name, "severity": self.severity, "source": "direct"}

    @property
    def identity(self) -> Identity:
        return tuple(sorted(self.labels.items()))

    @property
    def summary(self) -> str:
        event, run = self.event, self.origin.run
        if isinstance(event, DataChecked):
            names = [f"{one.kind} in {one.column}" if one.column else one.kind for one in event.findings]
            listed = ", ".join(_shorten(names, _MAX_FINDINGS_IN_SUMMARY))
            return f"{run} has {counted(len(names), 'finding')} in its data: {listed}"
        at = "" if event.step is None else f" at step {event.step}"
        if isinstance(event, Checkpoint):
            return f"{run} could not save a checkpoint{at}"
        if isinstance(event, Ended) and event.state == "rejected":
            return f"{run} was rejected by {', '.join(gate.name for gate in event.gates if not gate.passed)}"
        if isinstance(event, Ended):
            return f"{run} gave up{at} ({event.state})"
        if event.action == "stop":
            return f"{run} gave up{at} (cause: {event.cause})"
        to = "" if event.restored_step is None else f" to step {event.restored_step}"
        more = f", the latest of {self.count} such incidents" if self.count > 1 else ""
        if event.action == "notice":
            when = at if event.step else " before its first step"
            return f"{run} has a notice{when}, and trains on without a fix (cause: {event.cause}){more}"
        if event.cause == "hardware":
            who = "one of its ranks" if event.rank is None else f"rank {event.rank}"
            where = f" on {event.host}" if event.host else ""
            return f"{run} went back{to} because {who}{where} computed wrong numbers{at}{more}"
        return f"{run} {_ACTION_PHRASES[event.action]}{to} after a fault{at} (cause: {event.cause}){more}"

    @property
    def message(self) -> str:
        if isinstance(self.event, DataChecked):
            lines = [finding.describe() for finding in self.event.findings]
            return "\n".join(_shorten(lines, _MAX_FINDINGS_IN_MESSAGE))
        return self.event.message

    def grouped_with(self, older: "Alert") -> "Alert":
        earlier = (*older.earlier, older.event) if isinstance(older.event, Incident) else ()
        return replace(self, count=self.count + older.count, earlier=earlier[-_MAX_GROUPED:])


@dataclass(frozen=True, kw_only=True)
class Receiver:
    """Describes a kind of receiver. The module of each kind defines one, named `RECEIVER`."""

    render: Callable[[Alert, AlertSettings], object]
    """The JSON body for one alert."""
    path: str = ""
    """Appended to the path of the user's URL."""
    needs_resend: bool = False
    """Whether a firing alert expires unless it is sent again."""


def find_firing_alerts(state: RunState, origin: Origin) -> dict[Identity, Alert]:
    """Return the alerts that should be firing. The latest open incident of a kind represents that kind."""
    alerts = [Alert(_choose_name(incident), origin, incident) for incident in state.open_incidents]
    if state.open_findings:
        alerts.append(Alert("EvenkeelDataFinding", origin, state.open_findings))
    if state.save_failure:
        alerts.append(Alert("EvenkeelCheckpointFailing", origin, state.save_failure))
    if gave_up := state.gave_up or state.gave_up_before_launch:
        alerts.append(Alert("EvenkeelGaveUp", origin, gave_up))
    if state.rejection:
        alerts.append(Alert("EvenkeelRejected", origin, state.rejection))
    return {alert.identity: alert for alert in alerts}


def _choose_name(incident: Incident) -> Name:
    if incident.action == "notice":
        return "EvenkeelNotice"
    if incident.cause == "hardware":
        return "EvenkeelHardwareFault"
    return "EvenkeelDiverged" if incident.cause == "divergence" else "EvenkeelRecovered"


def _shorten(items: list[str], limit: int) -> list[str]:
    return items if len(items) <= limit else [*items[:limit], f"and {len(items) - limit:,} more"]
