"""Vocabularies, normalisation, labels and bad cells."""

import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.data.features import FIRST_ID_ROW, UNKNOWN_ROW
from evenkeel.jobs.data.preprocessing.statistics import take_windows
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.loading import job_as_stored, load_stored_job
from support.data import (
    WRITERS,
    cells,
    job_file,
    prepared,
    refusal,
    training_rows,
    validation_rows,
    write_csv,
    write_parquet,
)


def column(folder, values, feature, *, labels=None, **data):
    write_csv(folder / "rows.csv", {"x": values, "label": labels or [n % 2 for n in range(len(values))]})
    return prepared(folder, {"x": feature}, **data)


def test_held_out_rows_do_not_leak_into_vocabularies_or_statistics(tmp_path):
    write_csv(
        tmp_path / "rows.csv", {"id": range(100), "x": [n**2 for n in range(100)], "label": [0, 1] * 50}
    )
    data = prepared(tmp_path, {"id": "id", "x": "number"}, validation=0.2)
    kept, held = training_rows(data), validation_rows(data)
    assert (len(kept), len(held), len({*kept.keys, *held.keys})) == (80, 20, 100)
    assert data.layout.features["id"].vocabulary_size == FIRST_ID_ROW + 80
    assert set(cells(data, "id", held)) == {UNKNOWN_ROW}
    squares = kept.keys**2
    assert cells(data, "x", held) == pytest.approx((held.keys**2 - squares.mean()) / squares.std(), abs=1e-6)


def test_validation_files_do_not_leak_into_vocabularies_or_statistics(tmp_path):
    (tmp_path / "late.csv").write_text("label,x\n1,b\n0,new\n")
    (tmp_path / "odd.csv").write_text("x\n-5\n")
    sets = {"late": "late.csv", "odd": {"files": "odd.csv", "label": 1, "weight": 3}, "same": "rows.csv"}
    data = column(tmp_path, ["b", "a"], "id", validation={"sets": sets})
    assert cells(data, "x", validation_rows(data, "late")) == [3, UNKNOWN_ROW]
    odd = validation_rows(data, "odd")
    assert (odd.ids.tolist(), odd.labels.tolist(), odd.weights.tolist()) == ([[UNKNOWN_ROW]], [1], [3])
    assert data.remarks == [
        f"{tmp_path}/rows.csv is trained on too, so the metrics of same will be too optimistic."
    ]


@pytest.mark.parametrize(
    ("normalize", "values", "expected"),
    [
        ("standard", [1, 3, "", "NA"], [-1, 1, 0, 0]),
        ("minmax", [2, 4, 10, "null"], [0, 0.25, 1, 10 / 24]),
        ("none", [2, "", 4], [2, 3, 4]),
        ("log", [-1, 0, 1], [-math.sqrt(1.5), 0, math.sqrt(1.5)]),
        ("standard", [0.1] * 3, [0] * 3),
        ("minmax", [7, 7], [0, 0]),
        ("log", ["", ""], [0, 0]),
        ("standard", [3e38, -3e38], [1, -1]),
    ],
)
def test_normalisation(tmp_path, normalize, values, expected):
    data = column(tmp_path, values, {"kind": "number", "normalize": normalize})
    assert cells(data, "x") == pytest.approx(expected, abs=1e-6)
    assert data.missing["x"] == sum(isinstance(value, str) for value in values)


@pytest.mark.parametrize("bad", ["inf", "-Infinity", "1e39", "twelve", "1.2.3", "0x10"])
def test_a_bad_number_quarantines_its_row(tmp_path, bad):
    data = column(tmp_path, [1, 3] * 50 + [bad], "number")
    assert [(f.file, f.line, f.column) for f in data.row_errors] == [(f"{tmp_path}/rows.csv", 102, "x")]
    assert (data.invalid_rows, cells(data, "x")) == (1, [-1, 1] * 50)


def test_over_one_percent_of_bad_rows_is_refused(tmp_path):
    write_csv(tmp_path / "rows.csv", {"x": ["inf", "word"] + [1] * 98, "label": [0, 1] * 50})
    message = refusal(tmp_path, {"x": "number"})
    assert "2 of 100 rows cannot be used" in message
    assert "rows.csv, line 3, column x: 'word' is not a finite number" in message


