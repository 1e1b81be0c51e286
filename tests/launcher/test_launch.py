"""Real ranks under a real mpirun."""

import json
import signal

import pytest

from support.common import SMALL_LOG, brief, evenkeel, events_of, small_job, started, summary_of, train_here
from support.processes import wait_until

LONGER = "train.max_steps=400"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    # 4,737 training rows: each epoch ends in a batch of one row, which leaves the other ranks with none.
    columns = {name: values[:5921] for name, values in SMALL_LOG.columns().items()}
    return small_job(tmp_path_factory.mktemp("ranks"), columns)


@pytest.fixture(scope="module")
def undisturbed(job):
    evenkeel("run", job, "-n", 2, "--run-dir", job.parent / "undisturbed", "--set", LONGER)
    return summary_of(job.parent / "undisturbed")


@pytest.mark.long
def test_one_two_and_three_ranks_learn_alike_and_see_each_row_once(job, undisturbed, tmp_path):
    one = train_here(job, tmp_path / "one", LONGER)
    evenkeel("run", job, "-n", 3, "--run-dir", tmp_path / "three", "--set", LONGER)
    losses = [
        run["metrics"]["validation"]["logloss"] for run in (one, undisturbed, summary_of(tmp_path / "three"))
    ]
    assert max(losses) - min(losses) < 0.001
    assert sum(window.examples for window in events_of(tmp_path / "three", "steps")) == 10 * 4737 + 20 * 128


def test_faults_on_either_rank_and_a_kill_leave_the_undisturbed_weights(job, undisturbed, tmp_path):
    faults = {
        "nan-prediction@17:1": (17, 1, "predictions", "transient"),
        "nan-gradient@31:0": (31, 0, "gradients", "transient"),
        "inf-gradient@44:1": (44, 1, "gradients", "transient"),
        "nan-weight@58:1": (58, 1, "weights", "corruption"),
        "drift@72:0": (72, 0, "weights", "corruption"),
        "drift@390:1": (390, 1, "weights", "corruption"),
    }
    command = ["run", job, "-n", 2, "--run-dir", tmp_path, "--set", LONGER, "--set", "recovery.mode=rollback"]
    command += [word for fault in [*faults, "slow@100:0"] for word in ("--inject", fault)]
    with started(*command) as launcher:
        # The slow rank holds the run up, so that the kill comes in its middle.
        wait_until(
            lambda: (
                (tmp_path / "injected.json").exists() and "slow" in (tmp_path / "injected.json").read_text()
            )
        )
        launcher.send_signal(signal.SIGKILL)
    assert json.loads(evenkeel("status", tmp_path, "--json").stdout)["state"] == "failed"

    assert "Resuming from checkpoint" in evenkeel(*command).stdout
    summary = summary_of(tmp_path)
    assert [(i["step"], i["rank"], i["tensor"], i["cause"]) for i in summary["incidents"]] == list(
        faults.values()
    )
    assert summary["rollbacks"] == len(faults)
    assert summary["weights_sha256"] == undisturbed["weights_sha256"]
    assert json.loads(evenkeel("status", tmp_path, "--json").stdout) == summary


def test_a_finished_run_is_left_alone_and_another_model_is_refused(job, undisturbed):
    run = job.parent / "undisturbed"
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != "lock"}
    assert " finished on 20" in evenkeel("run", job, "--run-dir", run, "--set", LONGER).stdout
    refusal = evenkeel("run", job, "--run-dir", run, "--set", "model.layers=[32, 8]", status=2).stderr
    assert "model.layers was [16, 8], and is now [32, 8]" in refusal
    assert {path: path.read_bytes() for path in before} == before
    assert brief(undisturbed) == []
