"""What `init` makes of each column, which rows it samples, and what it names the job."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from evenkeel.jobs.data.files import find_files
from evenkeel.jobs.data.inspect.drafting import evidence, sample, sampling
from evenkeel.jobs.data.inspect.drafting.columns import Guess
from evenkeel.jobs.data.inspect.drafting.names import name_job
from evenkeel.jobs.data.parsing import NumberFormat
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError
from support.drafts import (
    COIN,
    ITEM,
    ROWS,
    SECONDS,
    USER,
    X,
    Y,
    draft_job,
    draft_table,
    kinds,
    normal,
    unused_columns,
    write_table,
)


def test_times_row_ids_and_leaks_are_not_used_with_the_reason(tmp_path):
    times = {
        "a": SECONDS,
        "b": SECONDS * 1000,
        "c": 20240101 + USER % 28,
        "hour": 14102100 + USER % 24,
        "d": np.char.mod("%d/03/2024", USER % 28 + 1),
        "e": np.char.mod("%d:30", USER % 24),
    }
    row_ids = {"f": np.arange(ROWS) * 3 + 10**8, "g": np.random.default_rng(0).permutation(ROWS)}
    leaks = {"dwell": Y * (USER + 1), "verdict": np.array(["bad", "good"])[Y], "paid": np.where(Y, X, "")}
    job, text = draft_table(tmp_path, times | row_ids | leaks | {"x": X, "label": Y})
    assert kinds(job) == {"x": "number"}
    assert {name: note.split(":")[0] for name, note in unused_columns(text).items()} == (
        dict.fromkeys(times, "a time")
        | dict.fromkeys(row_ids, "a row id")
        | dict.fromkeys(leaks, "leaks the label")
    )


def test_numbers_that_can_be_read_in_two_ways_are_not_taken_for_lists(tmp_path):
    amounts = np.where(COIN, np.char.mod("%d,5", USER), np.char.mod("%d.250", USER + 1))
    job, text = draft_table(tmp_path, {"amount": amounts, "x": X, "label": Y}, "\t")
    assert kinds(job) == {"x": "number"}
    assert "can be read in two ways" in unused_columns(text)["amount"]


def test_a_column_that_names_each_of_many_classes_is_a_leak(tmp_path):
    classes = Y + COIN
    columns = {"x": X, "is_first": classes == 0, "name": np.array(["a", "b", "c"])[classes], "label": classes}
    assert list(unused_columns(draft_table(tmp_path, columns)[1])) == ["name"]


def test_numbers_as_people_write_them(tmp_path):
    codes = np.random.default_rng(0).permutation(200).reshape(2, 100)[Y ^ (normal(7) > 1), ITEM]
    columns = {
        "age": np.where(COIN, USER, "?"),
        "mass": np.where(COIN, X, -999),
        "count": (np.exp(2 * X)).astype(int),
        "C14": codes,
        "label": Y,
    }
    features = draft_table(tmp_path, columns)[0].model.features
    assert [(own.kind, own.missing, own.normalize) for own in features.values()] == [
        ("number", ["?"], "standard"),
        ("number", ["-999"], "standard"),
        ("number", None, "log"),
        ("id", None, "standard"),
    ]


def test_typed_columns_are_used_or_named(tmp_path):
    columns = {
        "label": Y * 1.0,
        "features": [[x, 0.0, 1.0] for x in X.round()],
        "padded": [[item, user + 100, 0] for item, user in zip(ITEM, USER, strict=True)],
        "amount": pa.array(X).cast(pa.decimal128(9, 3), safe=False),
        "at": pa.array(SECONDS, pa.timestamp("s")),
        "tags": pa.array([[("a", x)] for x in normal(5)], pa.map_(pa.string(), pa.float32())),
        "device": [
            {"os": "NA" if coin else "ios", "width": 1.5 * user}
            for coin, user in zip(COIN, USER, strict=True)
        ],
        "shop": [bytes([255, item] * 8) for item in ITEM],
        "notes": pa.array([[("a", "b")]] * ROWS, pa.map_(pa.string(), pa.string())),
        "grid": [[[1], [2]]] * ROWS,
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "rows.parquet")
    job, text = draft_job(tmp_path, tmp_path / "rows.parquet")
    assert kinds(job) == {
        "features": "numbers",
        "padded": "ids",
        "amount": "number",
        "tags": "ids",
        "device.os": "id",
        "device.width": "number",
        "shop": "id",
    }
    assert list(unused_columns(text)) == ["at", "notes", "grid"]


def test_all_files_of_a_table_are_sampled(tmp_path):
    for own in (0, 1):
        added = {"added": X[own == Y]} if own else {}
        write_table(tmp_path / "clicks" / f"part-{own}.csv", {"x": X[own == Y], "label": Y[own == Y]} | added)
    job, text = draft_job(tmp_path, tmp_path / "clicks")
    assert (job.name, job.data.label.column) == ("clicks", "label")
    assert unused_columns(text) == {"added": "1 of 2 sampled files lack it"}


def test_a_sorted_table_is_read_on_until_it_shows_both_classes(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_READ_BYTES", 1)
    monkeypatch.setattr("evenkeel.jobs.data.readers.chunk._CHUNK_ROWS", 100)
    pyarrow.parquet.write_table(pa.table({"x": X, "label": Y}).sort_by("label"), tmp_path / "rows.parquet")
    assert "auc" in draft_job(tmp_path, tmp_path / "rows.parquet")[0].accept.at_least


def test_files_of_different_tables_are_refused(tmp_path):
    write_table(tmp_path / "all" / "a.csv", {"x": X, "label": Y})
    write_table(tmp_path / "all" / "b.csv", {"film": ITEM, "year": USER})
    with pytest.raises(InputError, match="have different columns"):
        draft_job(tmp_path, tmp_path / "all")


@settings(max_examples=10)
@given(st.lists(st.integers(0, 900), min_size=1, max_size=4).filter(lambda sizes: sum(sizes) > 400))
def test_a_sample_is_bounded_even_and_in_order(tmp_path_factory, monkeypatch, sizes):
    monkeypatch.setattr(sampling, "_KEPT_ROWS", 300)
    folder = tmp_path_factory.mktemp("parts")
    for number, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        pyarrow.parquet.write_table(pa.table({"n": rows}), folder / f"{number}.parquet")
    source = Files(files=[str(folder)])
    table = sampling.take_sample(find_files(source), source, None)
    rows = table.columns["n"].numbers
    assert (table.rows, table.is_whole, (np.diff(rows) > 0).all()) == (sum(sizes), False, True)
    assert 240 < len(rows) < 360
    assert rows.mean() == pytest.approx(sum(sizes) / 2, rel=0.15)


def test_the_baseline_is_the_logistic_regression_of_scikit_learn():
    labels = (np.random.default_rng(0).logistic(size=ROWS) < X + normal(5)[USER]).astype(int)
    features = [
        (sample.ColumnSample(kind, pa.array(cells), NumberFormat()), Guess({"kind": kind}, ""))
        for kind, cells in (("number", X), ("id", USER))
    ]
    inputs, is_held = np.c_[X, np.eye(70)[USER]], evidence._hold_out(np.arange(ROWS))
    model = LogisticRegression().fit(inputs[~is_held], labels[~is_held])
    expected = roc_auc_score(labels[is_held], model.decision_function(inputs[is_held]))
    assert evidence.logistic_regression(features, labels, np.arange(ROWS)).value == pytest.approx(
        expected, abs=0.005
    )


@pytest.mark.parametrize(
    ("location", "is_folder"),
    [
        ("/lake/clicks.csv.gz", False),
        ("/lake/clicks/", True),
        ("/lake/clicks.parquet", True),
        ("/lake/clicks/*.parquet", True),
        ("/lake/clicks/**/part-[0-9].csv", True),
        ("/lake/clicks/dt=2026-03-01", True),
        ("/lake/clicks/2026/03/01/07.csv", False),
        ("/lake/clicks/dt=2026-03-01/part-00000.parquet", False),
        ("/lake/clicks/part-r-00000-5d1f.snappy.parquet", False),
        ("s3://logs/clicks", True),
        ("s3://clicks/dt=*/", True),
    ],
)
def test_a_job_is_named_after_its_table(location, is_folder):
    assert name_job(location, is_folder=is_folder) == "clicks"


CELLS = [
    ["0", "1"],
    ["1", ""],
    ["a", "b", "c"],
    ["1", "2", "3", "4.5", "?"],
    ["inf", "1e39", "-1"],
    ["one two three four", "two three five six", "", "seven eight two one"],
    ["1 2", "3 4.5", ""],
    ["a|b", "|", "c"],
    ["2024-01-31", "2024-02-01", ""],
    [""],
    [str(number) for number in range(80)],
]


@settings(max_examples=25)
@given(
    st.dictionaries(
        st.sampled_from(["label", "user", "item", "rating", "question", "a", "b"]),
        st.sampled_from(CELLS),
        min_size=1,
    ),
    st.sampled_from([1, 2, 9, 120]),
    st.sampled_from([{}, {"no_label": True}, {"label": "rating"}, {"label_by_file": True}]),
)
def test_any_table_gets_a_valid_job_or_a_message(tmp_path_factory, pools, rows, flags):
    folder, random = tmp_path_factory.mktemp("any"), np.random.default_rng(0)
    path = write_table(folder / "rows.csv", {name: random.choice(pool, rows) for name, pool in pools.items()})
    try:
        job, text = draft_job(folder, path, **flags)
    except InputError:
        assert not (folder / "job.yaml").exists()
    else:
        assert set(pools) - {job.data.label.column} <= {*kinds(job), *unused_columns(text)}