def test_a_list_of_numbers_of_another_length_is_quarantined(tmp_path):
    data = column(tmp_path, ["1 2", "[3, 4]"] * 50 + ["1 2 3", ""], {"kind": "numbers", "normalize": "none"})
    assert [(row_error.line, row_error.problem) for row_error in data.row_errors] == [
        (102, "is not 2 numbers long")
    ]
    assert cells(data, "x")[-3:] == [[1, 2], [3, 4], [2, 3]]


def test_an_empty_id_column_is_unknown(tmp_path):
    data = column(tmp_path, ["", "NULL"], "id")
    assert cells(data, "x") == [UNKNOWN_ROW] * 2
    assert "x is empty in all training rows" in data.remarks[0]


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.h5", "part-0", "rows.parquet"])
def test_unsigned_64_bit_ids_stay_apart(tmp_path, name):
    ids = [2**64 - 2, 2**64 - 1]
    typed = {"rows.parquet": pa.array(ids, pa.uint64()), "rows.h5": np.array(ids, np.uint64)}
    WRITERS[name](tmp_path / name, {"x": typed.get(name, ids), "label": [0, 1]})
    data = prepared(tmp_path, {"x": "id"}, name)
    assert [data.train.cell(row, "x")[1] for row in (0, 1)] == list(map(str, ids))


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet", "rows.xlsx", "rows.tfrecord"])
def test_ids_that_a_float_has_merged_are_refused(tmp_path, name):
    WRITERS[name](tmp_path / name, {"x": [1.8446744e19, 5.0], "label": [0, 1]})
    assert "lost digits" in refusal(tmp_path, {"x": "id"}, name)


def test_spellings_of_one_id(tmp_path):
    values = ["17", "17.0", " 17 ", "-17", "caf\xe9", "cafe\u0301", "True", "true", "1e3"]
    assert cells(column(tmp_path, values, "id"), "x") == [3, 3, 3, 2, 5, 5, 6, 6, 4]


@pytest.mark.parametrize(
    ("labels", "rule"),
    [
        ([-1, 1], {}),
        (["0.0", "1.0"], {}),
        (["No", " yes"], {}),
        ([False, True], {}),
        ([3.5, 4], {"at_least": 4}),
        ([4, 4.1], {"at_least": 4.1}),
        (["hadron", "Gamma"], {"positive": "gamma"}),
        (["1", "2.0"], {"positive": 2}),
    ],
)
def test_labels(tmp_path, labels, rule):
    data = column(tmp_path, ["a", "b"], "id", labels=labels, label={"column": "label", **rule})
    assert training_rows(data).labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("labels", "rule", "expected"),
    [
        ([1, 3, 5], {}, "label: {column: label, at_least: 5}"),
        (["g", "h", "g"], {}, "set data.label.positive"),
        (["g", "h", "g"], {"positive": "x"}, "No training row is positive"),
        ([0, 1, ""], {}, "line 4, column label: the label is missing"),
    ],
)
def test_labels_that_need_a_rule(tmp_path, labels, rule, expected):
    write_csv(tmp_path / "rows.csv", {"x": "abc", "label": labels})
    assert expected in refusal(tmp_path, {"x": "id"}, label={"column": "label", **rule})


def test_lists_keep_their_last_ids_and_drop_padding(tmp_path):
    data = column(
        tmp_path, ["z|a|b|0", "['b', 'c']", "", "0 0"], {"kind": "ids", "max_length": 2, "missing": 0}
    )
    assert cells(data, "x") == [[2, 3], [3, 4], [0, 0], [0, 0]]
    assert data.layout.features["x"].vocabulary_size == FIRST_ID_ROW + 3


def test_values_that_mean_missing(tmp_path):
    feature = {"kind": "number", "normalize": "none", "missing": [-999, "?", "inf"]}
    data = column(tmp_path, [1, "-999.0", "?", 3], feature)
    assert (cells(data, "x"), data.missing) == ([1, 2, 2, 3], {"x": 2})
    assert cells(column(tmp_path, [1, "inf", 3], feature), "x") == [1, 2, 3]


def test_a_shared_table_counts_ids_over_all_its_features(tmp_path):
    write_csv(tmp_path / "rows.csv", {"item": "abc", "seen": ["b", "d d", "e"], "label": [0, 1, 0]})
    features = {"seen": {"kind": "ids", "table": "item"}, "item": {"kind": "id", "min_count": 2, "dim": 3}}
    data = prepared(tmp_path, features)
    assert (cells(data, "item"), cells(data, "seen")) == ([1, 2, 1], [[2, 0], [3, 3], [1, 0]])
    assert [feature.shape for feature in data.layout.features.values()] == [(3,), (3,)]


