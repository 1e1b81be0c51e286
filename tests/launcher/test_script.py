"""`evenkeel run -- COMMAND` on a real mpirun, with scripts that need no TensorFlow."""

import signal

import pytest

from support.cluster import finish, while_alive
from support.common import evenkeel, events_of, started, summary_of

SHORT_LIMITS = ("--set", "recovery={hang_seconds: 1, phase_seconds: {connecting: 0.1, preparing: 0.1}}")

# It tells the launcher what a guard does, and trains nothing.
GUARD = """
import contextlib, os, sys, time
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.heartbeats import Position
from evenkeel.monitor.journal.launcher_link import report_to_launcher

@contextlib.contextmanager
def guard(number, name, steps):
    with report_to_launcher(lambda: Position(0, "training", 0)) as publish:
        publish(events.GuardEntered(number=number, name=name))
        publish(events.Training(step=0, last_step=steps, hosts=["here"]))
        yield
        publish(events.Evaluated.from_keras_logs(steps, 0, {"loss": 1 / steps}))
        publish(events.Ended(state="finished", exit_status=0, step=steps, weights_sha256=name))
"""


def launch(folder, source, *flags, status=0):
    (folder / "train.py").write_text(source)
    return evenkeel("run", *flags, "--", "python", "train.py", cwd=folder, status=status).stdout


def test_a_script_with_no_guard_has_no_time_limit_and_finishes_with_a_notice(tmp_path):
    source = r"import time; time.sleep(0.5); print('1/2\b\b\b\r2/2 \x1b[1mdone')"
    output = launch(tmp_path, source, "-n", 2, *SHORT_LIMITS)
    assert "[0] 2/2 done\n" in output and "[1] 2/2 done\n" in output
    run = tmp_path / "runs/train"
    summary = summary_of(run)
    assert (summary["state"], summary["guards"], summary["incidents"]) == ("finished", [], [])
    (notice,) = events_of(run, "notice")
    assert "ran unguarded" in notice.message and notice.message in output
    assert "again" in launch(tmp_path, "print('again')")


@pytest.mark.parametrize(
    ("ranks", "fault", "status", "message"),
    [
        (2, "raise KeyError('no\\nsuch')", 1, "exited with status 1 on rank 1: KeyError: 'no\\nsuch'"),
        (1, "print('bad flag', file=sys.stderr); sys.exit(2)", 2, "exited with status 2 on rank 0: bad flag"),
        (1, "os.kill(os.getpid(), 9)", 137, "rank 0 was killed by SIGKILL"),
    ],
)
def test_a_script_with_no_guard_fails_once_with_its_own_status(tmp_path, ranks, fault, status, message):
    source = f"""
import os, sys, time
if os.environ["OMPI_COMM_WORLD_RANK"] == "{ranks - 1}":
    print("started")
    {fault}
time.sleep(600)
"""
    output = launch(tmp_path, source, "-n", ranks, status=status)
    summary = summary_of(tmp_path / "runs/train")
    assert (summary["state"], summary["restarts"], output.count("started")) == ("failed", 0, 1)
    assert message in summary["message"] and message in output


def test_each_guard_is_reported_and_a_crash_in_the_second_restarts_the_script(tmp_path):
    source = """
with guard(1, "baseline", 20):
    pass
with guard(2, "candidate", 10):
    if not os.path.exists("crashed"):
        os.mkdir("crashed")
        os._exit(9)
"""
    launch(tmp_path, GUARD + source)
    summary = summary_of(tmp_path / "runs/train")
    assert [(one["name"], one["finished"], one["step"], one["metrics"]) for one in summary["guards"]] == [
        ("baseline", True, 20, {"train": {"loss": 0.05}}),
        ("candidate", True, 10, {"train": {"loss": 0.1}}),
    ]
    assert [(one["guard"], one["cause"], one["action"]) for one in summary["incidents"]] == [
        (2, "crash", "restart")
    ]
    assert (summary["state"], summary["weights_sha256"]) == ("finished", "candidate")


def test_a_failure_after_training_fails_the_run_and_keeps_the_guards_result(tmp_path):
    source = "with guard(1, 'model', 20):\n    pass\nraise OSError('model.save failed')"
    launch(tmp_path, GUARD + source, status=4)
    summary = summary_of(tmp_path / "runs/train")
    assert (
        "after training, the script exited with status 1 on rank 0: OSError: model.save" in summary["message"]
    )
    assert (summary["restarts"], summary["guards"][0]["finished"]) == (0, True)


@pytest.mark.long
def test_a_script_that_skips_its_guard_after_a_restart_has_not_finished(tmp_path):
    source = """
if not os.path.exists("crashed"):
    with guard(1, "model", 20):
        os.mkdir("crashed")
        os._exit(9)
"""
    launch(tmp_path, GUARD + source, "--set", "recovery.max_restarts=1", status=4)
    assert not summary_of(tmp_path / "runs/train")["guards"][0]["finished"]


@pytest.mark.long
def test_a_signal_stops_a_script_with_no_guard(tmp_path):
    (tmp_path / "train.py").write_text("import os, time; os.mkdir('running'); time.sleep(600)")
    with started("run", "--", "python", "train.py", cwd=tmp_path) as launcher:
        while_alive(launcher, (tmp_path / "running").exists)
        launcher.send_signal(signal.SIGTERM)
        finish(launcher, 75)
    assert summary_of(tmp_path / "runs/train")["state"] == "stopped"
