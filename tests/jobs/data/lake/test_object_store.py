"""A real S3 server on loopback, and tables that a real Spark writes."""

import json
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow.fs
import pyarrow.parquet
import pytest
from deltalake import write_deltalake

from evenkeel.jobs.data.files import find_files
from evenkeel.jobs.data.storage import remote
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError
from support.common import evenkeel, train_here
from support.data import WRITERS, contents, job_file, prepared, table, write_csv
from support.inference import command
from support.lake import SECRET_KEY, click_log, opened, row_numbers, s3_server, write_part, write_partitioned
from support.processes import program, wait_until

pytestmark = pytest.mark.long

LOG = click_log(rows=50)
TOWERS = {"kind": "dssm", "user": {"user": "id", "dt": "id", "hour": "number"}, "layers": [4]}
TOWERS["item"] = {"item": "id", "price": "number"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    program("java")
    from pyspark.sql import SparkSession

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
        session = builder.config(
            "spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("spark"))
        ).getOrCreate()
    yield session
    session.stop()


def trained(folder, source, name="run", model=TOWERS, **data):
    job = job_file(folder, train=source, model=model, **data)
    return train_here(job, folder / name, "train.max_steps=12", "train.batch_size=32")


def test_every_form_of_a_table_trains_the_same_weights(tmp_path, server, spark):
    flat = write_part(tmp_path / "flat.parquet", LOG)
    rows = spark.read.parquet(str(flat)).sortWithinPartitions("dt", "hour", "row")
    for name in ("parquet", "csv", "json"):
        rows.write.partitionBy("dt", "hour").option("header", True).format(name).save(
            str(tmp_path / "lake" / name)
        )
    write_deltalake(tmp_path / "lake/delta", click_log(rows=7), partition_by=["dt", "hour"])
    write_deltalake(tmp_path / "lake/delta", LOG, mode="overwrite")
    server.upload(tmp_path / "lake", "lake")
    sources = ["flat.parquet", "lake/parquet", "lake/csv", "lake/json", "lake/delta"]
    sources += ["s3://logs/lake/parquet", "s3://logs/lake/parquet/*/*/*.parquet", "s3://logs/lake/delta"]
    hashes = {
        source: trained(tmp_path, source, f"run-{n}")["weights_sha256"] for n, source in enumerate(sources)
    }
    assert hashes == dict.fromkeys(sources, hashes["flat.parquet"])
    chosen = trained(tmp_path, {"files": sources[-1], "where": "hour = 2"}, "part")
    assert chosen["weights_sha256"] != hashes["flat.parquet"]


def test_every_format_reads_from_the_store_as_from_disk(tmp_path, server):
    (tmp_path / "formats").mkdir()
    for name, write in WRITERS.items():
        write(tmp_path / "formats" / name, table())
    server.upload(tmp_path / "formats", "formats")
    expected = contents(prepared(tmp_path, train="formats/rows.csv"))
    for name in WRITERS:
        assert contents(prepared(tmp_path, train=f"s3://logs/formats/{name}")) == expected, name


def test_an_object_is_fetched_once_and_again_when_it_changes(tmp_path, server, monkeypatch):
    server.upload(write_partitioned(tmp_path / "t", LOG), "cached")
    fetched, open_object = [], remote.RemotePath.open
    monkeypatch.setattr(
        remote.RemotePath, "open", lambda path, *_: fetched.append(str(path)) or open_object(path)
    )
    opened(tmp_path, "s3://logs/cached")
    assert fetched.count("s3://logs/cached/dt=2026-03-02/hour=2/part-0.parquet") == 1
    fetched.clear()
    assert row_numbers(opened(tmp_path, "s3://logs/cached")) == list(range(300))
    assert fetched == []
    key = "logs/cached/dt=2026-03-03/hour=10/part-0.parquet"
    pyarrow.parquet.write_table(LOG.slice(290), key, filesystem=server.client())
    assert row_numbers(opened(tmp_path, "s3://logs/cached")) == [*range(250), *range(290, 300)]
    assert set(fetched) == {f"s3://{key}"}


def test_a_listing_has_all_its_pages(server):
    store = server.client()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: store.open_output_stream(f"logs/many/part-{n}").close(), range(1100)))
    assert [file.name for file in find_files(Files(files=["s3://logs/many"]))] == [
        f"part-{n}" for n in range(1100)
    ]


