"""A real Slurm of one node, in a namespace of its own."""

import pytest

from support.cluster import (
    finish,
    has_fired,
    hosts_named,
    one_node_slurm,
    running,
    slurm,
    undisturbed,
    while_alive,
)
from support.common import EVENKEEL, ROOT, evenkeel, events_of, small_job, summary_of, wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with hosts_named(tmp_path_factory.mktemp("slurm"), "node1") as hosts, one_node_slurm(hosts) as under:
        yield under


def test_a_job_that_is_warned_saves_queues_again_and_finishes(cluster, tmp_path, tmp_path_factory):
    options = {"partition": "short", "time": "30:00", "memory": "2G", "options": {"comment": 'a "b" #c $d'}}
    job, run = small_job(tmp_path, ranks=2, cluster={"slurm": options}), tmp_path / "it's 100% a run"
    command = [EVENKEEL, "submit", job, "--to", "slurm", "--run-dir", run, "--inject", "slow@12:0", "--wait"]
    with running([*cluster, *command]) as submit:
        number = submit.stdout.readline().strip()
        while_alive(submit, lambda: has_fired(run, "slow@12:0"))
        shown = slurm(cluster, "scontrol", "show", "job", number)
        assert all(
            part in shown for part in ("TimeLimit=00:30:00", "MinMemoryNode=2G", 'Comment=a "b" #c $d')
        )
        # The signal that --signal=B:USR1 sends before the time limit, without the minutes of waiting.
        slurm(cluster, "scancel", "--batch", "--signal=USR1", number)
        while_alive(submit, lambda: "PENDING" in slurm(cluster, "squeue", "-h", "-j", number, "-o", "%T"))
        stopped = summary_of(run)
        slurm(cluster, "scontrol", "update", f"JobId={number}", "StartTime=now+2")
        assert "finished at step 60" in finish(submit)
    assert stopped["state"] == "stopped" and 12 <= stopped["step"] < 60
    assert [event.step for event in events_of(run, "training")] == [0, stopped["step"]]
    assert "Restarts=1" in slurm(cluster, "scontrol", "show", "job", number)
    assert (run / f"logs/slurm-{number}.log").read_text().count("starting 2 ranks") == 2
    assert summary_of(run)["weights_sha256"] == undisturbed(tmp_path_factory.getbasetemp())["weights_sha256"]


def test_ranks_under_srun_train_and_heed_evenkeel_stop(cluster, tmp_path):
    if "pmix" not in slurm(cluster, "sh", "-c", "srun --mpi=list 2>/dev/null"):
        pytest.skip("Slurm cannot load PMIx; on Debian it needs libpmix-dev")
    run, path = tmp_path / "run", f"PATH={EVENKEEL.rpartition('/')[0]}:/usr/bin:/bin"
    script = [
        ROOT / "deploy/slurm/srun.sbatch",
        small_job(tmp_path),
        "--run-dir",
        run,
        "--inject",
        "slow@5:1",
    ]
    number = slurm(
        cluster, "env", path, "sbatch", "--parsable", "--time=10", "-o", tmp_path / "log", *script
    ).strip()
    wait_until(lambda: has_fired(run, "slow@5:1") or not slurm(cluster, "squeue", "-h", "-j", number))
    assert has_fired(run, "slow@5:1"), (tmp_path / "log").read_text()
    evenkeel("stop", run)
    assert (summary_of(run)["state"], summary_of(run)["ranks"]) == ("stopped", 2)


def test_slurms_refusal_is_passed_on(cluster, tmp_path):
    job = small_job(tmp_path, cluster={"slurm": {"partition": "nowhere"}})
    output = evenkeel(
        "submit", job, "--to", "slurm", "--run-dir", tmp_path / "run", under=cluster, status=2
    ).stderr
    assert "sbatch refused the job" in output and "nowhere" in output
