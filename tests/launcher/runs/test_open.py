"""A script's run opens alike under `evenkeel run` and under a plain mpirun, and as a job's run does."""

import io
import subprocess
import sys

import pytest

from evenkeel.launcher.console.progress import Terminal
from evenkeel.monitor.common.errors import EXIT_STATUS, InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import MonitorSettings
from evenkeel.monitor.journal.events import Ended, Training
from evenkeel.monitor.journal.reader import read_snapshot
from evenkeel.monitor.open_run import RunOpener, is_complete, read_exit_status
from evenkeel.monitor.recovery.state import RecoveryState
from support.common import EVENKEEL, MPIRUN, events_of, small_job, summary_of
from support.daily import refusal
from support.stand_in import window

SCRIPT = """
import sys
steps, leave_after = eval(sys.argv[1]), int(sys.argv[2])
import keras, tensorflow as tf
from evenkeel.monitor import ModelGuard
model, optimizer = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), keras.optimizers.SGD()
def forward_backward(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((outputs := model(x)) ** 2)
    return loss, outputs, tape.gradient(loss, model.trainable_variables)
with ModelGuard(model, optimizer, steps=steps) as guard:
    while guard.next_step <= leave_after:
        if step := guard.step(forward_backward, tf.ones((4, 2))):
            optimizer.apply(step.gradients, model.trainable_variables)
with open("saved.txt", "a") as saved:
    print(int(optimizer.iterations), model.get_weights()[0].tolist(), file=saved)
"""
LAUNCHERS = {
    "evenkeel": [EVENKEEL, "run", "--", "python"],
    "mpirun": [*MPIRUN, "-n", "1", sys.executable],
}


def run_script(folder, launcher, steps, leave_after, status=0):
    (folder / "tiny.py").write_text(SCRIPT)
    command = [*LAUNCHERS[launcher], "tiny.py", str(steps), str(leave_after)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def read_files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != "lock"}


def open_script(path):
    settings = MonitorSettings(metrics={"last_scrape_seconds": 0, "tensorboard": False})
    return RunOpener(RunFolder(path), settings, Terminal(io.StringIO()), 1).open()


def record_run(path, *, steps, step, state="finished"):
    with open_script(path) as journal:
        journal.publish(Training(step=0, last_step=steps, hosts=["here"]))
        if step:
            journal.publish(window(step, 1))
        journal.publish(Ended(state=state, exit_status=EXIT_STATUS[state], step=step))


@pytest.mark.long
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_finished_script_gets_its_weights_back_and_trains_on_only_if_its_steps_are_raised(
    tmp_path, launcher
):
    run = tmp_path / "runs/tiny"
    run_script(tmp_path, launcher, 5, 3)
    if launcher == "evenkeel":
        assert "NameError" in run_script(tmp_path, launcher, "misspelt", 3, status=1)
    assert "Its weights are restored" in run_script(tmp_path, launcher, 5, 3)
    assert (summary_of(run)["state"], summary_of(run)["step"]) == ("finished", 3)
    run_script(tmp_path, launcher, 6, 6)
    assert (summary_of(run)["state"], summary_of(run)["step"]) == ("finished", 6)
    first, again, longer = (tmp_path / "saved.txt").read_text().splitlines()
    assert first == again and (first[0], longer[0]) == ("3", "6")


@pytest.mark.parametrize(
    ("state", "steps", "step", "steps_now", "goes_on"),
    [
        ("finished", 10, 10, 11, True),
        ("finished", 10, 10, 10, False),
        ("finished", 10, 10, 5, False),
        ("finished", None, 10, None, False),
        ("finished", None, 10, 11, True),
        ("finished", 10, 4, 10, False),
        ("finished", 10, 4, 11, True),
        ("rejected", 10, 10, 10, False),
        ("rejected", 10, 10, 11, True),
        ("stopped", 10, 4, 10, True),
        ("stopped", None, 4, None, True),
    ],
)
def test_a_run_is_complete_unless_it_is_unfinished_or_longer(
    tmp_path, state, steps, step, steps_now, goes_on
):
    record_run(tmp_path, steps=steps, step=step, state=state)
    assert is_complete(read_snapshot(RunFolder(tmp_path)).state, steps_now) != goes_on
    assert read_exit_status(RunFolder(tmp_path)) == EXIT_STATUS[state]


def test_a_finished_script_is_opened_again(tmp_path):
    record_run(tmp_path, steps=10, step=10)
    with open_script(tmp_path) as journal:
        assert journal is not None and journal.state.ending is None


def test_a_diverged_script_resumes_with_full_budgets(tmp_path):
    record_run(tmp_path, steps=10, step=4, state="diverged")
    RecoveryState(rollbacks_spent=3, retries_spent=2).save(tmp_path / "recovery.json")
    with open_script(tmp_path):
        assert RecoveryState.load(tmp_path / "recovery.json") == RecoveryState()


def test_a_script_that_diverged_before_its_first_step_starts_afresh(tmp_path):
    record_run(tmp_path, steps=10, step=0, state="diverged")
    (tmp_path / "checkpoints/step-00000000").mkdir(parents=True)
    (tmp_path / "notes.txt").touch()
    with open_script(tmp_path):
        assert not (tmp_path / "checkpoints").exists() and not events_of(tmp_path, "ended")
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("name", ["history.json", "events.jsonl", "summary.json"])
def test_a_script_does_not_overwrite_a_users_file(tmp_path, name):
    (tmp_path / name).write_text('{"format": "mine"}\n')
    with pytest.raises(InputError, match=f"would overwrite .*{name}"), open_script(tmp_path):
        pass
    assert read_files(tmp_path) == {tmp_path / name: b'{"format": "mine"}\n'}


def test_jobs_and_scripts_refuse_each_others_runs(tmp_path):
    record_run(tmp_path / "run", steps=10, step=10)
    assert "holds the run of a script" in refusal(small_job(tmp_path), tmp_path / "run")
    (tmp_path / "run/identity.json").touch()
    with pytest.raises(InputError, match="holds the run of a job file"), open_script(tmp_path / "run"):
        pass