def test_inputs_outputs_and_the_export_are_on_the_store_and_no_secret_is_stored(tmp_path, server):
    columns, store = LOG.to_pydict(), server.client()
    columns["price"][17] = "free"
    (tmp_path / "in").mkdir()
    write_csv(tmp_path / "in/log.csv", columns)
    write_csv(tmp_path / "in/items.csv", {"item": range(12), "genre": ["a", "b"] * 6})
    (tmp_path / "in/vectors.txt").write_text("a 1 2\nb 3 4\n")
    server.upload(tmp_path / "in", "in")
    genre = {"kind": "id", "dim": 2, "pretrained": "s3://logs/in/vectors.txt"}
    model, join = (
        TOWERS | {"item": TOWERS["item"] | {"genre": genre}},
        {"files": "s3://logs/in/items.csv", "key": "item"},
    )
    (incident,) = trained(tmp_path, "s3://logs/in/log.csv", model=model, join=join)["incidents"]
    assert incident["rows"] == [{"file": "s3://logs/in/log.csv", "line": 19, "column": "price"}]
    run = tmp_path / "run"
    command("predict", run, "s3://logs/in/log.csv", "-o", "s3://logs/out/scores.csv")
    assert (
        store.open_input_stream("logs/out/scores.csv").read().decode()
        == command("predict", run, tmp_path / "in/log.csv").out
    )
    assert (
        "is the input"
        in command("predict", run, "s3://logs/in/log.csv", "-o", "s3://logs/in/log.csv", status=2).err
    )
    assert json.loads(command("evaluate", run, "s3://logs/in/l*.csv", "--json").out)["unusable_rows"] == 1
    command(
        "recommend",
        run,
        "--user",
        "u1",
        "--items",
        "s3://logs/in/items.csv",
        "-o",
        "s3://logs/out/top.parquet",
    )
    assert len(pyarrow.parquet.read_table("logs/out/top.parquet", filesystem=store)) == 10
    assert "is not an export" in command("export", run, "-o", "s3://logs/in", status=2).err
    command("export", run, "-o", "s3://logs/model")
    store.open_output_stream("logs/model/variables/stale").close()
    command("export", run, "-o", "s3://logs/model")
    stored = [
        own
        for own in store.get_file_info(pyarrow.fs.FileSelector("logs/model", recursive=True))
        if own.is_file
    ]
    assert not any("stale" in own.path or "partial" in own.path for own in stored)
    (tmp_path / "model/variables").mkdir(parents=True)
    pyarrow.fs.copy_files("logs/model", str(tmp_path / "model"), source_filesystem=store)
    import tensorflow as tf

    assert "serving_default" in tf.saved_model.load(str(tmp_path / "model")).signatures
    assert not any(SECRET_KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("s3://logs/nothing", "s3://logs/nothing does not exist"),
        ("s3://logs/nothing/*.csv", "matches no file"),
        ("s3://no-bucket/a", "does not exist|NO_SUCH_BUCKET"),
    ],
)
def test_what_is_not_there_is_refused_at_once(tmp_path, server, source, problem):
    with pytest.raises(InputError, match=problem):
        opened(tmp_path, source)


def test_wrong_credentials_are_refused_at_once(tmp_path, server):
    job = job_file(tmp_path, train="s3://logs/ready")
    done = evenkeel("check", job, status=2, env=os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong-secret"})
    assert "Check the credentials" in done.stderr and "wrong-secret" not in done.stderr
    assert "Trying again" not in done.stderr


def test_a_download_goes_on_after_an_outage_and_a_long_one_is_an_error(tmp_path, server, caplog, monkeypatch):
    content = os.urandom(3 << 20)
    with server.client().open_output_stream("logs/large") as file:
        file.write(content)
    with remote.RemotePath.parse("s3://logs/large").open() as file, caplog.at_level(logging.WARNING):
        start = file.read(1 << 20)
        server.stop()
        with (
            monkeypatch.context() as patch,
            pytest.raises(InputError, match=r"logs/large cannot .* tried for 0 s"),
        ):
            patch.setenv("EVENKEEL_STORAGE_RETRY_SECONDS", "0")
            opened(tmp_path, "s3://logs/large")
        restart = threading.Thread(
            target=lambda: (wait_until(lambda: "Trying again" in caplog.text), server.start())
        )
        restart.start()
        assert start + file.read() == content
        restart.join()
    assert "s3://logs/large cannot be read" in caplog.text
