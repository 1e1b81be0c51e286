"""One receiver's queue of alerts, with rate limiting and retries. It uses no clock, thread or network."""

from collections import deque
from collections.abc import Iterable

from evenkeel.monitor.alerts.alert import Alert, Identity

BURST = 5
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.5, 60.0


class Outbox:
    """Alerts go out one by one and in order until a burst is spent. Then they are held, and grouped by kind.

    A page is never held. However long the receiver is down, the size stays bounded by the number of kinds.
    """

    def __init__(self, storm_seconds: float, resend_seconds: float | None, firing: Iterable[Alert]) -> None:
        self._storm_seconds = storm_seconds
        self._resend_seconds = resend_seconds
        self._queue: deque[Alert] = deque()
        # A firing alert, then its resolution if that has come too.
        self._held: dict[Identity, list[Alert]] = {}
        self._delivered = {alert.identity: alert for alert in firing}
        self._bucket_full_at = self._resend_at = self._retry_at = float("-inf")
        self._retry_seconds = _FIRST_RETRY_SECONDS

    def __len__(self) -> int:
        return len(self._queue) + sum(map(len, self._held.values()))

    def put(self, alert: Alert, now: float) -> None:
        held = self._held.get(alert.identity)
        if alert.severity == "page":
            self._release_held()
            self._queue.append(alert)
        elif held:
            is_firing = alert.resolved_at is None
            self._held[alert.identity] = [alert.grouped_with(held[0])] if is_firing else [held[0], alert]
        elif alert.resolved_at is not None:
            self._queue.append(alert)
        elif now >= self._allowed_at and len(self._queue) < 2 * BURST:
            self._spend_token(now)
            self._queue.append(alert)
        else:
            self._held[alert.identity] = [alert]

    def flush(self) -> None:
        """Release the held alerts, stop resending and reset the back-off, because the run has ended."""
        self._release_held()
        self._resend_seconds, self._retry_at, self._retry_seconds = None, float("-inf"), _FIRST_RETRY_SECONDS

    def due_at(self) -> float | None:
        """Return the time at which `peek` will have an alert, or None if nothing is pending."""
        if self._queue:
            return self._retry_at
        times = [self._allowed_at] if self._held else []
        if self._delivered and self._resend_seconds:
            times.append(self._resend_at)
        return min(times, default=None)

    def peek(self, now: float) -> Alert | None:
        """Return the alert to send now, if any. It stays first in the queue until `mark_done`."""
        if not self._queue and self._held and now >= self._allowed_at:
            self._spend_token(now)
            self._release_held()
        if not self._queue and self._resend_seconds and now >= self._resend_at:
            self._queue.extend(self._delivered.values())
            self._resend_at = now + self._resend_seconds
        return self._queue[0] if self._queue and now >= self._retry_at else None

    def mark_done(self, now: float) -> None:
        """Remove the first alert, which the receiver has accepted or permanently refused."""
        alert = self._queue.popleft()
        self._retry_seconds = _FIRST_RETRY_SECONDS
        if not self._delivered:
            self._resend_at = now + (self._resend_seconds or 0)
        if alert.resolved_at is None:
            self._delivered[alert.identity] = alert
        else:
            self._delivered.pop(alert.identity, None)

    def mark_failed(self, now: float, retry_after: float = 0.0) -> None:
        self._retry_at = now + min(max(self._retry_seconds, retry_after), _MAX_RETRY_SECONDS)
        self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)

    @property
    def _allowed_at(self) -> float:
        return self._bucket_full_at - (BURST - 1) * self._storm_seconds

    def _spend_token(self, now: float) -> None:
        # A token bucket, kept as the time at which it will be full again.
        self._bucket_full_at = max(self._bucket_full_at, now) + self._storm_seconds

    def _release_held(self) -> None:
        for alerts in self._held.values():
            self._queue.extend(alerts)
        self._held.clear()
