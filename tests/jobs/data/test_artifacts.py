"""A run's stored features: reading new rows with them, and inheriting them."""

import json
import shutil

import numpy as np
import pytest

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.features import UNKNOWN_ROW
from evenkeel.jobs.job_file import load_job
from evenkeel.monitor.common.errors import InputError
from support.data import (
    FEATURES,
    WRITERS,
    cells,
    classifier,
    contents,
    job_file,
    stored_run,
    table,
    training_rows,
    write_csv,
)
from support.new_rows import new_rows

JOINED = FEATURES | {"title": "text", "code": {"kind": "id", "column": "item", "hash_buckets": 9}}


def whole(rows):
    return rows.read(np.arange(rows.size))


def same_features(one, other):
    return np.array_equal(one.ids, other.ids) and np.array_equal(one.numbers, other.numbers)


@pytest.fixture
def run(tmp_path):
    write_csv(tmp_path / "rows.csv", table())
    write_csv(tmp_path / "items.csv", {"item": range(10, 20), "title": [f"Part {n}" for n in range(10)]})
    return stored_run(tmp_path, JOINED, join={"files": "items.csv", "key": "item"})


@pytest.mark.parametrize("name", ["rows.tsv", "rows.parquet", "rows.jsonl", "rows.xlsx", "rows.tfrecord"])
def test_new_rows_read_as_training_rows_did_when_the_training_files_are_gone(tmp_path, run, name):
    job, data, stored = run
    WRITERS[name](tmp_path / name, table())
    for path in tmp_path.glob("*.csv"):
        path.unlink()
    with new_rows(stored, job, tmp_path / name, labels=True) as rows:
        assert same_features(whole(rows), training_rows(data))
        assert whole(rows).labels.tolist() == table()["label"]


def test_a_join_is_read_as_it_is_now_unless_the_input_has_the_column(tmp_path, run):
    job, _, stored = run
    (tmp_path / "items.csv").write_text("item,title\n99,part 3\n")
    for given, title in [
        ({"item": [99]}, "part 3"),
        ({"item": 99, "Title": "7 x"}, "7 \ufffd"),
        ({"item": 1}, ""),
    ]:
        with new_rows(stored, job, given, features=["item", "title"]) as rows:
            assert stored.decode("title", whole(rows).cells(stored.layout, "title")[0]) == title
            assert whole(rows).cells(stored.layout, "item").tolist() == [[UNKNOWN_ROW]]
            assert whole(rows).labels.tolist() == [-1]


def test_a_column_may_be_absent_only_if_that_is_allowed(run):
    job, data, stored = run
    with pytest.raises(InputError, match="no column seen"), new_rows(stored, job, {"user": "u1"}):
        pass
    with new_rows(stored, job, {"user": "u1"}, allow_absent=True) as rows:
        assert rows.absent == list(JOINED)[1:]
        assert (cells(data, "user", whole(rows)), cells(data, "price", whole(rows))) == ([3], [0])


def test_every_line_comes_out_in_order_with_why_it_is_unusable(tmp_path, run):
    job, _, stored = run
    lines = ["007,1,1 2", "b,oops,1 2", "c,1,1 2,extra", "d,1,1 2 3", "e,,"]
    (tmp_path / "new.csv").write_text("\n".join(["user,price,shape", *lines * 600, ""]))
    with new_rows(stored, job, tmp_path / "new.csv", features=["price", "shape"], keep=["user"]) as rows:
        assert np.concatenate([some.keys for some in rows.batches(999)]).tolist() == list(range(3000))
        assert rows.verbatim("user").to_pylist() == ["007", "b", None, "d", "e"] * 600
        assert (
            rows.masked_keys.tolist()
            == list(rows.row_errors)
            == [n for n in range(3000) if n % 5 in (1, 2, 3)]
        )
        assert [rows.row_errors[key][1:] for key in (2996, 2997, 2998)] == [
            (2998, "price", "'oops' is not a finite number"),
            (2999, None, "has 4 fields, and the header has 3"),
            (3000, "shape", "is not 2 numbers long"),
        ]
        assert np.isfinite(whole(rows).numbers).all()


def test_files_without_a_header_are_read_as_in_training(tmp_path):
    (tmp_path / "a.txt").write_text("a text here\ngood, text\n")
    (tmp_path / "new.csv").write_text('id,text\n1,a text here\n2,"good, text"\n')
    train = [{"files": "a.txt", "format": "text", "label": name, "domain": name} for name in "ab"]
    job, data, stored = stored_run(tmp_path, model=classifier({"text": "text"}, adversary={}), train=train)
    for name in ("a.txt", "new.csv"):
        with new_rows(stored, job, tmp_path / name) as rows:
            assert cells(data, "text", whole(rows)) == cells(data, "text")[:2]
    with new_rows(stored, job, tmp_path / "new.csv", {"label": "b"}, labels=True) as rows:
        assert (stored.classes, whole(rows).labels.tolist(), rows.absent) == (["a", "b"], [1, 1], ["domain"])


