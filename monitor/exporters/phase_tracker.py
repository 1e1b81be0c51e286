"""Records in the journal what the ranks do while no step finishes, so that every reader knows it."""

import time
from collections.abc import Callable

from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.exporters.liveness import heartbeat_timeout
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Event, PhaseChanged
from evenkeel.monitor.journal.heartbeats import LOADING_PHASES, Position
from evenkeel.monitor.journal.reader import KEEPALIVE_SECONDS
from evenkeel.monitor.journal.writer import Journal

CHECK_SECONDS = 0.5
# Windows of steps and heartbeats both come about once a second. Shorter work is not worth an event.
_QUIET_SECONDS = 2.0
_STEPS_BEFORE_A_STALL = 3
_MAX_CHECK_GAP_SECONDS = 3.0
# The phases of a rank in which steps are not expected, in the order in which they take precedence.
_PHASES_WITHOUT_STEPS: dict[str, events.Phase] = {
    "recovering": "diagnosing",
    "evaluating": "evaluating",
    "saving": "saving",
    "compiling": "compiling",
}


class PhaseTracker:
    """`listen` is a journal listener, and a thread calls `check` every `CHECK_SECONDS`.

    It only reports. Whether a stall is a hang, after which the ranks restart, is for the launcher to decide.
    """

    def __init__(
        self, journal: Journal, settings: RecoverySettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._journal, self._settings, self._clock = journal, settings, clock
        self._positions: dict[int, Position] = {}
        self._heard_at: dict[int, float] = {}
        self._stepped_at = self._progressed_at = self._written_at = self._checked_at = clock()

    def listen(self, event: Event) -> None:
        now = self._clock()
        if isinstance(event, events.Heartbeat):
            self._heard_at[event.rank] = now
            self._record(event.rank, Position(event.step, event.phase, event.collectives))
            return
        self._written_at = now
        if isinstance(event, events.Steps | events.Evaluated | events.Incident | events.Training):
            self._stepped_at = self._progressed_at = now
        if isinstance(event, events.Training):
            # A restart may have left fewer ranks.
            self._positions, self._heard_at = {}, {}

    def check(self) -> None:
        """Publish the phase if it has changed, or if the journal would otherwise fall silent."""
        journal = self._journal
        with journal.lock:
            if journal.state.ending:
                return
            self._discount_own_pause()
            if journal.own_position:
                self._record(0, journal.own_position())
            known = journal.state.phase
            found = self._find_phase() or known
            if (found.name, found.ranks) != (known.name, known.ranks):
                journal.publish(found)
            elif self._clock() - self._written_at >= KEEPALIVE_SECONDS:
                journal.publish(known.model_copy(update={"time": time.time()}))

    def _discount_own_pause(self) -> None:
        """A process that was suspended has heard nothing meanwhile, which says nothing about the ranks."""
        checked_at, now = self._checked_at, self._clock()
        self._checked_at = now
        if (pause := now - checked_at) > _MAX_CHECK_GAP_SECONDS:
            self._heard_at = {rank: min(heard_at + pause, now) for rank, heard_at in self._heard_at.items()}
            self._progressed_at = min(self._progressed_at + pause, now)

    def _record(self, rank: int, position: Position) -> None:
        if self._positions.get(rank) != position:
            self._positions[rank], self._progressed_at = position, self._clock()

    def _find_phase(self) -> PhaseChanged | None:
        """Return the phase that the ranks' positions show, or None if the journal's own events tell it."""
        state, now, settings = self._journal.state, self._clock(), self._settings
        if state.phase.name in ("restarting", "script") or now - self._stepped_at < _QUIET_SECONDS:
            return None
        phases = {position.phase for position in self._positions.values()}
        since, idle_seconds = time.time() - (now - self._stepped_at), now - self._progressed_at
        if state.phase.name == "starting" and "recovering" not in phases:
            return None
        is_script = state.engine == events.SCRIPT_ENGINE
        if phases.intersection(LOADING_PHASES) and not is_script:
            return PhaseChanged(name="restarting", since=since)
        work = next((phase for phase in _PHASES_WITHOUT_STEPS if phase in phases), None)
        # A script's libraries may hold the interpreter, and with it the heartbeats, for as long as they work.
        if work and is_script and work != "recovering":
            return PhaseChanged(name=_PHASES_WITHOUT_STEPS[work], since=since)
        timeout = heartbeat_timeout(settings.hang_seconds)
        if silent := sorted(rank for rank, heard_at in self._heard_at.items() if now - heard_at > timeout):
            last_heard_at = min(self._heard_at.values())
            return self._describe_stall(silent, now - last_heard_at, settings.hang_seconds)
        if work and idle_seconds > settings.hang_seconds:
            limit = settings.phase_seconds.model_dump().get(work, settings.hang_seconds)
            return self._describe_stall(self._find_ranks_behind(), idle_seconds, limit)
        if work:
            return PhaseChanged(name=_PHASES_WITHOUT_STEPS[work], since=since)
        if idle_seconds > max(timeout, _STEPS_BEFORE_A_STALL * (state.seconds_per_step or 0)):
            return self._describe_stall(self._find_ranks_behind(), idle_seconds, settings.hang_seconds)
        return PhaseChanged(name="training", since=since)

    def _find_ranks_behind(self) -> list[int]:
        fewest = min((position.collectives for position in self._positions.values()), default=0)
        return sorted(rank for rank, position in self._positions.items() if position.collectives == fewest)

    def _describe_stall(self, ranks: list[int], seconds: float, limit: float) -> PhaseChanged:
        return PhaseChanged(
            name="stalled",
            since=time.time() - seconds,
            ranks=ranks if len(ranks) < len(self._positions) else [],
            restart_seconds=limit if self._heard_at else None,
        )
