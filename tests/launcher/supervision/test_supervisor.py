"""The supervisor over a real mpirun, with ranks that follow a script."""

import os
import signal

import psutil
import pytest

from support.cluster import blamed, processes_of, rank_process, stand_ins, supervised
from support.common import evenkeel, events_of, summary_of
from support.processes import finish, is_gone, program, wait_until, while_alive

QUICK = {"hang_seconds": 3}


@pytest.fixture
def run(tmp_path):
    yield tmp_path / "run"
    wait_until(lambda: not processes_of(tmp_path / "run"), seconds=20)


def wait_for(launcher, run, fault):
    while_alive(launcher, (run / f"fired-{fault}").exists)


@pytest.mark.parametrize(
    ("mpirun", "sent"),
    [(None, signal.SIGINT), ("mpirun.openmpi", signal.SIGTERM), ("mpirun.mpich", signal.SIGUSR1)],
)
def test_each_mpi_names_a_dead_rank_and_passes_a_stop_on(run, mpirun, sent):
    cluster = {"mpirun": program(mpirun)} if mpirun else {}
    with stand_ins(run, "SIGKILL@7:1", "wait@8:0", ranks=2, cluster=cluster) as launcher:
        wait_for(launcher, run, "wait@8:0")
        launcher.send_signal(sent)
        output = finish(launcher, 75)
    assert blamed(run) == [("crash", 1, "restart")]
    assert "was killed by SIGKILL" in output
    evidence = summary_of(run)["incidents"][0]["evidence"]
    assert "signal 9" in evidence[0] and all(output.count(sentence) == 1 for sentence in evidence)
    assert [event.step for event in events_of(run, "training")] == [0, 5]
    assert events_of(run, "incident")[0].restored_step == 5
    assert (run / "checkpoints/step-00000008").exists()
    assert "chatters" not in output
    assert all("chatters" in (run / f"logs/rank-{rank}.log").read_text() for rank in (0, 1))


def test_an_error_that_comes_back_is_shown_once_and_ends_the_run(run):
    output = supervised(run, "sys-exit@2:0", "raise!@7:1", ranks=2, status=4)
    assert blamed(run) == [("crash", 0, "restart"), ("crash", 1, "restart"), ("crash", 1, "stop")]
    assert output.count("in inject\n    sys.exit(0)") == 1
    assert output.count('raise OSError("the disk is on fire")') == 1
    assert "a restart met the same error" in output
    assert summary_of(run)["state"] == "failed"


def test_failing_storage_ends_the_run_and_no_rank_is_blamed(run):
    output = supervised(run, "storage@7:0", ranks=1, status=4)
    assert blamed(run) == [] and "Traceback" not in output and output.count("Stale file handle") == 1


def test_the_budget_ends_a_run_that_gets_nowhere(run):
    output = supervised(run, "allocate@1:0", "exit!@2:0", ranks=1, recovery={"max_restarts": 1}, status=4)
    assert blamed(run) == [("crash", 0, "restart"), ("crash", 0, "stop")]
    assert "ran out of memory" in output and "train.batch_size" in output
    assert "exited with status 7" in output and "1 restart led to no newer checkpoint" in output


@pytest.mark.long
def test_the_rank_that_hangs_is_named_and_not_those_that_wait(run):
    output = supervised(run, "hang@7:2", "spin@12:1", ranks=3, recovery=QUICK)
    assert blamed(run) == [("hang", 2, "restart"), ("hang", 1, "restart")]
    assert "time.sleep(600)" in output
    stacks = (run / "incidents/0001/stacks.txt").read_text()
    assert "in all_gather_object" in stacks and "in inject" in stacks
    # The rank that holds the interpreter cannot send a heartbeat, so its stack is in its log.
    assert "in inject" in (run / "logs/rank-1.log").read_text()


@pytest.mark.parametrize("script", [False, True])
def test_the_ranks_start_again_after_a_wrong_rank_and_the_only_host_stays(run, script):
    output = supervised(run, "hardware@7:1", "hardware@12:1", ranks=2, script=script)
    assert blamed(run) == [("hardware", 1, "restart")] * 2
    assert [event.step for event in events_of(run, "training")] == [0, 5, 10]
    assert [event.state for event in events_of(run, "ended")] == ["finished"]
    assert "start again from checkpoint 5" in output and "goes on without" not in output


@pytest.mark.parametrize("script", [False, True])
def test_a_stop_request_after_a_wrong_rank_takes_the_place_of_the_restart(run, script):
    with stand_ins(run, "wait@7:0", "hardware@7:1", ranks=2, script=script) as launcher:
        while_alive(launcher, lambda: (run / "fired-hardware@7:1").exists() and events_of(run, "incident"))
        launcher.send_signal(signal.SIGTERM)
        finish(launcher, 75)
    assert len(events_of(run, "training")) == 1
    assert (summary_of(run)["state"], summary_of(run)["step"]) == ("stopped", 5)


def test_ranks_that_ask_for_a_restart_every_time_spend_the_budget(run):
    output = supervised(run, "hardware!@2:0", ranks=1, recovery={"max_restarts": 1}, status=4)
    assert len(events_of(run, "training")) == 2
    assert "a rank computed wrong numbers, and 1 restart led to no newer checkpoint" in output


def test_a_second_ctrl_c_does_not_wait_for_a_save(run):
    with stand_ins(run, "hang@7:1", ranks=2) as launcher:
        wait_for(launcher, run, "hang@7:1")
        launcher.send_signal(signal.SIGINT)
        while_alive(launcher, lambda: events_of(run, "notice"))
        launcher.send_signal(signal.SIGINT)
        assert "stopped at once" in finish(launcher, 75)
    assert not processes_of(run)
    assert summary_of(run)["restarts"] == 0


def test_evenkeel_stop_saves_and_spends_no_restart(run):
    with stand_ins(run, "wait@7:0", ranks=1, recovery={"max_restarts": 0}) as launcher:
        wait_for(launcher, run, "wait@7:0")
        assert "stopped at step 7" in evenkeel("stop", run).stdout
        finish(launcher, 75)
    assert "is not running" in evenkeel("stop", run).stdout
    (run / "stop").touch()
    supervised(run, ranks=1, recovery={"max_restarts": 0})
    assert [event.step for event in events_of(run, "training")] == [0, 7]
    assert not blamed(run)


def test_a_killed_launcher_takes_even_a_frozen_rank_with_it(run):
    with stand_ins(run, "SIGSTOP@7:1", ranks=2) as launcher:
        wait_for(launcher, run, "SIGSTOP@7:1")
        wait_until(lambda: (run / "logs/rank-1.log").exists())
        wait_until(lambda: rank_process(run, 1).status() == psutil.STATUS_STOPPED)
        family = psutil.Process(launcher.pid).children(recursive=True)
        os.kill(launcher.pid, signal.SIGKILL)
        assert len(family) >= 3
        wait_until(lambda: all(map(is_gone, family)), seconds=20)


def test_an_mpirun_that_refuses_its_arguments_is_quoted_and_not_tried_again(run):
    output = supervised(run, ranks=1, cluster={"mpirun_args": "--no-such-flag"}, status=4)
    assert "no-such-flag" in output
    assert blamed(run) == [("crash", None, "stop")]
