"""Batch scripts, and waiting for a Slurm job, with stand-ins for Slurm's clients."""

import re
import shlex
import shutil
import signal
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.cluster import ClusterSpec, SlurmSpec
from evenkeel.launcher.cluster import slurm
from evenkeel.launcher.cluster.hosts import Host
from evenkeel.launcher.cluster.placement import Placement
from evenkeel.launcher.cluster.secret_urls import hide_in_flags
from evenkeel.launcher.console.progress import Terminal
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.journal.events import Ended
from support.cluster import stand_in_for, submission
from support.common import ROOT, evenkeel, small_job
from support.processes import finish, running, wait_until


@pytest.mark.parametrize(
    ("sent", "saves", "status", "queues"),
    [
        (signal.SIGUSR1, True, 75, True),
        (signal.SIGUSR1, False, 75, False),
        (signal.SIGUSR1, True, 0, False),
        (signal.SIGTERM, True, 75, False),
    ],
)
def test_the_script_queues_again_only_after_a_warning_and_a_save(
    tmp_path, monkeypatch, sent, saves, status, queues
):
    save = "mkdir -p run/checkpoints/step-00000009;" * saves
    script = (
        f"trap 'sleep 0.1; {save} exit {status}' USR1 TERM; touch up; for _ in {{1..600}}; do sleep 0.1; done"
    )
    monkeypatch.setattr(sys, "executable", stand_in_for("launcher", script, tmp_path, monkeypatch))
    stand_in_for("scontrol", 'echo "asked to $*"', tmp_path, monkeypatch)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    (tmp_path / "script").write_text(slurm.render(submission(small_job(tmp_path), tmp_path / "run")))
    with running(["bash", tmp_path / "script"]) as batch:
        wait_until((tmp_path / "up").exists)
        batch.send_signal(sent)
        assert ("asked to requeue 42" in finish(batch, status)) == queues


