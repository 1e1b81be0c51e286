"""The thread that delivers one receiver's alerts, so that a slow receiver delays no other."""

import json
import logging
import threading
import time
from collections.abc import Iterable
from importlib import import_module

from evenkeel.monitor.alerts.alert import Alert, Receiver
from evenkeel.monitor.alerts.outbox import Outbox
from evenkeel.monitor.common.http import NotDelivered, send
from evenkeel.monitor.common.settings import AlertSettings

_log = logging.getLogger("evenkeel")


class Sender:
    """`kind` is a field of `ReceiverUrls`. `firing` is what an earlier launch of the run left firing."""

    def __init__(self, kind: str, settings: AlertSettings, firing: Iterable[Alert]) -> None:
        self._kind = kind
        self._settings = settings
        self._receiver: Receiver = import_module(f"{__package__}.{kind}").RECEIVER
        resend_seconds = settings.resend_seconds if self._receiver.needs_resend else None
        self._outbox = Outbox(settings.storm_seconds, resend_seconds, firing)
        self._changed = threading.Condition()
        self._is_closed = False
        self._last_failure: NotDelivered | None = None
        threading.Thread(target=self._run, name=f"evenkeel-{kind}", daemon=True).start()

    def put(self, alert: Alert) -> None:
        # Nothing fixes what a notice reports, so its end goes only where it would otherwise be sent again.
        if (
            alert.name == "EvenkeelNotice"
            and alert.resolved_at is not None
            and not self._receiver.needs_resend
        ):
            return
        with self._changed:
            self._outbox.put(alert, time.monotonic())
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._outbox.flush()
            self._changed.notify_all()

    def close(self, deadline: float) -> None:
        """Wait for the queued alerts to be delivered, until `deadline` on the monotonic clock."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._outbox, deadline - time.monotonic()):
                _log.warning("alerts.%s: messages left undelivered: %d.", self._kind, len(self._outbox))
            self._is_closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        while alert := self._wait_for_alert():
            failure = self._deliver(alert)
            with self._changed:
                if failure is None or failure.is_final:
                    self._outbox.mark_done(time.monotonic())
                else:
                    self._outbox.mark_failed(time.monotonic(), failure.retry_after)
                self._changed.notify_all()

    def _wait_for_alert(self) -> Alert | None:
        with self._changed:
            while not self._is_closed:
                if alert := self._outbox.peek(time.monotonic()):
                    return alert
                due_at = self._outbox.due_at()
                self._changed.wait(None if due_at is None else min(due_at - time.monotonic(), 3600))
            return None

    def _deliver(self, alert: Alert) -> NotDelivered | None:
        body = json.dumps(self._receiver.render(alert, self._settings)).encode()
        try:
            send(getattr(self._settings, self._kind), body, "application/json", path=self._receiver.path)
        except NotDelivered as failure:
            # An outage is logged once, and again if it turns from temporary to permanent or back.
            if self._last_failure is None or self._last_failure.is_final != failure.is_final:
                advice = "Check its URL." if failure.is_final else "It will be tried again."
                _log.warning("alerts.%s did not take an alert: %s. %s", self._kind, failure, advice)
            self._last_failure = failure
        else:
            self._last_failure = None
        return self._last_failure
