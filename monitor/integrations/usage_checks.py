"""Checks, in a script's first steps, that the guard really stands between the gradients and the update."""

from collections.abc import Iterator
from contextlib import contextmanager

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.integrations.keras_state import KerasState

# A script may sum the gradients of many steps into one update.
_STEPS_WITHOUT_AN_UPDATE = 256


class UsageChecks:
    def __init__(self, state: KerasState) -> None:
        self.is_proven = False
        self._state = state
        self._last_seen: tuple[int, int] | None = None
        self._idle_steps = 0

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Check that the user's function, called in the block, makes no update and no new variable."""
        state = self._state
        updates = int(state.optimizer.iterations)
        yield
        state.refuse_late_variables()
        if int(state.optimizer.iterations) != updates:
            raise InputError(
                "The function given to guard.step updates the weights, so the check would come too late. "
                "Return the gradients, and apply them after guard.step."
            )
        last_seen, self._last_seen = self._last_seen, (state.restores, updates)
        self.is_proven = last_seen is not None and last_seen[0] == state.restores and last_seen[1] < updates
        self._idle_steps += 1
        if not self.is_proven and self._idle_steps > _STEPS_WITHOUT_AN_UPDATE:
            self._refuse_idle_optimizer()

    def check_at_the_end(self, steps_done: int) -> None:
        if not steps_done:
            raise InputError(
                "No step went through the guard, so it guarded nothing. Call guard.step or guard.fit."
            )
        if not int(self._state.optimizer.iterations):
            self._refuse_idle_optimizer()

    def _refuse_idle_optimizer(self) -> None:
        raise InputError(
            f"The optimizer given to the guard has made no update in {self._idle_steps} steps. "
            "Give it the one that the script applies gradients with."
        )
