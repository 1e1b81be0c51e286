"""Which ranks are alive, and when the run last got anywhere."""

import time
from collections.abc import Callable
from typing import NamedTuple

from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Event

# Heartbeats come about once a second, so this many may go missing before a rank counts as down.
_FEWEST_MISSED, _MOST_MISSED = 3.0, 10.0


class Pulse(NamedTuple):
    silent_seconds: dict[int, float]
    alive: set[int]
    """For a run that has ended, the ranks that lived to see it."""
    progress_age: float | None


class Liveness:
    """A listener. Without a launcher there are no heartbeats, and a step is every rank's sign of life."""

    def __init__(self, hang_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._hang_seconds = hang_seconds
        self._clock = clock
        self._ranks = 0
        self._heard_at: dict[int, float] = {}
        self._collectives: dict[int, int] = {}
        self._dead: set[int] = set()
        self._progressed_at: float | None = None
        self._ended_at: float | None = None

    def listen(self, event: Event) -> None:
        now = self._clock()
        match event:
            case events.Heartbeat():
                self._heard_at[event.rank] = now
                self._dead.discard(event.rank)
                # A long evaluation takes no steps, but its collectives go on.
                if event.collectives > self._collectives.get(event.rank, event.collectives):
                    self._progressed_at = now
                self._collectives[event.rank] = event.collectives
            case events.Training():
                self._ranks = len(event.hosts)
                self._dead.clear()
                self._all_took_part(now)
            case events.Steps() | events.Evaluated():
                self._all_took_part(now)
            case events.Crashed():
                self._dead.add(event.rank)
            case events.Incident(cause="crash" | "hang", rank=int(rank)):
                self._dead.add(rank)
            case events.Ended():
                self._ended_at = now

    def _all_took_part(self, now: float) -> None:
        self._heard_at.update(dict.fromkeys(range(self._ranks), now))
        self._progressed_at = now

    def pulse(self) -> Pulse:
        now = self._clock()
        patience = self._hang_seconds
        if self._collectives:
            patience = min(max(patience / 2, _FEWEST_MISSED), _MOST_MISSED)
        since = (now if self._ended_at is None else self._ended_at) - patience
        return Pulse(
            silent_seconds={rank: now - heard for rank, heard in self._heard_at.items()},
            alive={rank for rank, heard in self._heard_at.items() if heard >= since} - self._dead,
            progress_age=None if self._progressed_at is None else now - self._progressed_at,
        )
