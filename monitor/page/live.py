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
from evenkeel.monitor.page.journal_follower import Follower

# The thread may share an interpreter with training, so it works in short turns.
_TURN_SECONDS = 0.05
_REST_SECONDS = 0.2
_LAST_TURN_SECONDS = 2.0
# An open page asks once a second.
_VIEWER_SECONDS = 2.5
_log = logging.getLogger("evenkeel")


class LivePage:
    """Serves the run through `app`, and keeps `history.json` fresh so that others open it quickly.

    Events are read back from the journal's file, so nothing queues up when the page falls behind.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._follower = Follower(journal.folder)
        self._page = PageApp(self._follower, self._state)
        self._news, self._closing, self._ending_seen = threading.Event(), threading.Event(), threading.Event()
        self._viewed_at = -math.inf
        self._has_complained = False
        self._news.set()
        self._thread = threading.Thread(target=self._keep_up, name="evenkeel-page", daemon=True)
        self._thread.start()

    def listen(self, event: Event) -> None:
        if not isinstance(event, events.Heartbeat):
            self._news.set()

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
        self._news.set()
        self._thread.join(2 * _LAST_TURN_SECONDS)
        if self._journal.state.state != "running":
            self._ending_seen.wait(max(self._viewed_at + _VIEWER_SECONDS - time.monotonic(), 0))

    def _state(self) -> RunState:
        with self._journal.lock:
            return self._journal.state.detached()

    def _keep_up(self) -> None:
        while self._news.wait() and not self._closing.wait(_REST_SECONDS):
            self._news.clear()
            if not self._take_turn(_TURN_SECONDS) or self._closing.is_set():
                self._news.set()
        self._take_turn(_LAST_TURN_SECONDS, is_last=True)

    def _take_turn(self, seconds: float, *, is_last: bool = False) -> bool:
        """False if events are left to read."""
        try:
            with self._follower.lock:
                is_level = self._follower.catch_up(seconds) == 1
                if is_last or self._follower.is_worth_saving():
                    self._follower.save()
                return is_level
        except (OSError, InputError) as error:
            if not self._has_complained:
                self._has_complained = True
                _log.warning("Could not keep the page's history: %s. Training goes on.", error)
            return True
