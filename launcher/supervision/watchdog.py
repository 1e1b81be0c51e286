"""Detects a hang from the ranks' heartbeats, and finds the ranks that the others wait for."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.journal.events import Heartbeat
from evenkeel.monitor.journal.heartbeats import LOADING_PHASES, OUTSIDE_GUARD

# A longer gap between two polls means that the launcher itself was paused, and received nothing meanwhile.
_MAX_POLL_GAP_SECONDS = 2.0
# Heartbeats come each second, so a shorter timeout would fire on jitter.
_MIN_TIMEOUT_SECONDS = 3.0
# Importing a large library holds the GIL, which stops the heartbeat thread.
_LOADING_SECONDS = 60.0
# The key of `recovery.phase_seconds` for phases that only a script has.
LIMIT_OF_PHASE = {OUTSIDE_GUARD: "connecting", "compiling": "starting"}


@dataclass(frozen=True)
class Hang:
    ranks: list[int]
    """The ranks that the others wait for, or all ranks if none stands out."""
    phase: str
    seconds: float
    is_silent: bool


class Watchdog:
    def __init__(
        self,
        ranks: int,
        settings: RecoverySettings,
        clock: Callable[[], float] = time.monotonic,
        *,
        is_script: bool = False,
    ) -> None:
        """A script has no time limit while all of its ranks are outside a guard."""
        self._is_script = is_script
        self.heartbeats: dict[int, Heartbeat] = {}
        """Each rank's last heartbeat, with the last stack that it sent from its present position."""
        self._ranks = range(ranks)
        self._hang_seconds = max(settings.hang_seconds, _MIN_TIMEOUT_SECONDS)
        self._limits: dict[str, float] = settings.phase_seconds.model_dump()
        self._clock, self._polled_at = clock, clock()
        self._now = self._progressed_at = 0.0
        self._heard_at: dict[int, float] = {}
        self._has_stepped = False

    def record_heartbeat(self, heartbeat: Heartbeat) -> None:
        self._heard_at[heartbeat.rank] = self._tick()
        before = self.heartbeats.get(heartbeat.rank)
        if before is None or _position(before) != _position(heartbeat):
            self._progressed_at = self._now
        elif not heartbeat.stack:
            heartbeat = heartbeat.model_copy(update={"stack": before.stack})
        self.heartbeats[heartbeat.rank] = heartbeat

    def record_steps(self) -> None:
        """Record that a step has finished. Until the first has, the ranks are still compiling."""
        self._has_stepped, self._progressed_at = True, self._tick()

    def record_new_guard(self) -> None:
        """Record that a script has entered a guard, whose first step has yet to be compiled."""
        self._has_stepped, self._progressed_at = False, self._tick()

    def check(self) -> Hang | None:
        now = self._tick()
        if all(self._phase(rank) == OUTSIDE_GUARD for rank in self._ranks):
            return None
        return self._find_silent_ranks(now) or self._find_stalled_ranks(now - self._progressed_at)

    def _find_silent_ranks(self, now: float) -> Hang | None:
        silences = {rank: now - heard for rank, heard in self._heard_at.items()}
        overdue = [rank for rank, seconds in silences.items() if seconds > self._heartbeat_timeout(rank)]
        if not overdue:
            return None
        # Ranks that fell silent together sent their last heartbeats up to a second apart.
        longest = max(silences[rank] for rank in overdue)
        silent = sorted(rank for rank, seconds in silences.items() if seconds > longest / 2)
        return Hang(silent, self._phase(overdue[0]), longest, is_silent=True)

    def _find_stalled_ranks(self, seconds: float) -> Hang | None:
        # Ranks wait for each other in collectives, so the one that has entered the fewest is waited for.
        inside = {rank: last for rank, last in self.heartbeats.items() if last.phase != OUTSIDE_GUARD}
        entered = {rank: inside[rank].collectives if rank in inside else -1 for rank in self._ranks}
        fewest = min(entered.values())
        behind = [rank for rank in self._ranks if entered[rank] == fewest]
        phase = max(map(self._phase, behind), key=self._limit)
        return Hang(behind, phase, seconds, is_silent=False) if seconds > self._limit(phase) else None

    def _phase(self, rank: int) -> str:
        unheard = OUTSIDE_GUARD if self._is_script else "connecting"
        phase = self.heartbeats[rank].phase if rank in self.heartbeats else unheard
        if self._has_stepped:
            # All ranks took part in that step, whatever their last heartbeats say.
            return "training" if phase in LOADING_PHASES else phase
        return "starting" if phase == "training" else phase

    def _limit(self, phase: str) -> float:
        return self._limits.get(LIMIT_OF_PHASE.get(phase, phase), self._hang_seconds)

    def _heartbeat_timeout(self, rank: int) -> float:
        phase = self._phase(rank)
        if phase in ("connecting", OUTSIDE_GUARD):
            return math.inf
        if self._is_script and phase in ("saving", "evaluating", "compiling"):
            # A script's libraries may hold the GIL throughout, as h5py does while it writes.
            return max(self._hang_seconds, self._limit(phase))
        return max(self._hang_seconds, _LOADING_SECONDS) if phase in LOADING_PHASES else self._hang_seconds

    def _tick(self) -> float:
        polled_at, self._polled_at = self._polled_at, self._clock()
        self._now += min(self._polled_at - polled_at, _MAX_POLL_GAP_SECONDS)
        return self._now


def _position(heartbeat: Heartbeat) -> tuple[int, str, int]:
    return heartbeat.step, heartbeat.phase, heartbeat.collectives
