"""Checks, in a loop's first steps, that the guard really stands between the gradients and the update."""

from collections.abc import Callable

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.integrations.keras_api import trainable_variables
from evenkeel.monitor.integrations.keras_state import KerasState
from evenkeel.monitor.integrations.measured_function import Measurement
from evenkeel.monitor.integrations.optimizers import count_updates, other_optimizers_of, scales_loss

# A script may sum the gradients of many steps into one update.
_STEPS_WITHOUT_AN_UPDATE = 256


class UsageChecks:
    def __init__(self, state: KerasState, notify: Callable[[str], None]) -> None:
        self.is_proven = False
        self._state, self._notify = state, notify
        self._last_seen: tuple[int, int] | None = None
        self._updates = self._idle_steps = 0

    def before_run(self) -> None:
        self._updates = self._count_updates()

    def after_run(self, measurement: Measurement) -> None:
        """Check that the user's function has made no update and no new variable."""
        state, updates = self._state, self._updates
        state.refuse_late_variables()
        if self._count_updates() != updates:
            raise InputError(
                "The function given to guard.step updates the weights, so the check would come too late. "
                "Return the gradients, and apply them after guard.step."
            )
        last_seen, self._last_seen = self._last_seen, (state.restores, updates)
        self.is_proven = last_seen is not None and last_seen[0] == state.restores and last_seen[1] < updates
        self._idle_steps += 1
        if self.is_proven:
            self._mention_other_optimizers()
        elif self._idle_steps > _STEPS_WITHOUT_AN_UPDATE:
            self._refuse_idle_optimizer()

    def check_at_the_end(self) -> None:
        # Loss scaling may skip all of a few steps.
        if not self._count_updates() and not any(map(scales_loss, self._state.optimizers)):
            self._refuse_idle_optimizer()

    def _count_updates(self) -> int:
        return sum(map(count_updates, self._state.optimizers))

    def _mention_other_optimizers(self) -> None:
        for other in other_optimizers_of(trainable_variables(self._state.models), self._state.optimizers):
            self._notify(
                f"Another optimizer, of type {type(other).__name__}, also updates the model. The guard neither "
                "restores it nor cuts its learning rate. Pass all of them: ModelGuard(model, [first, second])."
            )

    def _refuse_idle_optimizer(self) -> None:
        raise InputError(
            f"The optimizer given to the guard has made no update in {self._idle_steps} steps. "
            "Give it the one that the script applies gradients with."
        )
