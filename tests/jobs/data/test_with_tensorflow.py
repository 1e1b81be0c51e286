"""Training on prepared data, and TensorFlow as the reference for records, hashes and transforms."""

import json

import numpy as np
import pyarrow as pa
import pytest

from evenkeel.jobs.data.features import FIRST_ID_ROW
from evenkeel.launcher.commands.data import init
from evenkeel.monitor.common.errors import InputError
from support.common import train_here
from support.data import WRITERS, cells, contents, job_file, prepared, read_raw, records_of, table, write_csv

SHORT = ("train.max_steps=6", "train.batch_size=16")


def test_every_format_trains_to_the_same_weights(tmp_path):
    digests = {}
    for name in ("rows.csv", "rows.parquet", "rows.jsonl", "rows.tfrecord", "rows.h5", "rows.xlsx", "part-0"):
        WRITERS[name](tmp_path / name, table())
        summary = train_here(job_file(tmp_path, train=name), tmp_path / f"run-{name}", *SHORT)
        assert (summary["state"], summary["step"]) == ("finished", 6)
        digests[name] = summary["weights_sha256"]
    assert len(set(digests.values())) == 1, digests

    write_csv(tmp_path / "rows.csv", table(seed=1))
    with pytest.raises(InputError, match=r"rows\.csv has changed"):
        train_here(job_file(tmp_path), tmp_path / "run-rows.csv", *SHORT, "train.max_steps=9")


@pytest.mark.parametrize(("can_be_learned", "state"), [(True, "finished"), (False, "rejected")])
def test_a_draft_runs_and_is_rejected_if_it_learns_nothing(tmp_path, can_be_learned, state):
    rows = table(600)
    if can_be_learned:
        rows["label"] = [int(item < 15) if n % 6 else n // 6 % 2 for n, item in enumerate(rows["item"])]
    write_csv(tmp_path / "rows.csv", rows)
    init(str(tmp_path / "rows.csv"), tmp_path / "job.yaml")
    assert train_here(tmp_path / "job.yaml", tmp_path / "run")["state"] == state


def test_probabilities_stay_right_under_downsampling(tmp_path):
    random = np.random.default_rng(0)
    x = random.random(30_000)
    truth = np.where(x < 0.5, 0.02, 0.2)
    labels = (random.random(len(x)) < truth).astype(int)
    write_csv(tmp_path / "rows.csv", {"x": x, "user": random.integers(9, size=len(x)), "label": labels})
    features = {"x": {"kind": "number", "buckets": [0.5]}, "user": {"kind": "id", "hash_buckets": 4}}
    job = job_file(
        tmp_path, features, downsample={"negatives": 0.1}, validation={"sets": {"all": "rows.csv"}}
    )
    summary = train_here(job, tmp_path / "run", "train.epochs=20", "train.optimizer.learning_rate=0.02")
    # Uncorrected odds would be ten times too high, for a log loss above 0.6.
    best = -np.log(np.where(labels, truth, 1 - truth)).mean()
    assert summary["metrics"]["all"]["logloss"] == pytest.approx(best, abs=0.01)


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_records_that_tensorflow_wrote(tmp_path, compression):
    import tensorflow as tf

    lists = {
        "user": "bytes",
        "seen": "bytes",
        "item": "int64",
        "label": "int64",
        "price": "float",
        "shape": "float",
    }
    with tf.io.TFRecordWriter(str(tmp_path / "shard-0"), compression) as writer:
        for record in records_of(table()):
            example = tf.train.Example()
            for name, cell in record.items():
                items = [
                    i.encode() if isinstance(i, str) else i
                    for i in (cell if isinstance(cell, list) else [cell])
                ]
                getattr(example.features.feature[name], f"{lists[name]}_list").value.extend(items)
            writer.write(example.SerializeToString())
    write_csv(tmp_path / "rows.csv", table())
    assert contents(prepared(tmp_path, train="shard-0")) == contents(prepared(tmp_path))


@pytest.mark.parametrize("level", [1, 5, 9])
def test_sequence_examples_that_tensorflow_wrote(tmp_path, level):
    import tensorflow as tf

    options = tf.io.TFRecordOptions("ZLIB", compression_level=level)
    with tf.io.TFRecordWriter(str(tmp_path / "shard-0"), options) as writer:
        for row in range(3):
            example = tf.train.SequenceExample()
            example.context.feature["user"].int64_list.value.append(-row)
            example.context.feature["unset"].SetInParent()
            steps = example.feature_lists.feature_list["clicks"].feature
            for step in range(row):
                steps.add().float_list.value.extend([step, 0.5])
            writer.write(example.SerializeToString())
    expected = {"user": [0, -1, -2], "unset": [[]] * 3, "clicks": [[], [0, 0.5], [0, 0.5, 1, 0.5]]}
    assert read_raw(tmp_path / "shard-0")[0] == expected


def test_the_stored_features_can_be_restated_in_tensorflow(tmp_path):
    import tensorflow as tf

    ids = ["é漢" * (n % 3) + "x" * n + str(n) for n in range(300)]
    numbers = np.random.default_rng(0).normal(0, 50, 300).round(1)
    write_csv(tmp_path / "rows.csv", {"id": ids, "x": numbers, "label": [0, 1] * 150})
    features = {
        "hashed": {"kind": "id", "column": "id", "hash_buckets": 1_000_003},
        "id": "id",
        "bucket": {"kind": "number", "column": "x", "buckets": 16},
        "log": {"kind": "number", "column": "x", "normalize": "log"},
    }
    data = prepared(tmp_path, features)
    data.store_features(tmp_path / "features")
    record = json.loads((tmp_path / "features/features.json").read_text())
    hashed, _, bucket, log = record["features"]
    assert [column["name"] for column in record["columns"].values()] == ["id", "id", "x", "x"]

    buckets = tf.strings.to_hash_bucket_fast(ids, hashed["vocabulary_size"] - FIRST_ID_ROW)
    assert cells(data, "hashed") == (buckets + FIRST_ID_ROW).numpy().tolist()
    known = (
        pa.ipc.open_file(tmp_path / "features" / record["vocabularies"]["id"]).read_all()["id"].to_pylist()
    )
    rows = tf.lookup.KeyValueTensorInitializer(known, tf.range(len(known)) + FIRST_ID_ROW)
    assert cells(data, "id") == tf.lookup.StaticHashTable(rows, 1).lookup(tf.constant(ids)).numpy().tolist()
    x = tf.constant(numbers, tf.float32)
    bins = tf.raw_ops.Bucketize(input=x, boundaries=bucket["boundaries"])
    assert cells(data, "bucket") == (bins + FIRST_ID_ROW).numpy().tolist()
    logs = (tf.sign(x) * tf.math.log1p(tf.abs(x)) - log["center"]) / log["scale"]
    assert cells(data, "log") == pytest.approx(logs.numpy(), abs=1e-5)
