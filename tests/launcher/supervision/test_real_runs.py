"""Real training through every kind of failure. A slowed rank keeps the run going until each one is caused."""

import os
import re
import urllib.request

import psutil
import pytest

from support import inference
from support.cluster import (
    INTERFACE,
    ROLLBACK,
    blamed,
    has_fired,
    hosts_named,
    processes_of,
    rank_process,
    undisturbed,
)
from support.common import (
    EVENKEEL,
    EXAMPLES,
    MPIRUN,
    brief,
    evenkeel,
    events_of,
    movielens,
    small_job,
    started,
    summary_of,
)
from support.monitoring import Inbox
from support.processes import finish, is_gone, program, running, wait_until, while_alive


@pytest.fixture
def reference(tmp_path_factory):
    return undisturbed(tmp_path_factory.getbasetemp())


def injected(*faults):
    return [word for fault in faults for word in ("--inject", fault)]


def scraped(run, name):
    address = re.search(r"127\.0\.0\.1:\d+", (run / "targets.json").read_text())[0]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}/metrics"
    ) as answer:
        return [float(value) for value in re.findall(rf"(?m)^{name}\{{.*\}} (\S+)$", answer.read().decode())]


def test_no_kill_or_freeze_changes_the_weights(tmp_path, reference):
    run = tmp_path / "run"
    faults = injected("crash@8:1", "slow@15:1", "slow@25:1", "slow@35:1")
    command = [
        "run",
        small_job(tmp_path),
        "-n",
        2,
        "--run-dir",
        run,
        "--set",
        "recovery.hang_seconds=5",
        *faults,
    ]

    with Inbox() as inbox, started(*command, "--set", f"alerts.webhook={inbox.url}") as launcher:
        while_alive(launcher, lambda: has_fired(run, "slow@15:1"))
        frozen = rank_process(run, 0)
        frozen.suspend()
        while_alive(launcher, lambda: has_fired(run, "slow@25:1"))
        assert is_gone(frozen)
        assert scraped(run, "evenkeel_restarts_total") == [2]
        assert scraped(run, "evenkeel_rank_up") == [1, 1]
        wait_until(lambda: "SIGKILL" in str(inbox.bodies) and "sent no heartbeat" in str(inbox.bodies))
        (mpirun,) = psutil.Process(launcher.pid).children()
        mpirun.kill()
        while_alive(launcher, lambda: has_fired(run, "slow@35:1"))
        launcher.kill()
    wait_until(lambda: not processes_of(run), seconds=20)
    assert blamed(run) == [("crash", 1, "restart"), ("hang", 0, "restart"), ("crash", None, "restart")]

    output = evenkeel(*command).stdout
    assert "Resuming from checkpoint" in output
    assert summary_of(run)["weights_sha256"] == reference["weights_sha256"]
    assert summary_of(run)["restarts"] == 3
    assert "rank 1 of 2" in (run / "logs/rank-1.log").read_text() and "rank 1 of 2" not in output


def test_a_wrong_rank_is_named_and_restarted_and_leaves_no_trace_in_the_weights(tmp_path, reference):
    run = tmp_path / "run"
    done = evenkeel("run", small_job(tmp_path), "-n", 2, "--run-dir", run, *injected("wrong-rank@27:1"))
    summary = summary_of(run)
    assert blamed(run) == [("hardware", 1, "restart")]
    (incident,) = summary["incidents"]
    assert incident["restored_step"] < 27 <= incident["step"]
    assert incident["evidence"] and all(done.stdout.count(line) == 1 for line in incident["evidence"])
    assert (summary["state"], summary["weights_sha256"]) == ("finished", reference["weights_sha256"])
    assert "The step is healthy in this process" in inference.command("replay", run, 1).out


def test_ranks_under_a_plain_mpirun_roll_back(tmp_path, reference):
    run, under = tmp_path / "run", [*MPIRUN, "-n", "2"]
    evenkeel(
        "rank", small_job(tmp_path), "--run-dir", run, *ROLLBACK, *injected("nan-gradient@27:1"), under=under
    )
    assert brief(summary_of(run)) == [(27, "transient", "rollback")]
    assert summary_of(run)["weights_sha256"] == reference["weights_sha256"]


