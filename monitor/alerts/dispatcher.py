"""Turns changes in a run's state into alerts, and hands them to every receiver."""

import time
from dataclasses import replace

from evenkeel.monitor.alerts.alert import Origin, firing
from evenkeel.monitor.alerts.sender import Sender
from evenkeel.monitor.common.settings import AlertSettings, ReceiverUrls
from evenkeel.monitor.journal.events import Checkpoint, Event, Heartbeat
from evenkeel.monitor.journal.run_state import RunState


class Dispatcher:
    """A listener of the journal whose `state` it is given."""

    def __init__(self, state: RunState, origin: Origin, settings: AlertSettings) -> None:
        self._state = state
        self._origin = origin
        self._firing = firing(state, origin)
        kinds = [kind for kind in ReceiverUrls.model_fields if getattr(settings, kind)]
        self._couriers = [Sender(kind, settings, self._firing.values()) for kind in kinds]

    def listen(self, event: Event) -> None:
        if isinstance(event, Heartbeat) or not self._couriers:
            return
        before, after = self._firing, firing(self._state, self._origin)
        self._firing = after
        news = [replace(alert, resolved_at=event.time) for key, alert in before.items() if key not in after]
        # Each incident is news. A disk that is still full is not.
        news += [
            alert
            for key, alert in after.items()
            if alert.event is event and not (key in before and isinstance(event, Checkpoint))
        ]
        for alert in news:
            for courier in self._couriers:
                courier.put(alert)

    def close(self, most_seconds: float) -> None:
        deadline = time.monotonic() + most_seconds
        for courier in self._couriers:
            courier.hurry()
        for courier in self._couriers:
            courier.close(deadline)
