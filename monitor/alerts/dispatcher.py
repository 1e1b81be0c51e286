"""Turns changes in a run's state into alerts, and hands them to every receiver."""

import time
from dataclasses import replace

from evenkeel.monitor.alerts.alert import Origin, find_firing_alerts
from evenkeel.monitor.alerts.sender import Sender
from evenkeel.monitor.common.settings import AlertSettings, ReceiverUrls
from evenkeel.monitor.journal.events import Checkpoint, Event, Heartbeat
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
        # Every incident is sent, but a save that fails again is not.
        changes += [
            alert
            for key, alert in after.items()
            if alert.event is event and not (key in before and isinstance(event, Checkpoint))
        ]
        for alert in changes:
            for sender in self._senders:
                sender.put(alert)

    def close(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for sender in self._senders:
            sender.flush()
        for sender in self._senders:
            sender.close(deadline)
