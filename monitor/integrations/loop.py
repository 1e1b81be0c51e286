"""The stage behind `guard.step`: a loop of the script's own, which brings its batches and applies the gradients."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.integrations.batches import Batch, ReplayableBatch
from evenkeel.monitor.integrations.keras_api import trainable_variables
from evenkeel.monitor.integrations.keras_state import KerasState
from evenkeel.monitor.integrations.optimizers import (
    build_optimizer,
    other_optimizers_of,
    refuse_unsupported_optimizer,
)
from evenkeel.monitor.integrations.stage import Session, Stage
from evenkeel.monitor.integrations.step_functions import ForwardBackward, ScriptStep
from evenkeel.monitor.integrations.usage_checks import UsageChecks


class GuardedLoop:
    """Making one is collective, and resumes the stage."""

    def __init__(self, session: Session, optimizers: Sequence[Any]) -> None:
        variables = trainable_variables(session.models)
        if not variables:
            raise InputError(
                "The model has no weights yet. Build it, or call it once, before you make the guard."
            )
        if not optimizers:
            raise InputError("The guard needs the optimizer. Pass it, or compile the model first.")
        for optimizer in optimizers:
            refuse_unsupported_optimizer(optimizer)
            build_optimizer(optimizer, variables)
        self._session, self._record = session, session.log.begin("loop", session.steps)
        self.is_certain = self._record.kind is not None
        """False in a folder of release 0.2.0, whose checkpoints may as well be those of a `fit`."""
        others = other_optimizers_of(variables, optimizers) if self._record.has_all_optimizers else []
        session.rates.begin_stage()
        state = KerasState(session.models, [*optimizers, *others], session.rates, session.comm)
        steps = max(0, (session.steps or 0) - session.log.offset) or None
        self._stage = Stage(session, state, steps=steps, is_adversarial=len(optimizers) > 1)
        self._usage_checks = UsageChecks(state, session.notify)
        self._functions: dict[Any, ScriptStep] = {}
        self.calls = 0
        self._stage.start()

    def end_step(self) -> None:
        """End the last step, which the script has applied by the time that it calls the guard again."""
        self._stage.end_step()

    def step(self, function: ForwardBackward, batch: Batch) -> ReplayableBatch | None:
        """Check a batch. Return its step, or None if the weights were rolled back or the stage had finished."""
        session, stage, checks = self._session, self._stage, self._usage_checks
        self.calls += 1
        if stage.is_restored:
            self._refuse_longer_loop()
            return None
        stage.end_step()
        is_new, rollbacks = function not in self._functions, session.status.rollbacks
        measured = self._add_function(function) if is_new else self._functions[function]
        with session.in_phase("compiling") if is_new and measured.is_compiled else nullcontext():
            while session.status.rollbacks == rollbacks:
                if not checks.is_proven:
                    checks.before_run()
                if step := stage.attempt(
                    measured, batch, on_measured=None if checks.is_proven else checks.after_run
                ):
                    return step
        return None

    def finish(self) -> None:
        session, stage = self._session, self._stage
        stage.end_step()
        stage.wait_for_ranks()
        if not stage.is_restored:
            stage.check_trained()
            self._usage_checks.check_at_the_end()
            while not stage.guard.finish():
                pass
            planned = max(session.steps or 0, session.steps_done)
            session.log.finish(kind="loop", steps=stage.guard.step - 1, calls=self.calls, planned=planned)
        stage.close()

    def abandon(self) -> None:
        """Give the stage up before its first step, so that `fit` can take it over."""
        self._stage.guard.close()
        self._session.stage = None

    def _add_function(self, function: ForwardBackward) -> ScriptStep:
        if not isinstance(function, tf.types.experimental.PolymorphicFunction):
            # A script may make a new closure for each step.
            self._functions = {key: own for key, own in self._functions.items() if own.is_compiled}
        state = self._stage.state
        self._functions[function] = ScriptStep(function, state.models, state.optimizers, self._session.rates)
        return self._functions[function]

    def _refuse_longer_loop(self) -> None:
        if self.calls > max(self._record.calls, self._record.steps):
            raise InputError(
                f"{self._session.log.folder.path} finished at step {self._session.steps_done}, and the loop now goes "
                "on beyond that. To train on, give ModelGuard a larger `steps`. Otherwise use another run folder."
            )
