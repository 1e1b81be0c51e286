"""A real Slurm of two nodes, in namespaces of their own."""

import sys

import pytest

from support.cluster import has_fired, hosts_named, undisturbed
from support.common import EVENKEEL, ROOT, brief, evenkeel, events_of, small_job, summary_of
from support.processes import finish, running, wait_until, while_alive
from support.slurm import slurm, slurm_on


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with hosts_named(tmp_path_factory.mktemp("slurm"), "node1", "node2") as hosts, slurm_on(hosts) as under:
        yield under


def test_a_job_on_two_nodes_is_spread_evenly_and_survives_a_nan_and_a_requeue(
    cluster, tmp_path, tmp_path_factory
):
    options = {"partition": "short", "time": "30:00", "memory": "2G", "options": {"comment": 'a "b" #c $d'}}
    options |= {"nodes": 2, "gpus_per_node": 2}
    job, run = small_job(tmp_path, ranks=4, cluster={"slurm": options}), tmp_path / "it's 100% a run"
    command = [EVENKEEL, "submit", job, "--to", "slurm", "--run-dir", run, "--wait"]
    command += ["--inject", "nan-weight@8:3", "--inject", "slow@12:0"]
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
    hosts = ["node1", "node1", "node2", "node2"]
    assert [(event.step, event.hosts) for event in events_of(run, "training")] == [
        (0, hosts),
        (stopped["step"], hosts),
    ]
    assert has_fired(run, "nan-weight@8:3")
    assert [(found.step, found.cause, found.rank) for found in events_of(run, "incident")] == [
        (8, "corruption", 3)
    ]
    assert "Restarts=1" in slurm(cluster, "scontrol", "show", "job", number)
    log = (run / f"logs/slurm-{number}.log").read_text()
    assert log.count("starting 4 ranks") == 2
    assert log.count("TensorFlow cannot use the GPUs of node1, node2") == 2
    losses = [
        summary["metrics"]["validation"]["logloss"]
        for summary in (summary_of(run), undisturbed(tmp_path_factory.getbasetemp()))
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_the_demo_runs_in_an_allocation_of_one_task_with_many_cores(cluster, tmp_path):
    allocation = [*cluster, "salloc", "--ntasks=1", "--cpus-per-task=4"]
    evenkeel("demo", "--run-dir", tmp_path / "run", "--set", "train.max_steps=140", under=allocation)
    summary = summary_of(tmp_path / "run")
    assert (summary["state"], summary["ranks"], brief(summary)) == (
        "finished",
        2,
        [(130, "transient", "rollback")],
    )


def test_each_rank_under_srun_knows_its_place_before_mpi_starts(cluster):
    show = "from evenkeel.jobs.gpus import *; print(os.uname()[1], take_gpu(visible_gpus(), local_rank()))"
    srun = ["srun", "--nodes=2", "--ntasks-per-node=2", "--gpus-per-node=2", sys.executable, "-c", show]
    assert sorted(slurm(cluster, *srun).splitlines()) == ["node1 0", "node1 1", "node2 0", "node2 1"]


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


def test_a_secret_reaches_the_job_but_not_its_script_and_wait_exits_as_the_job_did(cluster, tmp_path):
    # The launcher refuses the missing data only after it has read the URL, and before TensorFlow is loaded.
    settings = {"options": {"export": "NONE"}, "setup": [f'echo "$SECRET_ALERTS_SLACK" > {tmp_path}/seen']}
    job, url = small_job(tmp_path, cluster={"slurm": settings}), "http://127.0.0.1:9/hush"
    command = ["submit", job, "--to", "slurm", "--run-dir", tmp_path / "run", "--wait"]
    command += ["--set", f"alerts.slack={url}", "--set", "data.train=missing.csv"]
    number = evenkeel(*command, under=cluster, status=2).stdout.strip()
    script = slurm(cluster, "scontrol", "write", "batch_script", number, "-")
    assert "alerts.slack=" in script and "hush" not in script
    assert (tmp_path / "seen").read_text() == f"{url}\n"
    assert "missing.csv does not exist" in (tmp_path / f"run/logs/slurm-{number}.log").read_text()


def test_a_second_job_for_a_run_folder_is_told_of_the_first(cluster, tmp_path):
    job = small_job(tmp_path, cluster={"slurm": {"options": {"hold": True}}})
    command = ["submit", job, "--to", "slurm", "--run-dir", tmp_path / "100% a run"]
    first, second = (evenkeel(*command, under=cluster) for _ in range(2))
    slurm(cluster, "scancel", first.stdout.strip(), second.stdout.strip())
    assert "same run folder" not in first.stderr
    assert f"same run folder is used by job {first.stdout.strip()}," in second.stderr
