"""`evenkeel run -- COMMAND` on a real mpirun, with scripts that need no TensorFlow."""

import re
import signal

import pytest

from evenkeel.jobs import gpus
from evenkeel.launcher.script import Script, ScriptSpec
from support.common import evenkeel, events_of, started, summary_of
from support.processes import finish, while_alive

LONG = pytest.mark.long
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


PRINT_GPUS = "#!/bin/sh\necho sees ${CUDA_VISIBLE_DEVICES-all} ${TF_FORCE_GPU_ALLOW_GROWTH-whole}\n"


@pytest.mark.parametrize(
    ("visible", "flags", "seen"),
    [
        ("5,GPU-b", (), ["5 whole", "GPU-b whole"]),
        pytest.param("5,7", ("--set", "cluster.mpirun=mpirun.mpich"), ["5 whole", "7 whole"], marks=LONG),
        pytest.param("5,7", (), ["5 true", "7 true", "5 true"], marks=LONG),
        pytest.param("5,7", (), ["5,7 whole"], marks=LONG),
        pytest.param("5,7", ("--set", "gpus=all"), ["5,7 whole", "5,7 whole"], marks=LONG),
        pytest.param("-1", (), ["-1 whole", "-1 whole"], marks=LONG),
    ],
)
def test_each_local_rank_gets_one_of_the_users_gpus(tmp_path, monkeypatch, visible, flags, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    (tmp_path / "show.sh").write_text(PRINT_GPUS)
    (tmp_path / "show.sh").chmod(0o755)
    evenkeel("run", "-n", len(seen), *flags, "--", "./show.sh", cwd=tmp_path)
    logs = [(tmp_path / f"runs/show/logs/rank-{rank}.log").read_text() for rank in range(len(seen))]
    assert [re.search("sees (?!GPU .* alone)(.*)", log)[1] for log in logs] == seen


PICKS = "tf.config.set_visible_devices(gpus[hvd.local_rank()], 'GPU')"


@pytest.mark.parametrize(
    ("command", "files", "sees_all"),
    [
        ("train.py", {"train.py": PICKS}, True),
        ("train.py", {"train.py": f"# {PICKS}\nhvd.rank()"}, False),
        ("train.py", {"train.py": "print(os.environ['OMPI_COMM_WORLD_LOCAL_RANK'])"}, False),
        ("train.py", {"train.py": "set_visible_devices(gpus[int(environ['MPI_LOCALRANKID'])])"}, True),
        ("train.py", {"train.py": "import train", "unused.py": PICKS}, False),
        ("train.py", {"train.py": "not Python ("}, False),
        ("src/train.py", {"src/train.py": "from tools.gpu import pin", "src/tools/gpu.py": PICKS}, True),
        ("-m app.train", {"app/train.py": "from . import gpu", "app/gpu.py": PICKS}, True),
    ],
)
def test_a_script_that_picks_its_gpu_by_local_rank_sees_them_all(
    tmp_path, monkeypatch, command, files, sees_all
):
    monkeypatch.chdir(tmp_path)
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    script = Script(["python", *command.split()], ScriptSpec(ranks=2), None)
    assert (gpus.__name__ not in script.rank_program()) == sees_all


@LONG
def test_the_ranks_know_their_launchers_lease(tmp_path):
    output = launch(tmp_path, "import os; print('under', os.environ['EVENKEEL_WRITER_LEASE'])", "-n", 1)
    assert f"under {(tmp_path / 'runs/train/lock').read_text().splitlines()[1]}\n" in output
