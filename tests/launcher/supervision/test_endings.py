"""Real ranks that end before their last step: on Ctrl-C, and on a metric that no longer improves."""

import os
import signal

import pytest

from support.cluster import has_fired, processes_of
from support.common import evenkeel, events_of, small_job, started, summary_of, train_here
from support.processes import finish, while_alive

ENDLESS = ("--set", "train.max_steps=1000000")


def press_ctrl_c(launcher):
    """A terminal signals the whole group in its foreground."""
    os.killpg(launcher.pid, signal.SIGINT)


def test_ctrl_c_saves_the_step_and_the_run_resumes_from_it(tmp_path):
    job, run = small_job(tmp_path, checkpoint={"every_steps": 1000000}), tmp_path / "run"
    with started("run", job, "-n", 2, "--run-dir", run, *ENDLESS, process_group=0) as launcher:
        while_alive(launcher, lambda: events_of(run, "steps"))
        press_ctrl_c(launcher)
        output = finish(launcher, 75)
    assert "Traceback" not in output and not processes_of(run)
    step = summary_of(run)["step"]
    assert step > 0 and summary_of(run)["state"] == "stopped"
    assert train_here(job, run, f"train.max_steps={step + 5}")["state"] == "finished"
    assert [event.step for event in events_of(run, "training")] == [0, step]


@pytest.mark.long
def test_a_second_ctrl_c_ends_ranks_that_cannot_save(tmp_path):
    run = tmp_path / "run"
    command = ["run", small_job(tmp_path), "-n", 2, "--run-dir", run, "--inject", "hang@25:1"]
    with started(*command, process_group=0) as launcher:
        while_alive(launcher, lambda: has_fired(run, "hang@25:1"))
        press_ctrl_c(launcher)
        while_alive(launcher, lambda: any("Ctrl-C" in notice.message for notice in events_of(run, "notice")))
        press_ctrl_c(launcher)
        assert "stopped at once" in finish(launcher, 75)
    assert not processes_of(run)


@pytest.mark.long
def test_two_ranks_stop_early_together(tmp_path):
    run, patience = tmp_path / "run", "train.early_stopping={patience: 1, min_delta: 0.5}"
    evenkeel("run", small_job(tmp_path), "-n", 2, "--run-dir", run, *ENDLESS, "--set", patience)
    summary = summary_of(run)
    assert (summary["state"], summary["step"], summary["incidents"]) == ("finished", 76, [])
