"""What a rank is doing, shared between its training loop, its heartbeat thread and its signal handlers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class RankStatus:
    step: int = 0
    phase: str = "training"
    """The launcher allows each phase its own time, from `recovery.phase_seconds`, before it reports a hang."""
    stop_requested: bool = False
    rollbacks: int = 0

    def request_stop(self) -> None:
        """Ask all ranks to save and stop after the same step. A signal handler or another thread may call it."""
        self.stop_requested = True

    @contextmanager
    def in_phase(self, phase: str) -> Iterator[None]:
        outer, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = outer