def test_a_name_stays_text_in_the_script(tmp_path):
    script = slurm.render(submission(small_job(tmp_path, name="a b; $(c) `d`")))
    assert "#SBATCH --job-name=a_b____c___d_\n" in script and "#SBATCH --signal=B:USR1@120\n" in script
    (line,) = [line for line in script.splitlines() if "--run-dir" in line]
    assert any(word.endswith("runs/a b; $(c) `d`") for word in shlex.split(line))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": "2:00"}, "leaves no time to train"),
        ({"time": "soon"}, "is not a time"),
        ({"account": "ads\nwhoami"}, "one line"),
        ({"options": {"signal": "TERM"}}, "signal is reserved"),
        ({"nodes": 3}, "more than the 1 ranks"),
    ],
)
def test_slurm_settings_that_cannot_work(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        slurm.render(submission(small_job(tmp_path, cluster={"slurm": settings})))


@given(st.integers(1, 6), st.integers(0, 20), st.booleans())
def test_each_node_gets_its_share_of_the_ranks(nodes, extra, by_gpus):
    ranks, example = nodes + extra, submission(ROOT / "deploy/slurm/job.yaml")
    spec = SlurmSpec(gpus_per_node=nodes) if by_gpus else SlurmSpec(nodes=nodes)
    job = example.job.model_copy(update={"cluster": ClusterSpec(slurm=spec)})
    asked = dict(re.findall(r"#SBATCH --([\w-]+)=(.*)", slurm.render(replace(example, job=job, ranks=ranks))))
    allocated = [Host(f"n{n}", int(asked["ntasks-per-node"])) for n in range(int(asked["nodes"]))]
    assert int(asked["ntasks"]) == sum(host.slots for host in allocated) < ranks + len(allocated)
    counts = [host.slots for host in Placement.of(allocated, ranks, is_spread=True).used]
    assert sum(counts) == ranks and len(counts) == len(allocated) and max(counts) - min(counts) <= 1
    assert max(counts) <= nodes if by_gpus else len(counts) == nodes


@pytest.mark.parametrize(("nodes", "each"), [(1, "4"), (2, "2"), ("2-4", None)])
def test_a_number_of_nodes_among_the_options_spreads_the_ranks_too(tmp_path, nodes, each):
    mine = submission(small_job(tmp_path, cluster={"slurm": {"options": {"nodes": nodes}}}))
    asked = dict(re.findall(r"#SBATCH --([\w-]+)=(.*)", slurm.render(replace(mine, ranks=4))))
    assert (asked["nodes"], asked["ntasks"], asked.get("ntasks-per-node")) == (str(nodes), "4", each)


def test_0_and_1_are_values_unless_the_option_is_a_switch(tmp_path):
    options = {"exclusive": 1, "hold": 0, "mem": 0, "threads-per-core": 1}
    script = slurm.render(submission(small_job(tmp_path, cluster={"slurm": {"options": options}})))
    asked = set(re.findall(r"#SBATCH --(.*)", script))
    assert {"exclusive", "mem=0", "threads-per-core=1"} <= asked and "--hold" not in script


def test_a_job_that_is_still_in_the_queue_is_stopped_with_scancel(tmp_path, monkeypatch):
    stand_in_for("sbatch", "echo 42", tmp_path, monkeypatch)
    stand_in_for("squeue", "true", tmp_path, monkeypatch)
    slurm.submit(submission(small_job(tmp_path), tmp_path / "run"), Terminal(sys.stderr), wait=False)
    assert "`scancel JOB_ID`" in evenkeel("stop", tmp_path / "run", status=2).stderr


def test_wait_asks_the_cluster_that_took_the_job(tmp_path, monkeypatch, capsys):
    """A second cluster needs Slurm's accounting database, so stand-ins answer as its clients do."""
    monkeypatch.setattr(slurm, "poll_with_backoff", lambda: range(9))
    stand_in_for("sbatch", "echo Welcome; echo '42;west'", tmp_path, monkeypatch)
    script = """[[ "$*" == *"--clusters west"* ]] || { echo "Invalid job id specified" >&2; exit 1; }
        echo "CLUSTER: west"; [[ "$*" == *--jobs* ]] || exit 0; echo >> polls
        case $(wc -l < polls) in 1|2) echo "Unable to contact" >&2; exit 1;; 3) echo RUNNING;; esac"""
    stand_in_for("squeue", script, tmp_path, monkeypatch)
    record = '[[ "$*" == *"--clusters west"* ]] && echo JobId=42 JobState=FAILED Restarts=0 ExitCode=2:0'
    stand_in_for("scontrol", record, tmp_path, monkeypatch)
    mine = submission(small_job(tmp_path), tmp_path / "run")
    assert slurm.submit(mine, Terminal(sys.stderr), wait=True) == 2
    printed = capsys.readouterr()
    assert (printed.out, (tmp_path / "polls").read_text()) == ("42\n", "\n" * 4)
    assert "job 42 on the cluster west" in printed.err and printed.err.count("Unable to contact") == 1


@pytest.mark.parametrize(
    ("record", "status"),
    [
        ("JobState=COMPLETED Restarts=0 ExitCode=0:0", 0),
        ("JobState=FAILED Restarts=0 ExitCode=2:0", 2),
        ("JobState=FAILED Restarts=0 ExitCode=127:0", 4),
        ("JobState=FAILED Restarts=0 ExitCode=0:9", 4),
        ("JobState=CANCELLED Restarts=0 ExitCode=0:0", 4),
        ("", 4),
    ],
)
def test_wait_does_not_take_an_earlier_success_for_this_jobs(tmp_path, monkeypatch, record, status):
    run = shutil.copytree(ROOT / "tests/compatibility/released/0.2.0/run", tmp_path / "run")
    with (run / "events.jsonl").open("a") as events:
        events.write(Ended(state="finished", exit_status=0, message="").model_dump_json() + "\n")
    for name, script in {"sbatch": "echo 42", "squeue": "", "scontrol": f"echo {record}"}.items():
        stand_in_for(name, script, tmp_path, monkeypatch)
    assert slurm.submit(submission(small_job(tmp_path), run), Terminal(sys.stderr), wait=True) == status


@pytest.mark.parametrize(
    "overrides",
    [
        ["alerts.slack=http://127.0.0.1:9/hush", "metrics.pushgateway=http://me:hush@127.0.0.1:9"],
        ["alerts={webhook: 'http://127.0.0.1:9/hush?a=$${b}', alertmanager: 'http://127.0.0.1:9'}"],
        ["alerts.slack=http://127.0.0.1:9/hush-old", "alerts.slack=http://127.0.0.1:9/hush-new"],
        ["alerts.slack=http://127.0.0.1:9/hush", "alerts.slack=null"],
        ["metrics={pushgateway: 'http://127.0.0.1:9/hush', labels: {team: '007'}, push_seconds: 1e-5}"],
    ],
)
def test_a_secret_stays_out_of_the_script_and_the_job_stays_the_same(tmp_path, monkeypatch, overrides):
    mine = submission(small_job(tmp_path), tmp_path / "run", *overrides)
    script = slurm.render(mine)
    assert "hush" not in script and "# This needs SECRET_" in script
    for name, value in hide_in_flags(mine.flags)[1].items():
        monkeypatch.setenv(name, value)
    (words,) = [shlex.split(line) for line in script.splitlines() if "--run-dir" in line]
    assert load_job(mine.job_file, [text for flag, text in pairwise(words) if flag == "--set"]) == mine.job


def test_slurms_times(tmp_path):
    times = {"5": 300, "5:30": 330, "1:00:00": 3600, "1-2": 93600, "1-0:30": 88200, "1-0:0:5": 86405}
    assert {text: slurm.limit_seconds(text) for text in times} == times
    # YAML 1.1 would read this as the number 43200, which Slurm would take for minutes.
    job = small_job(tmp_path)
    job.write_text(job.read_text() + "cluster:\n  slurm:\n    time: 12:00:00\n")
    assert "#SBATCH --time=12:00:00\n" in slurm.render(submission(job))


def test_the_example_asks_for_four_ranks_on_each_node():
    script = slurm.render(submission(ROOT / "deploy/slurm/job.yaml"))
    assert "--nodes=2\n#SBATCH --ntasks=8\n#SBATCH --ntasks-per-node=4\n" in script
