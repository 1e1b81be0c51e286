"""Runs on tables that change, and the commands that read a table."""

import json

import pytest
from deltalake import write_deltalake

from evenkeel.jobs.data.run_dataset import dataset_of_run
from evenkeel.jobs.spec.data import FrozenListing
from evenkeel.jobs.spec.loading import load_stored_job
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from support.common import train_here
from support.data import classifier, job_file
from support.inference import command
from support.lake import FEATURES, click_log, row_numbers, write_part, write_partitioned

LOG = click_log()
MODEL = classifier({"item": "id", "dt": "id", "row": FEATURES["row"]}, layers=[])


def train(job, steps, *overrides, **options):
    return train_here(
        job, job.parent / "run", f"train.max_steps={steps}", "train.batch_size=16", *overrides, **options
    )


def rows_of_run(folder):
    return row_numbers(dataset_of_run(load_stored_job(folder / "run/job.yaml"), RunFolder(folder / "run")))


def test_a_run_keeps_its_version_of_a_delta_table(tmp_path):
    write_deltalake(tmp_path / "clicks", LOG, partition_by=["dt"])
    job = job_file(tmp_path, train="clicks", model=MODEL)
    train(job, 4)
    write_deltalake(tmp_path / "clicks", LOG.slice(0, 50), mode="overwrite")
    assert train(job, 8)["step"] == 8
    assert rows_of_run(tmp_path) == list(range(120))
    with pytest.raises(InputError, match=r"Since then:\n.*parquet is new"):
        train(job, 8)


def test_a_run_of_an_earlier_release_keeps_its_files_and_their_order(tmp_path, monkeypatch):
    for n, name in enumerate(["_temporary/0", "hour=10", "hour=2"]):
        write_part(tmp_path / "clicks" / name / "0.parquet", LOG.slice(40 * n, 40))
    job, identity = (
        job_file(tmp_path, train="clicks/**/*.parquet", model=MODEL),
        tmp_path / "run/identity.json",
    )
    with monkeypatch.context() as patch:
        patch.setattr("evenkeel.jobs.spec.data.Files.frozen", FrozenListing(is_legacy=True))
        train(job, 4)
    stored = json.loads(identity.read_text())
    del stored["legacy_listing"], stored["delta_versions"]
    identity.write_text(json.dumps(stored))
    for steps in (8, 12):
        assert train(job, steps)["step"] == steps
    assert rows_of_run(tmp_path) == list(range(120))


def test_a_partitioned_run_refuses_another_where_and_predicts_from_tables(tmp_path):
    table = write_partitioned(tmp_path / "clicks", LOG)
    job = job_file(tmp_path, train={"files": "clicks", "where": "dt < '2026-03-03'"}, model=MODEL)
    train(job, 4)
    with pytest.raises(InputError, match=r"data\.train\.0\.where was dt < '2026-03-03'"):
        train(job, 8, "data.train.where=dt < '2026-03-04'")
    flat = command(
        "predict", tmp_path / "run", write_part(tmp_path / "flat.parquet", LOG), "--keep", "row,hour"
    )
    assert command("predict", tmp_path / "run", table, "--keep", "row,hour").rows == flat.rows
    chosen = command(
        "predict", tmp_path / "run", table, "--keep", "row,hour", "--read", "where=hour = 10 and row > 30"
    )
    assert chosen.rows == [row for row in flat.rows[31:] if row["hour"] == "10"]


def test_a_run_folder_cannot_be_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = job_file(tmp_path, train=write_part(tmp_path / "flat.parquet", LOG).name, model=MODEL)
    assert "must be local" in command("run", job, "--run-dir", "s3://logs/run", status=2).err
    assert not (tmp_path / "s3:").exists()
