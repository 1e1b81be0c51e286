"""The one writer of a run's journal."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable

from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import write_text_atomically
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Event
from evenkeel.monitor.journal.reader import Snapshot, read_snapshot

_ROLL_UP_SECONDS = 5.0
_log = logging.getLogger("evenkeel")


class Journal:
    """Appends events, keeps their sum in `state`, and tells listeners. The caller holds the folder.

    Neither a full disk nor a listener that raises can stop the run. Hold `lock` to read `state` from
    another thread.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        snapshot = read_snapshot(folder)
        self.state = snapshot.state
        self.lock = threading.RLock()
        self.listeners: list[Callable[[Event], None]] = []
        self.judge: Callable[[events.Ended], events.Ended] = lambda ending: ending
        """Has the last word on an ending, so that a rejected run is never on record as finished."""
        self._file = folder.events.open("ab", buffering=0)
        self._mid_line = self._file.tell() > snapshot.offset
        self._rolled_up_at = 0.0
        self._complaints: set[str] = set()

    def publish(self, event: Event) -> None:
        with self.lock:
            if isinstance(event, events.Ended):
                event = self.judge(event)
            if not isinstance(event, events.Heartbeat):
                self.state.apply(event)
                self._attempt("write the journal", self._store, event)
            for listener in self.listeners:
                self._attempt("pass on an event", listener, event)

    def close(self) -> None:
        self._file.close()

    def _store(self, event: Event) -> None:
        line = b"\n" * self._mid_line + event.model_dump_json().encode() + b"\n"
        self._mid_line = True
        self._mid_line = self._file.write(line) < len(line)
        is_milestone = isinstance(event, events.Launched | events.Training | events.Rewound | events.Ended)
        if is_milestone or time.monotonic() - self._rolled_up_at > _ROLL_UP_SECONDS:
            self._rolled_up_at = time.monotonic()
            self._roll_up()
        if isinstance(event, events.Ended):
            os.fsync(self._file.fileno())

    def _roll_up(self) -> None:
        write_text_atomically(self.folder.summary, json.dumps(self.state.summary(), indent=1) + "\n")
        snapshot = Snapshot(offset=self._file.tell(), state=self.state)
        write_text_atomically(self.folder.snapshot, snapshot.model_dump_json())

    def _attempt(self, what: str, work: Callable[[Event], None], event: Event) -> None:
        try:
            work(event)
        except Exception as error:
            if what not in self._complaints:
                self._complaints.add(what)
                _log.warning("Could not %s: %s. Training goes on.", what, error)
