import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from evenkeel.jobs.job_file import load_job_from_dict
from evenkeel.launcher import InvalidJob, RunRejected, Summary, run_job
from evenkeel.monitor import InputError
from evenkeel.monitor.journal.run_state import RunState
from support.common import SMALL_JOB, events_of, small_job, summary_of
from support.processes import is_gone, wait_until


def process_state():
    return [signal.getsignal(number) for number in signal.valid_signals()], Path.cwd(), dict(os.environ)


def test_the_import_is_light():
    code = "import sys, json, evenkeel.launcher; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"tensorflow", "keras", "mpi4py", "numpy", "pyarrow", "pydantic", "typer"} & set(loaded)


def test_the_summarys_type_has_only_keys_that_exist():
    assert Summary.__annotations__.keys() <= RunState().summary().keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"job": 3}, "path of a job file or a dict, not int"),
        ({"job": {"seed": object()}}, "job: a job file cannot hold a value of type object"),
        ({"job": {}, "overrides": {"seed": float("nan")}}, "seed: "),
        ({"job": {}, "overrides": [1]}, "overrides must be"),
        ({"job": {}, "run_dir": 1}, "run_dir must be a path"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(InvalidJob, match=message):
        run_job(**arguments)


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ({"train": {"epoch": 1}}, [], "^the job: train.epoch: unknown key. Did you mean epochs"),
        ({"train": {"epoch": 1}}, ["train.max_steps=2"], "^the job: train.epoch"),
        ({}, ["ranks=0"], "^overrides: ranks: "),
        ({"name": "${NOT_SET_HERE}"}, [], "^the job: name: the variable"),
    ],
)
def test_a_mistake_in_a_dict_has_no_line(content, overrides, message):
    with pytest.raises(InputError, match=message):
        load_job_from_dict(json.loads(json.dumps(SMALL_JOB | content)), overrides, "overrides")


@pytest.mark.long
def test_calls_from_a_thread_return_or_raise_and_leave_the_process_alone(tmp_path, monkeypatch, capsys):
    path, run = small_job(tmp_path), tmp_path / "runs/job"
    monkeypatch.chdir(tmp_path)
    before, overrides = process_state(), {"train.max_steps": np.int64(20), "metrics.tensorboard": False}
    with ThreadPoolExecutor() as pool:
        summary = pool.submit(run_job, SMALL_JOB, overrides=overrides).result()
    assert summary == summary_of(run) and summary["step"] == 20
    assert "job: finished at step 20" in capsys.readouterr().out

    with pytest.raises(RunRejected, match=r"accept\.at_least\.auc") as raised:
        run_job(path, overrides=["train.max_steps=20", "accept.at_least={auc: 0.999}"], quiet=True)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.exit_status, error.run_dir, error.summary) == (5, run, summary_of(run))
    assert not capsys.readouterr().out

    with pytest.raises(InvalidJob, match="ranks: should be greater") as raised:
        run_job(path, run_dir=run, ranks=0)
    assert raised.value.summary is None and process_state() == before


@pytest.mark.long
def test_an_interrupt_saves_and_ends_every_process(tmp_path):
    job, run, started = small_job(tmp_path), tmp_path / "run", set()
    others = set(psutil.Process().children(recursive=True))

    def interrupt():
        wait_until(lambda: events_of(run, "steps"))
        started.update(set(psutil.Process().children(recursive=True)) - others)
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            run_job(job, run, overrides={"train.max_steps": 10**7, "metrics.tensorboard": False})
    finally:
        signal.signal(signal.SIGINT, before)
    summary = summary_of(run)
    assert summary["state"] == "stopped" and (run / f"checkpoints/step-{summary['step']:08d}").is_dir()
    assert len(started) >= 3 and all(map(is_gone, started))
