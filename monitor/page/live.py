"""The page inside the process that writes the journal."""

import logging
import math
import threading
import time
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Event
from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.journal.writer import Journal
from evenkeel.monitor.page.app import PageApp
from evenkeel.monitor.page.journal_follower import JournalFollower

# The thread may share an interpreter with training, so it works in short slices.
_WORK_SECONDS = 0.05
_PAUSE_SECONDS = 0.2
_FINAL_WORK_SECONDS = 2.0
# An open page asks once a second.
_VIEWER_SECONDS = 2.5
_log = logging.getLogger("evenkeel")


class LivePage:
    """The page serves the run through `app`, and keeps `history.json` fresh so that others open it quickly.

    Events are read back from the journal's file, so nothing queues up when the page falls behind.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._follower = JournalFollower(journal.folder)
        self._page = PageApp(self._follower, self._state)
        self._has_new_events = threading.Event()
        self._closing = threading.Event()
        self._ending_seen = threading.Event()
        self._viewed_at = -math.inf
        self._has_warned = False
        self._has_new_events.set()
        self._thread = threading.Thread(target=self._run, name="evenkeel-page", daemon=True)
        self._thread.start()

    def listen(self, event: Event) -> None:
        if not isinstance(event, events.Heartbeat):
            self._has_new_events.set()

    def app(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        is_viewer = environ.get("PATH_INFO") == "/view.json"
        has_ended = self._journal.state.state != "running"
        yield from self._page(environ, start_response)
        if is_viewer:
            self._viewed_at = time.monotonic()
            if has_ended:
                self._ending_seen.set()

    def close(self) -> None:
        """Store the history. Call it while `app` is served: an open page gets a moment to see the end."""
        self._closing.set()
        self._has_new_events.set()
        self._thread.join(2 * _FINAL_WORK_SECONDS)
        if self._journal.state.state != "running":
            self._ending_seen.wait(max(self._viewed_at + _VIEWER_SECONDS - time.monotonic(), 0))

    def _state(self) -> RunState:
        with self._journal.lock:
            return self._journal.state.detached()

    def _run(self) -> None:
        while self._has_new_events.wait() and not self._closing.wait(_PAUSE_SECONDS):
            self._has_new_events.clear()
            if not self._update_history(_WORK_SECONDS) or self._closing.is_set():
                self._has_new_events.set()
        self._update_history(_FINAL_WORK_SECONDS, is_last=True)

    def _update_history(self, seconds: float, *, is_last: bool = False) -> bool:
        """Read new events for up to `seconds`, and return False if some are left."""
        try:
            with self._follower.lock:
                is_caught_up = self._follower.catch_up(seconds) == 1
                if is_last or self._follower.should_save():
                    self._follower.save()
                return is_caught_up
        except (OSError, InputError) as error:
            if not self._has_warned:
                self._has_warned = True
                _log.warning("Could not save the page's history: %s. Training goes on.", error)
            return True
