"""Alerts for version 2 of Alertmanager's API."""

from datetime import UTC, datetime

from evenkeel.monitor.alerts.alert import Alert, Receiver
from evenkeel.monitor.common.settings import AlertSettings

# A run that has exited cannot resend a page or its findings, so those alerts carry their own end time.
_LASTING_SECONDS = 12 * 3600
_CLOCK_SKEW_SECONDS = 60
_DETAILS = {"number", "step", "rank", "host", "tensor", "cause", "action", "restored_step", "detector"}


def render(alert: Alert, settings: AlertSettings) -> list[dict[str, object]]:
    details = alert.event.model_dump(include=_DETAILS, exclude_none=True)
    annotations = {"summary": alert.summary, "description": alert.message}
    entry: dict[str, object] = {
        "labels": alert.labels,
        "annotations": annotations | {name: str(value) for name, value in details.items()},
        "startsAt": _format_time(alert.event.time),
    }
    if (ends_at := _ends_at(alert, settings)) is not None:
        entry["endsAt"] = _format_time(ends_at)
    if alert.origin.page_url:
        entry["generatorURL"] = alert.origin.page_url
    return [entry]


def _ends_at(alert: Alert, settings: AlertSettings) -> float | None:
    started_at, resolved_at = alert.event.time, alert.resolved_at
    if alert.severity == "page" or alert.name == "EvenkeelDataFinding":
        if resolved_at is None:
            return started_at + _LASTING_SECONDS
        # Only an end that is past by Alertmanager's own clock overrides the one that it was given before.
        return max(started_at + 0.001, resolved_at - _CLOCK_SKEW_SECONDS)
    if resolved_at is None:
        return None
    # Alertmanager sends no notification for an alert that resolves within `group_wait`, and most rollbacks do.
    return max(resolved_at, started_at + settings.hold_seconds)


def _format_time(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")


RECEIVER = Receiver(render=render, path="/api/v2/alerts", needs_resend=True)
