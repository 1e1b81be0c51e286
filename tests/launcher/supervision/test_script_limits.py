"""The time limits of a script, with a fake clock."""

import pytest

from evenkeel.launcher.supervision.attempt import AttemptResult
from evenkeel.launcher.supervision.postmortem import diagnose_failure
from evenkeel.launcher.supervision.watchdog import Watchdog
from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.journal.events import Heartbeat
from evenkeel.monitor.journal.heartbeats import OUTSIDE_GUARD
from evenkeel.monitor.journal.launcher_link import find_library_phase

LIMITS = {"connecting": 50, "starting": 60, "evaluating": 70, "saving": 80}
OUTSIDE, WAITING = (OUTSIDE_GUARD, 0), ("training", 41)


def wait_for_hang(*positions, is_silent=False, is_new_guard=False):
    """Return the seconds until a hang is found and its summary, or None if there is none in 300 s."""
    now = 0
    settings = RecoverySettings(hang_seconds=10, phase_seconds=LIMITS)
    watchdog = Watchdog(len(positions), settings, lambda: now, is_script=True)
    watchdog.record_steps()
    if is_new_guard:
        watchdog.record_new_guard()
    for now in range(300):
        for rank, position in enumerate(positions):
            if position and not (is_silent and rank == 0 and now):
                phase, calls = position
                watchdog.record_heartbeat(Heartbeat(rank=rank, step=5, phase=phase, collectives=calls))
        if hang := watchdog.check():
            result = AttemptResult(hang=hang, heartbeats=watchdog.heartbeats)
            return now - 1, diagnose_failure(result, len(positions)).summary
    return None


@pytest.mark.parametrize("positions", [(None, None), (OUTSIDE, OUTSIDE), (OUTSIDE, None)])
@pytest.mark.parametrize("is_silent", [False, True])
def test_outside_a_guard_there_is_no_limit(positions, is_silent):
    assert wait_for_hang(*positions, is_silent=is_silent) is None


@pytest.mark.parametrize("late", [None, OUTSIDE])
def test_a_rank_that_never_enters_the_guard_is_named(late):
    seconds, summary = wait_for_hang(("starting", 0), late)
    assert seconds == 50 and summary.startswith("rank 1 did not enter the guard")


@pytest.mark.parametrize(
    ("phase", "limit"), [("training", 10), ("compiling", 60), ("evaluating", 70), ("saving", 80)]
)
@pytest.mark.parametrize("is_silent", [False, True])
def test_each_phase_has_its_own_limit_even_if_it_holds_the_interpreter(phase, limit, is_silent):
    seconds, summary = wait_for_hang((phase, 40), WAITING, is_silent=is_silent)
    assert seconds == limit and summary.startswith("rank 0 ")


def test_the_first_step_of_a_later_guard_may_take_as_long_as_a_start():
    assert wait_for_hang(WAITING, is_new_guard=True)[0] == 60


def test_evaluating_and_saving_through_keras_are_recognised(tmp_path):
    import keras
    import numpy as np

    seen = []

    class Layer(keras.layers.Identity):
        def save_own_variables(self, store):
            seen.append(find_library_phase())

    def look(*_):
        seen.append(find_library_phase())

    def evaluate():
        """A function of the user's with such a name may well be the one that trains."""
        callback = keras.callbacks.LambdaCallback(on_test_begin=look, on_train_begin=look)
        model.fit(x, x, validation_data=(x, x), callbacks=[callback], verbose=0)

    x = np.ones((2, 1), "float32")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), Layer()])
    model.compile("sgd", "mse", run_eagerly=True)
    evaluate()
    model.save_weights(tmp_path / "model.weights.h5")
    assert seen == [None, "evaluating", "saving"]
