"""A click log in hourly files, and a job that trains on them in order."""

import io

import numpy as np
import pyarrow.ipc
import pytest
import yaml
from safetensors.numpy import load_file

from evenkeel.jobs.data.features import FIRST_ID_ROW
from evenkeel.jobs.examples.clicks import ClickLog, write_csv
from evenkeel.jobs.job_file import load_job
from evenkeel.launcher.console.progress import Terminal
from evenkeel.launcher.launch import launch
from evenkeel.launcher.runs.plan import RewindOptions
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import read_record
from support.common import SMALL_JOB, train_here

ROWS_AN_HOUR = 1280
LOG = ClickLog(rows=14 * ROWS_AN_HOUR, users=60, items=40).columns()


def hour(number, *, inverted=False, **changed):
    columns = {name: values[number * ROWS_AN_HOUR :][:ROWS_AN_HOUR].copy() for name, values in LOG.items()}
    return columns | ({"clicked": 1 - columns["clicked"]} if inverted else {}) | changed


def write_hour(folder, number, columns=None):
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(columns or hour(number), folder / f"hour-{number:02d}.csv")
    return folder / f"hour-{number:02d}.csv"


def hourly_job(folder, hours, data=(), **sections):
    """`hours` maps each hour to its columns, or to None. An hour is ten steps, and ends in a checkpoint."""
    for number, columns in (hours if isinstance(hours, dict) else dict.fromkeys(hours)).items():
        write_hour(folder / "logs", number, columns)
    write_csv(hour(13), folder / "later.csv")
    job = SMALL_JOB | {
        "data": {
            "train": "logs/*.csv",
            "validation": "later.csv",
            "label": "clicked",
            "order": "files",
            **dict(data),
        },
        "train": {"batch_size": 128, "optimizer": {"kind": "adam", "learning_rate": 0.01}},
        "checkpoint": {"every_steps": 10, "probation_steps": 5, "keep": 20},
        **sections,
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


def refusal(*arguments, **options):
    with pytest.raises(InputError) as caught:
        train_here(*arguments, **options)
    return str(caught.value)


def launch_without_ranks(job_file, run_dir, *overrides, **rewind):
    """The exit status and the output of `evenkeel run`, for a run that has nothing left to train."""
    output = io.StringIO()
    job = load_job(job_file, ["metrics.tensorboard=false", *overrides])
    return launch(job, RunFolder(run_dir), (), Terminal(output), RewindOptions(**rewind)), output.getvalue()


def state_at(run_dir, step):
    return load_file(run_dir / "checkpoints" / f"step-{step:08d}" / "state.safetensors")


def rows_of_ids(run_dir, table):
    name = read_record(run_dir / "features" / "features.json", np.inf)["vocabularies"][table]
    ids = pyarrow.ipc.open_file(run_dir / "features" / name).read_all()["id"].to_pylist()
    return {name: FIRST_ID_ROW + number for number, name in enumerate(ids)}
