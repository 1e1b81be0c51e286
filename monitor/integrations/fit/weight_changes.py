"""Notices a callback that changes the weights between two epochs, since a rollback cannot make that change again."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.rank_status import RankStatus
from evenkeel.monitor.integrations.keras_state import KerasState


class WeightChanges:
    """The `controls` do not count, since they are set again for each step."""

    def __init__(self, state: KerasState, controls: Sequence[tf.Variable], status: RankStatus) -> None:
        self._state, self._controls, self._status = state, controls, status
        self._before: Array | None = None
        self._rollbacks_by_step: dict[int, int] = {}

    def before_callbacks(self) -> None:
        self._before = self._state.weight_norms(without=self._controls)

    def before_step(self, step: int) -> None:
        """Note whether the weights have changed since `before_callbacks`. To NaN is a fault, and no change to keep."""
        if self._before is None:
            return
        norms = self._state.weight_norms(without=self._controls)
        if (np.isfinite(norms) & (norms != self._before)).any():
            self._rollbacks_by_step[step] = self._status.rollbacks
        self._before = None

    def take_lost(self, step: int) -> bool:
        """Return, once, whether a step that is about to run again lacks the change that came before it."""
        is_lost = self._rollbacks_by_step.get(step, self._status.rollbacks) < self._status.rollbacks
        if is_lost:
            del self._rollbacks_by_step[step]
        return is_lost
