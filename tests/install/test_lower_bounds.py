"""Evenkeel works with every direct dependency at exactly its lower bound in pyproject.toml.

pip needs its index for this. The oldest releases have wheels only for the oldest Python that Evenkeel supports.
"""

import json
import shutil
import subprocess

import pyarrow.csv
import pytest
import typer.main
import yaml
from packaging.requirements import Requirement

from evenkeel.launcher.cli import app
from support.common import SMALL_JOB, SMALL_LOG, brief, summary_of
from support.data import csv_text, write_csv, write_excel, write_hdf5, write_parquet, write_tfrecord
from support.install import PROJECT, run_pip
from support.monitoring import Samples

pytestmark = pytest.mark.long

WRITERS = {
    "csv": write_csv,
    "xlsx": write_excel,
    "h5": write_hdf5,
    "tfrecord": write_tfrecord,
    "parquet": write_parquet,
}
# A known id with an accent, composed and decomposed, and an unknown id.
USERS = ["Jos\xe9 1", "Jose\u0301 1", "unknown"]
ITEM = {"item": "i4", "category": "c2", "price": 19.5}

PRINT_HELP = """
import sys
from evenkeel.launcher.cli import app
for command in sys.argv[1:]:
    assert app([*command.split(), "--help"], prog_name="evenkeel", standalone_mode=False) == 0
"""
CALL_EXPORT = f"""
import tensorflow as tf
model = tf.saved_model.load("model")
inputs = {{name: tf.constant([value] * {len(USERS)}) for name, value in {ITEM!a}.items()}}
outputs = model.signatures["serving_default"](user=tf.constant({USERS!a}), **inputs)
print(outputs["probability"].numpy().tolist())
"""


def pin_to_lower_bound(requirement):
    [bound] = [clause.version for clause in requirement.specifier if clause.operator in (">=", "==")]
    return f"{requirement.name}=={bound}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lower-bounds")
    yield folder
    # pytest keeps its folders, and the environment takes 3 GB.
    shutil.rmtree(folder / "environment", ignore_errors=True)


@pytest.fixture(scope="module")
def execute(folder, wheel):
    """Return a function that runs a program of the environment, and returns its standard output."""
    oldest = "python" + PROJECT["requires-python"].partition(",")[0].removeprefix(">=")
    python = shutil.which(oldest) or pytest.skip(f"{oldest} is not installed")
    programs = folder / "environment/bin"
    subprocess.run([python, "-m", "venv", "--without-pip", programs.parent], check=True)
    pins = [pin_to_lower_bound(Requirement(line)) for line in PROJECT["dependencies"]]
    run_pip("--python", programs / "python", "install", "--only-binary=:all:", "--no-compile", wheel, *pins)

    def execute(program, *arguments):
        options = {"cwd": folder, "env": {"HOME": str(folder), "PATH": "/usr/bin:/bin"}, "timeout": 600}
        done = subprocess.run([programs / program, *arguments], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return execute


@pytest.fixture(scope="module")
def run(folder, execute):
    """Train two ranks through a NaN, on a log with one file in each format."""
    columns = {name: values.tolist() for name, values in SMALL_LOG.columns().items() if name != "history"}
    columns["user"] = [user.replace("u", "Jos\xe9 ") for user in columns["user"]]
    for index, (extension, write) in enumerate(WRITERS.items()):
        write(
            folder / f"log.{extension}",
            {name: values[index :: len(WRITERS)] for name, values in columns.items()},
        )
    sources = ["log.csv", "log.xlsx", {"files": "log.h5", "group": "events"}, "log.tfrecord"]
    (folder / "table/day=1").mkdir(parents=True)
    shutil.copy(folder / "log.parquet", folder / "table/day=1")
    where = "day between 1 and 2 and item not like 'x%' and not (price < -1 or item in ('y') or item is null)"
    sources.append({"files": "table", "where": where})
    job = SMALL_JOB | {
        "data": SMALL_JOB["data"] | {"train": sources},
        "model": SMALL_JOB["model"] | {"user": {"user": "id"}},
        "recovery": {"mode": "rollback"},
    }
    job["model"]["item"] = job["model"]["item"] | {"category": {"kind": "id", "hash_buckets": 64}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    execute("evenkeel", "run", "job.yaml", "-n", "2", "--run-dir", "run", "--inject", "nan-prediction@28:1")
    return folder / "run"


def test_every_command_prints_its_help(execute):
    commands = list(typer.main.get_command(app).commands)
    output = execute("python", "-c", PRINT_HELP, "", *commands)
    assert [command for command in commands if f"Usage: evenkeel {command} " not in output] == []


def test_two_ranks_roll_back_from_a_nan_and_finish(run):
    summary = summary_of(run)
    assert (summary["state"], brief(summary)) == ("finished", [(28, "transient", "rollback")])


def test_every_row_of_every_format_is_read(run, execute):
    result = json.loads(
        execute("evenkeel", "evaluate", "run", *(f"log.{name}" for name in WRITERS), "--json")
    )
    assert sum(map(sum, result["confusion"])) == SMALL_LOG.rows


def test_the_export_equals_predict_on_an_accented_id(run, folder, execute):
    columns = {"user": USERS} | {name: [value] * len(USERS) for name, value in ITEM.items()}
    # The encoding is left to be detected.
    (folder / "new.csv").write_text(csv_text(columns), encoding="utf-16")
    execute("evenkeel", "predict", "run", "new.csv", "-o", "predictions.csv")
    execute("evenkeel", "export", "run", "-o", "model")
    predicted = pyarrow.csv.read_csv(folder / "predictions.csv")["probability"].to_pylist()
    assert predicted[0] == pytest.approx(predicted[1], abs=1e-5)
    assert predicted[0] != pytest.approx(predicted[2], abs=1e-4)
    assert json.loads(execute("python", "-c", CALL_EXPORT)) == pytest.approx(predicted, abs=1e-5)


def test_the_report_the_metrics_and_tensorboard_show_the_run(run, folder, execute):
    execute("evenkeel", "report", "run")
    assert "Confusion matrix" in (folder / "run-report.html").read_text()
    assert Samples((run / "metrics.prom").read_text()).values("rollbacks_total") == [1]
    assert "train/loss" in execute("tensorboard", "--inspect", "--logdir", "run/tensorboard")
