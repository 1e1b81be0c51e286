"""Whether another start is worth trying, and after what pause."""

from evenkeel.launcher.supervision.postmortem import Failure
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.settings import RecoverySettings

_LONGEST_PAUSE_SECONDS = 60.0


class RestartPolicy:
    """The budget is the launcher's own, so a stop and a resume never spend it."""

    def __init__(self, settings: RecoverySettings, checkpoint: int) -> None:
        self._settings = settings
        self._checkpoint = checkpoint
        self._spent = 0
        self._last_raised: str | None = None

    def refusal(self, failure: Failure, checkpoint: int, *, has_trained: bool) -> str | None:
        """Why there is no restart, or None, which spends one. `has_trained` is about the whole launch."""
        if checkpoint > self._checkpoint:
            self._checkpoint, self._spent, self._last_raised = checkpoint, 0, None
        raised = failure.raised.message if failure.raised else None
        if self._settings.mode == "stop":
            return "recovery.mode is stop"
        if not has_trained and (raised or failure.is_at_launch):
            return "training never began, so another start would fail alike"
        if raised and raised == self._last_raised:
            return "a restart met the same error"
        if self._spent >= self._settings.max_restarts:
            if not self._spent:
                return "recovery.max_restarts is 0"
            return f"{counted(self._spent, 'restart')} led to no newer checkpoint (recovery.max_restarts)"
        self._spent += 1
        self._last_raised = raised
        return None

    @property
    def pause_seconds(self) -> float:
        """None before the first restart, then 1, 2, 4 and so on."""
        return min(2.0 ** min(self._spent - 2, 10), _LONGEST_PAUSE_SECONDS) if self._spent > 1 else 0.0