def test_an_mpirun_of_another_mpi_is_refused_before_anything_is_written(tmp_path):
    mpich, run = program("mpirun.mpich"), tmp_path / "run"
    with running([mpich, "-n", 2, EVENKEEL, "rank", small_job(tmp_path), "--run-dir", run]) as mpirun:
        output = mpirun.communicate(timeout=120)[0]
    assert mpirun.returncode and "different MPIs" in output
    assert not run.exists()


def test_two_hosts_that_share_nothing_match_one(tmp_path):
    job, env = EXAMPLES / "movielens.yaml", os.environ | {"MOVIELENS": str(movielens())}
    options = [*ROLLBACK, "--set", f"data.cache={tmp_path}/own/cache"]
    evenkeel("run", job, "--run-dir", tmp_path / "one", *options, env=env)
    run = tmp_path / "own/two"
    with hosts_named(tmp_path / "net", "alpha", "beta") as hosts:
        hosts.hide("beta", tmp_path / "own")
        options += ["--set", f"cluster.ssh={hosts.serve_ssh('beta')}", *injected("nan-prediction@130:1")]
        evenkeel("run", job, "--run-dir", run, "-H", "alpha,beta", *options, under=hosts.on("alpha"), env=env)
        hosts.run("beta", f"test -d {tmp_path}/own/cache; test ! -e {run}")
    one, two = summary_of(tmp_path / "one"), summary_of(run)
    assert [(found["rank"], found["host"], found["action"]) for found in two["incidents"]] == [
        (1, "beta", "rollback")
    ]
    assert two["metrics"]["validation"]["logloss"] == pytest.approx(
        one["metrics"]["validation"]["logloss"], abs=1e-3
    )
    assert two["best"]["metrics"]["validation"]["auc"] > 0.78


def test_sharded_tables_come_through_a_nan_and_kills_on_hosts_that_share_nothing(tmp_path, reference):
    run, faults = tmp_path / "own/run", ["crash@14:1", "nan-prediction@28:1", "crash@43:0"]
    with hosts_named(tmp_path / "net", "alpha", "beta") as hosts:
        hosts.hide("beta", tmp_path / "own")
        settings = [f"cluster.ssh={hosts.agent}", f"cluster.interface={INTERFACE}", "train.tables=sharded"]
        options = [*ROLLBACK, *(f"--set={setting}" for setting in settings), *injected(*faults)]
        evenkeel(
            "run",
            small_job(tmp_path),
            "--run-dir",
            run,
            "-H",
            "alpha,beta",
            *options,
            under=hosts.on("alpha"),
        )
        hosts.run("beta", f"test ! -e {run}")
    assert blamed(run) == [("crash", 1, "restart"), ("transient", 1, "rollback"), ("crash", 0, "restart")]
    assert summary_of(run)["weights_sha256"] == reference["weights_sha256"]


@pytest.mark.parametrize("tables", ["replicated", "sharded"])
def test_a_host_that_is_cut_off_is_left_behind(tmp_path, reference, tables):
    run = tmp_path / "run"
    with hosts_named(tmp_path / "net", "alpha", "beta", "gamma") as hosts:
        settings = ["recovery.hang_seconds=5", f"cluster.ssh={hosts.agent}", f"cluster.interface={INTERFACE}"]
        settings.append(f"train.tables={tables}")
        command = [EVENKEEL, "run", small_job(tmp_path), "--run-dir", run, "-H", "alpha,beta,gamma"]
        command += [
            *(word for setting in settings for word in ("--set", setting)),
            *injected("slow@5:2", "slow@26:2"),
        ]
        with running([*hosts.on("alpha"), *command]) as launcher:
            while_alive(launcher, lambda: has_fired(run, "slow@26:2"))
            hosts.cut_off("beta")
            output = finish(launcher)
    assert "rank 2 (gamma) is a straggler" in output
    assert [event.hosts for event in events_of(run, "training")] == [
        ["alpha", "beta", "gamma"],
        ["alpha", "gamma"],
    ]
    assert [(found.cause, found.host) for found in events_of(run, "incident")] == [("hang", "beta")]
    # 4,800 rows make 37 steps of 128 and one of 64, on three ranks as on two.
    for window in events_of(run, "steps"):
        assert window.examples == sum(
            64 if step == 38 else 128 for step in range(window.first, window.last + 1)
        )
    # The same rows in the same steps give the same loss, up to rounding.
    logloss = summary_of(run)["metrics"]["validation"]["logloss"]
    assert logloss == pytest.approx(reference["metrics"]["validation"]["logloss"], abs=1e-5)
