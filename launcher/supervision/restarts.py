"""Decides whether to restart the ranks, and after what backoff."""

from evenkeel.launcher.supervision.postmortem import Failure
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.settings import RecoverySettings

_MAX_BACKOFF_SECONDS = 60.0


class RestartPolicy:
    """Counts restarts since the last new checkpoint. The count is in memory, so a resume starts it from 0."""

    def __init__(self, settings: RecoverySettings, checkpoint: int) -> None:
        self._settings = settings
        self._checkpoint = checkpoint
        self._restarts = 0
        self._last_traceback: str | None = None

    def request_restart(self, failure: Failure, checkpoint: int, *, has_trained: bool) -> str | None:
        """Count a restart and return None, or return why there is none. `has_trained` covers the whole launch."""
        self._note_checkpoint(checkpoint)
        raised = failure.raised.message if failure.raised else None
        if self._settings.mode == "stop":
            return "recovery.mode is stop"
        if not has_trained and (raised or (failure.is_at_launch and not failure.may_have_passed)):
            return "training never began, so another start would fail the same way"
        if raised and raised == self._last_traceback:
            return "a restart met the same error"
        return self._spend_restart(raised)

    def request_hardware_restart(self, checkpoint: int) -> str | None:
        """Count a restart after a rank computed wrong numbers. The ranks' own count is lost if the disk is full."""
        self._note_checkpoint(checkpoint)
        return self._spend_restart(None)

    def _note_checkpoint(self, checkpoint: int) -> None:
        if checkpoint > self._checkpoint:
            self._checkpoint, self._restarts, self._last_traceback = checkpoint, 0, None

    def _spend_restart(self, raised: str | None) -> str | None:
        if self._restarts >= self._settings.max_restarts:
            if not self._restarts:
                return "recovery.max_restarts is 0"
            return f"{counted(self._restarts, 'restart')} led to no newer checkpoint (recovery.max_restarts)"
        self._restarts += 1
        self._last_traceback = raised
        return None

    @property
    def backoff_seconds(self) -> float:
        """The first restart is at once, and later ones wait 1, 2, 4 seconds and so on."""
        return min(2.0 ** min(self._restarts - 2, 10), _MAX_BACKOFF_SECONDS) if self._restarts > 1 else 0.0