def test_a_prompt_and_a_file_of_running_text(tmp_path):
    (tmp_path / "a.txt").write_text("ab c\nba\n")
    job, data, stored = stored_run(tmp_path, model={"kind": "language_model", "window": 3}, train="a.txt")
    assert stored.decode("text", stored.encode("text", "cab x\n ")) == "cab \ufffd\n "
    with new_rows(stored, job, tmp_path / "a.txt", labels=True) as rows:
        assert same_features(whole(rows), training_rows(data))


def test_features_of_format_1_load(tmp_path):
    write_csv(tmp_path / "rows.csv", table())
    job, data, stored = stored_run(tmp_path)
    path = stored.folder / "features.json"
    now = json.loads(path.read_text())
    column_keys = ("name", "kind", "separator", "missing", "gathered", "positive", "strip_zeros")
    released = {
        "format": 1,
        "features": [{k: v for k, v in feature.items() if k != "tokens"} for feature in now["features"]],
        "columns": {name: {key: own[key] for key in column_keys} for name, own in now["columns"].items()},
        "vocabularies": now["vocabularies"],
        "label": {"at_least": None, "negative": 0.0},
        "label_column": {key: now["label_column"][key] for key in column_keys},
    }
    path.write_text(json.dumps(released))
    with new_rows(StoredFeatures(stored.folder), job, tmp_path / "rows.csv", labels=True) as rows:
        assert same_features(whole(rows), training_rows(data))
    assert contents(Dataset(job, inherit_from=stored.folder)) == contents(data)
    (stored.folder / "vocabulary-0.arrow").write_bytes(b"cut")
    with pytest.raises(InputError, match="is damaged"):
        StoredFeatures(stored.folder)


PARENT = {
    "id": "id",
    "few": {"kind": "id", "column": "id", "vocabulary_size": 3},
    "t": "text",
    "x": "number",
    "bin": {"kind": "number", "column": "x", "buckets": 2},
    "v": "numbers",
}
DAY_ONE = {"id": ["m", "n"], "t": ["b", "b"], "x": [1, 3], "v": ["1 2", "3 4"], "label": ["cat", "dog"]}


def child(folder, columns, features=PARENT):
    write_csv(folder / "two.csv", columns)
    path = job_file(folder, model=classifier(features), train="two.csv")
    return load_job(path, [f"train.init_from={folder / 'run'}"])


def test_a_child_keeps_its_parents_rows_and_transforms_and_outlives_it(tmp_path):
    write_csv(tmp_path / "rows.csv", DAY_ONE)
    stored_run(tmp_path, model=classifier(PARENT))
    day_two = {
        "id": list("azzn"),
        "t": ["a b"] * 4,
        "x": [2, 4, 6, 8],
        "v": ["1 2"] * 4,
        "label": ["dog"] * 4,
    }
    job = child(tmp_path, day_two)
    data = Dataset(job)
    assert data.features.vocabulary("id").to_pylist() == list("mnaz")
    assert data.features.vocabulary("few").to_pylist() == list("mnz")
    assert (cells(data, "id"), cells(data, "t")[0]) == ([4, 5, 5, 3], [3, 2])
    assert (cells(data, "x"), cells(data, "bin")) == ([0, 2, 4, 6], [2, 3, 3, 3])
    assert (data.classes, data.class_rows) == (["cat", "dog"], [0, 4])

    data.store_features(tmp_path / "own")
    shutil.rmtree(tmp_path / "run")
    assert contents(Dataset(job, inherit_from=tmp_path / "own")) == contents(data)
    with pytest.raises(InputError, match="is not a run folder"):
        Dataset(job)


@pytest.mark.parametrize(
    ("features", "columns", "expected"),
    [
        ({"id": "id"}, {}, "the feature few is gone"),
        (dict(reversed(PARENT.items())), {}, "the order of the features was id, few"),
        (PARENT | {"t": "ids"}, {}, "t: `kind` was text, and is now ids"),
        (
            PARENT | {"t": {"kind": "text", "tokens": "trigrams"}},
            {},
            "`tokens` was words, and is now trigrams",
        ),
        (PARENT | {"id": {"kind": "id", "dim": 8}}, {}, "id: `dim` was 32, and is now 8"),
        (PARENT | {"id": {"kind": "id", "hash_buckets": 8}}, {}, "`hash_buckets` was not set, and is now 8"),
        (PARENT, {"v": ["1 2 3"] * 2}, "v had 2 numbers a row, and now has 3"),
        (PARENT, {"label": ["cat", "eel"]}, "the classes were cat, dog, and the labels now hold eel"),
    ],
)
def test_features_that_do_not_fit_the_parent_are_refused(tmp_path, features, columns, expected):
    write_csv(tmp_path / "rows.csv", DAY_ONE)
    stored_run(tmp_path, model=classifier(PARENT))
    with pytest.raises(InputError, match=expected):
        Dataset(child(tmp_path, DAY_ONE | columns, features))
