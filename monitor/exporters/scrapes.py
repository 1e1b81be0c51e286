"""Keeps track of who scrapes, so that an ended run waits for a last scrape only if one will come."""

import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise

_MAX_SCRAPE_TIMES = 8
# A Prometheus that has scraped only once is assumed to use its default interval.
_DEFAULT_INTERVAL_SECONDS = 60.0
_MIN_WAIT_SECONDS = 3.0
_STALE_AFTER_SECONDS = 60.0


class ScrapeTracker:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._prometheus_times: deque[float] = deque(maxlen=_MAX_SCRAPE_TIMES)
        self._other_times: deque[float] = deque(maxlen=_MAX_SCRAPE_TIMES)
        self._final_scrape_done = threading.Event()

    def record(self, *, is_prometheus: bool) -> None:
        (self._prometheus_times if is_prometheus else self._other_times).append(self._clock())

    def record_final_scrape(self, *, is_prometheus: bool) -> None:
        # A request from curl must not end the wait for Prometheus' final scrape.
        if is_prometheus or not self._prometheus_timeout():
            self._final_scrape_done.set()

    def next_scrape_timeout(self) -> float:
        """Return how long the next scrape may take to come, or 0 if nobody scrapes any more."""
        return self._prometheus_timeout() or self._estimate_timeout(list(self._other_times), 0.0)

    def wait_for_last(self, timeout: float) -> None:
        self._final_scrape_done.wait(min(timeout, self.next_scrape_timeout()))

    def wait_for_first(self, timeout: float) -> None:
        """Wait for a scrape of the ending, even though nobody has scraped so far."""
        self._final_scrape_done.wait(timeout)

    def _prometheus_timeout(self) -> float:
        return self._estimate_timeout(list(self._prometheus_times), _DEFAULT_INTERVAL_SECONDS)

    def _estimate_timeout(self, times: list[float], default_interval: float) -> float:
        if not times:
            return 0.0
        interval = max((later - earlier for earlier, later in pairwise(times)), default=default_interval)
        if self._clock() - times[-1] > max(2 * interval, _STALE_AFTER_SECONDS):
            return 0.0
        return max(1.5 * interval, _MIN_WAIT_SECONDS)
