"""Jobs, and two ways to run them: the real command with real ranks, and one rank in this process."""

import io
import json
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
import yaml

from evenkeel.jobs.debug.injections import Injection
from evenkeel.jobs.examples.clicks import ClickLog, write_csv
from evenkeel.jobs.job_file import load_job
from evenkeel.launcher.console.progress import Terminal
from evenkeel.launcher.launch import prepare
from evenkeel.launcher.runs.open import JobRunOpener
from evenkeel.launcher.runs.plan import RewindOptions, plan_run
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import SingleProcess
from evenkeel.monitor.journal.reader import read_events, read_state
from support.processes import running

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "jobs" / "examples"
EVENKEEL = str(Path(sysconfig.get_path("scripts")) / "evenkeel")
MPIRUN = [str(Path(EVENKEEL).with_name("mpirun")), "--allow-run-as-root", "--oversubscribe"]

SMALL_LOG = ClickLog(rows=6000, users=60, items=40)
SMALL_JOB = {
    "data": {"train": "clicks.csv", "validation": 0.2, "label": "clicked"},
    "model": {
        "kind": "dssm",
        "user": {"user": "id", "history": {"kind": "ids", "table": "item"}},
        "item": {"item": "id", "category": "id", "price": "number"},
        "embedding_dim": 8,
        "layers": [16, 8],
    },
    "train": {"max_steps": 60, "batch_size": 128, "optimizer": {"kind": "adam", "learning_rate": 0.01}},
    "checkpoint": {"every_steps": 10, "probation_steps": 5},
}


def movielens():
    folder = Path(os.environ.get("MOVIELENS") or ROOT.parent / "shared" / "data" / "ml-latest-small")
    if not (folder / "ratings.csv").exists():
        pytest.skip("set MOVIELENS to a download of ml-latest-small")
    return folder


def small_job(folder, columns=None, **sections):
    """Writes clicks.csv and job.yaml: 60 steps, a checkpoint every 10. Sections replace the usual ones."""
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(columns or SMALL_LOG.columns(), folder / "clicks.csv")
    (folder / "job.yaml").write_text(yaml.safe_dump(SMALL_JOB | sections, sort_keys=False))
    return folder / "job.yaml"


def custom_job(folder, source, features, columns=None, output="logit", **sections):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(source)
    model = {"kind": "custom", "file": "model.py", "features": features, "output": output}
    return small_job(folder, columns, model=model, **sections)


def evenkeel(*arguments, status=0, under=(), **options):
    """Runs the real command, and checks its exit status."""
    command = [*under, EVENKEEL, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def started(*arguments, **options):
    """The real command in the background. Its output, both streams, is in `.stdout`."""
    return running([EVENKEEL, *arguments], **options)


def train_here(job_file, run_dir, *overrides, inject=(), from_step=None, exclude=()):
    """One rank in this process, with everything but MPI and the supervisor. Returns the summary."""
    from evenkeel.jobs.debug.fault_injection import trainer_factory
    from evenkeel.jobs.training.main import train

    job, folder = load_job(job_file, ["metrics.tensorboard=false", *overrides, "ranks=1"]), RunFolder(run_dir)
    injections, terminal = [Injection.parse(text) for text in inject], Terminal(io.StringIO())
    plan = plan_run(job, folder, RewindOptions(from_step, exclude))
    data = prepare(job, injections, terminal, plan)
    with JobRunOpener(job, data, folder, terminal, plan).open() as journal:
        if journal:
            journal.publish(
                train(
                    job.with_feature_order(plan.job.feature_order),
                    data,
                    folder,
                    comm=SingleProcess(),
                    publish=journal.publish,
                    make_trainer=trainer_factory(injections, folder),
                )
            )
    return read_state(folder).summary()


def summary_of(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def events_of(run_dir, kind):
    return [event for event, _ in read_events(run_dir / "events.jsonl") if event.type == kind]


def brief(summary):
    """Each incident as (step, cause, action)."""
    return [(found["step"], found["cause"], found["action"]) for found in summary["incidents"]]
