"""Turns changes in a run's state into alerts, and hands them to every receiver."""

import time
from dataclasses import replace

from evenkeel.monitor.alerts.alert import Alert, Origin, find_firing_alerts
from evenkeel.monitor.alerts.sender import Sender
from evenkeel.monitor.common.settings import AlertSettings, ReceiverUrls
from evenkeel.monitor.journal.events import Checkpoint, DataChecked, Event, Heartbeat
from evenkeel.monitor.journal.run_state import RunState


class Dispatcher:
    """A journal listener. `state` must be the live state of that journal."""

    def __init__(self, state: RunState, origin: Origin, settings: AlertSettings) -> None:
        self._state = state
        self._origin = origin
        self._firing = find_firing_alerts(state, origin)
        kinds = [kind for kind in ReceiverUrls.model_fields if getattr(settings, kind)]
        self._senders = [Sender(kind, settings, self._firing.values()) for kind in kinds]

    def listen(self, event: Event) -> None:
        if isinstance(event, Heartbeat) or not self._senders:
            return
        before, after = self._firing, find_firing_alerts(self._state, self._origin)
        self._firing = after
        changes = [replace(before[key], resolved_at=event.time) for key in before if key not in after]
        changes += [alert for key, alert in after.items() if _is_news(alert, before.get(key), event)]
        for alert in changes:
            for sender in self._senders:
                sender.put(alert)

    def close(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for sender in self._senders:
            sender.flush()
        for sender in self._senders:
            sender.close(deadline)


def _is_news(alert: Alert, before: Alert | None, event: Event) -> bool:
    """Every incident is sent, but not a save that fails again, nor findings that an earlier launch had."""
    if isinstance(alert.event, DataChecked):
        return before is None or before.event.time != alert.event.time
    return alert.event is event and not (before and isinstance(event, Checkpoint))
