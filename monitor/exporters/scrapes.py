"""Keeps track of who scrapes, so that an ended run waits for a last scrape only if one will come."""

import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise

_REMEMBERED = 8
# What is assumed of a Prometheus that has come only once: its default interval.
_DEFAULT_INTERVAL_SECONDS = 60.0
_LEAST_WAIT_SECONDS = 3.0
_FORGOTTEN_AFTER_SECONDS = 60.0


class Scrapes:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._by_prometheus: deque[float] = deque(maxlen=_REMEMBERED)
        self._by_others: deque[float] = deque(maxlen=_REMEMBERED)
        self._ending_seen = threading.Event()

    def note(self, *, is_prometheus: bool) -> None:
        (self._by_prometheus if is_prometheus else self._by_others).append(self._clock())

    def note_ending_sent(self, *, is_prometheus: bool) -> None:
        # Somebody's curl must not use up the scrape that Prometheus is owed.
        if is_prometheus or not self._prometheus_patience():
            self._ending_seen.set()

    def patience(self) -> float:
        """How long the next scrape may take to come. 0 if nobody scrapes any more."""
        return self._prometheus_patience() or self._patience(list(self._by_others), lone_interval=0.0)

    def wait_for_last(self, most_seconds: float) -> None:
        self._ending_seen.wait(min(most_seconds, self.patience()))

    def _prometheus_patience(self) -> float:
        return self._patience(list(self._by_prometheus), lone_interval=_DEFAULT_INTERVAL_SECONDS)

    def _patience(self, times: list[float], lone_interval: float) -> float:
        if not times:
            return 0.0
        interval = max((later - earlier for earlier, later in pairwise(times)), default=lone_interval)
        if self._clock() - times[-1] > max(2 * interval, _FORGOTTEN_AFTER_SECONDS):
            return 0.0
        return max(1.5 * interval, _LEAST_WAIT_SECONDS)
