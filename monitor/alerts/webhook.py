"""Alerts as plain JSON: the event's own fields, and what the alert adds."""

from evenkeel.monitor.alerts.alert import Alert, Receiver
from evenkeel.monitor.common.settings import AlertSettings

WEBHOOK_FORMAT = 1

_EARLIER_FIELDS = {"number", "time", "step", "rank", "host", "restored_step"}


def render(alert: Alert, settings: AlertSettings) -> dict[str, object]:
    return alert.event.model_dump(mode="json", exclude={"features", "files"}) | {
        "format": WEBHOOK_FORMAT,
        "message": alert.message,
        "status": "firing" if alert.resolved_at is None else "resolved",
        "resolved_at": alert.resolved_at,
        "alert": alert.name,
        "severity": alert.severity,
        "summary": alert.summary,
        "run": alert.origin.run,
        "run_folder": alert.origin.folder,
        "labels": alert.origin.labels,
        "count": alert.count,
        "earlier": [incident.model_dump(mode="json", include=_EARLIER_FIELDS) for incident in alert.earlier],
    }


RECEIVER = Receiver(render=render)
