"""Runs the work of observers so that a failure is logged, and never stops training."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_RETRY_SECONDS = 0.5
_FINAL_ATTEMPTS = 3
_log = logging.getLogger("evenkeel")


@contextmanager
def warn_on_failure(what: str) -> Iterator[None]:
    """Log any exception of the block, and go on. `what` completes "Could not ..."."""
    try:
        yield
    except Exception as error:
        _log.warning("Could not %s: %s. Training goes on.", what, error)


class PeriodicTask:
    """Runs `work` at intervals, and once more at `close`. A failure is logged once, and again only after a success."""

    def __init__(self, what: str, work: Callable[[], None], seconds: float) -> None:
        self._what = what
        self._work = work
        self._seconds = min(seconds, threading.TIMEOUT_MAX)
        self._is_failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name="evenkeel-periodic-task", daemon=True)
        self._thread.start()

    def close(self, timeout: float) -> None:
        self._closing.set()
        self._thread.join(timeout)
        if self._thread.is_alive() and timeout:
            _log.warning("Could not %s for the last time within %g seconds.", self._what, timeout)

    def _repeat(self) -> None:
        self._attempt()
        while not self._closing.wait(self._seconds):
            self._attempt()
        # Without the last state, a run that finished looks like one that vanished.
        for retries_left in reversed(range(1 if self._is_failing else _FINAL_ATTEMPTS)):
            self._attempt()
            if not (self._is_failing and retries_left):
                return
            time.sleep(_RETRY_SECONDS)

    def _attempt(self) -> None:
        try:
            self._work()
        except Exception as error:
            if not self._is_failing:
                reason = error.strerror if isinstance(error, OSError) and error.strerror else error
                _log.warning("Could not %s: %s. Training goes on.", self._what, reason)
            self._is_failing = True
        else:
            self._is_failing = False