def test_hashed_ids_have_fixed_rows(tmp_path):
    """The buckets are those of the example in the documentation of tf.strings.to_hash_bucket_fast."""
    data = column(tmp_path, ["Hello", "TensorFlow", "2.x", ""], {"kind": "id", "hash_buckets": 3})
    assert cells(data, "x") == [FIRST_ID_ROW + 0, FIRST_ID_ROW + 2, FIRST_ID_ROW + 2, UNKNOWN_ROW]


def test_buckets(tmp_path):
    data = column(tmp_path, [*range(8), ""], {"kind": "number", "buckets": 4})
    assert cells(data, "x") == [2, 2, 3, 3, 4, 4, 5, 5, UNKNOWN_ROW]
    assert (data.layout.features["x"].vocabulary_size, data.layout.features["x"].shape) == (6, (4,))
    data = column(tmp_path, [-5, 0.1, 0.2, 99], {"kind": "number", "buckets": [0.1, 10]})
    assert cells(data, "x") == [2, 3, 3, 4]


@pytest.fixture
def wide(tmp_path):
    columns = {"I1": [1, 2], "I2": [3, 4], "I10": [5, ""], "label": [0, 1], "C1": "ab", "C2": "cd"}
    write_csv(tmp_path / "rows.csv", columns | {"seen_2": ["x", -1], "seen_1": ["y", "x"]})
    return tmp_path


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({"i*": "number"}, {"I1": "number", "I2": "number", "I10": "number"}),
        ({"I2..C1": "id"}, {"I2": "id", "I10": "id", "C1": "id"}),
        ({"I*": "number", "I2": "id"}, {"I1": "number", "I10": "number", "I2": "id"}),
        (
            {"C*": "id", "*": {"kind": "ids", "exclude": ["I*", "seen_1"]}},
            {"C1": "id", "C2": "id", "seen_2": "ids"},
        ),
    ],
)
def test_a_pattern_declares_many_features(wide, features, expected):
    job = load_job(job_file(wide, features))
    assert [(name, feature.kind) for name, feature in job.model.user.items()] == list(expected.items())
    (wide / "stored.yaml").write_text(job_as_stored(job))
    assert load_stored_job(wide / "stored.yaml").model_dump() == job.model_dump()


def test_columns_are_gathered_into_lists(wide):
    dense = {"kind": "numbers", "columns": "I1..I10", "normalize": "none"}
    data = prepared(wide, {"dense": dense, "seen": {"kind": "ids", "columns": "seen_*", "missing": -1}})
    assert cells(data, "dense") == [[1, 3, 5], [2, 4, 5]]
    assert cells(data, "seen") == [[2, 3], [2, 0]]


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({"z*": "id"}, "No column matches z*"),
        ({"C2..C1": "id"}, "runs backwards"),
        ({"C1..C3": "id"}, "names no column C3"),
        ({"lab*": "id"}, "have another use"),
        (
            {"x": {"kind": "numbers", "columns": ["I1", "C1"]}},
            "line 2, column C1: 'a' is not a finite number",
        ),
    ],
)
def test_patterns_that_do_not_fit(wide, features, expected):
    assert expected in refusal(wide, features)


def test_limits_on_lists(tmp_path):
    write_parquet(
        tmp_path / "rows.parquet", {"x": [[1], [1] * 100_001], "y": [[0.5] * 10_001] * 2, "label": [0, 1]}
    )
    assert "line 2, column x: a list of more than 100,000" in refusal(tmp_path, {"x": "ids"}, "rows.parquet")
    assert "10,001 numbers a row" in refusal(tmp_path, {"y": "numbers"}, "rows.parquet")


@given(st.lists(st.integers(0, 99), max_size=12), st.lists(st.integers(0, 12)), st.integers(1, 15))
def test_take_windows_copies_the_values_from_each_start(values, starts, width):
    starts = [min(start, len(values)) for start in starts]
    found = take_windows(np.array(values, np.int32), np.array(starts, np.int32), width)
    assert found.shape == (len(starts), width)
    for row, start in zip(found.tolist(), starts, strict=True):
        assert row[: len(values) - start] == values[start : start + width]
