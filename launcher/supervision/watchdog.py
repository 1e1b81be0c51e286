"""Tells from heartbeats that the ranks stand still, and which of them holds up the rest."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.journal.events import Heartbeat

# A longer gap between two looks means that the launcher itself was paused, and heard nothing meanwhile.
_LONGEST_GAP_SECONDS = 2.0
# Beats come each second, so nothing shorter can be told from a hiccup.
_LEAST_SECONDS = 3.0
# Loading a large library holds the interpreter, and with it the thread that beats.
_LOADING_PHASES, _LOADING_SECONDS = ("connecting", "preparing", "starting"), 60.0


@dataclass(frozen=True)
class Hang:
    ranks: list[int]
    """Those that hold up the rest. All of them, if none stands out."""
    phase: str
    seconds: float
    is_silent: bool


class Watchdog:
    def __init__(
        self, ranks: int, settings: RecoverySettings, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.beats: dict[int, Heartbeat] = {}
        """The last of each rank, with the last stack that it sent from where it is now."""
        self._ranks = range(ranks)
        self._hang_seconds = max(settings.hang_seconds, _LEAST_SECONDS)
        self._limits: dict[str, float] = settings.phase_seconds.model_dump()
        self._clock, self._looked_at = clock, clock()
        self._now = self._progressed_at = 0.0
        self._heard_at: dict[int, float] = {}
        self._has_stepped = False

    def hear(self, beat: Heartbeat) -> None:
        self._heard_at[beat.rank] = self._tick()
        before = self.beats.get(beat.rank)
        if before is None or _position(before) != _position(beat):
            self._progressed_at = self._now
        elif not beat.stack:
            beat = beat.model_copy(update={"stack": before.stack})
        self.beats[beat.rank] = beat

    def note_steps(self) -> None:
        """Until the first step is through, training is still compiling."""
        self._has_stepped, self._progressed_at = True, self._tick()

    def check(self) -> Hang | None:
        now = self._tick()
        return self._silence(now) or self._standstill(now - self._progressed_at)

    def _silence(self, now: float) -> Hang | None:
        silences = {rank: now - heard for rank, heard in self._heard_at.items()}
        overdue = [rank for rank, seconds in silences.items() if seconds > self._longest_silence(rank)]
        if not overdue:
            return None
        # Ranks that fell silent together sent their last beats up to a second apart.
        longest = max(silences[rank] for rank in overdue)
        silent = sorted(rank for rank, seconds in silences.items() if seconds > longest / 2)
        return Hang(silent, self._phase(overdue[0]), longest, is_silent=True)

    def _standstill(self, seconds: float) -> Hang | None:
        # Ranks wait for each other in collectives, so the one that has entered the fewest is waited for.
        entered = {rank: self.beats[rank].collectives if rank in self.beats else -1 for rank in self._ranks}
        fewest = min(entered.values())
        behind = [rank for rank in self._ranks if entered[rank] == fewest]
        phase = max(map(self._phase, behind), key=self._limit)
        return Hang(behind, phase, seconds, is_silent=False) if seconds > self._limit(phase) else None

    def _phase(self, rank: int) -> str:
        phase = self.beats[rank].phase if rank in self.beats else "connecting"
        if self._has_stepped:
            # All ranks took part in that step, whatever their last beats say.
            return "training" if phase in _LOADING_PHASES else phase
        return "starting" if phase == "training" else phase

    def _limit(self, phase: str) -> float:
        return self._limits.get(phase, self._hang_seconds)

    def _longest_silence(self, rank: int) -> float:
        phase = self._phase(rank)
        if phase == "connecting":
            return float("inf")
        return max(self._hang_seconds, _LOADING_SECONDS * (phase in _LOADING_PHASES))

    def _tick(self) -> float:
        looked_at, self._looked_at = self._looked_at, self._clock()
        self._now += min(self._looked_at - looked_at, _LONGEST_GAP_SECONDS)
        return self._now


def _position(beat: Heartbeat) -> tuple[int, str, int]:
    return beat.step, beat.phase, beat.collectives
