"""Tables that start from a file of vectors."""

import gzip

import pytest

from support.data import prepared, refusal, write_csv, write_parquet

LINES = "Paris 9 9\nthe 1 2\nparis 3 4.5\nat name@x.org 8 8\nthe 7 7\nCafé -5 6e0\nunused 0 0\n"


def feature(file, kind="text"):
    return {"t": {"kind": kind, "dim": 2, "pretrained": file}}


def vectors(data):
    rows, found = data.pretrained["t"]
    return {
        data.features.decode("t", [row]): vector for row, vector in zip(rows, found.tolist(), strict=True)
    }


@pytest.fixture(autouse=True)
def rows(tmp_path):
    write_csv(tmp_path / "rows.csv", {"t": ["the café at Paris", "17"], "label": [0, 1]})


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        ("7 2\n" + LINES.replace("\n", " \r\n")).encode("utf-8-sig"),
        gzip.compress(LINES.replace(" ", "\t").encode(), mtime=0),
    ],
    ids=["glove", "fasttext", "compressed"],
)
def test_vectors_as_text(tmp_path, content):
    (tmp_path / "words.vec").write_bytes(content)
    data = prepared(tmp_path, feature("words.vec"))
    assert vectors(data) == {"café": [-5, 6], "paris": [3, 4.5], "the": [1, 2]}
    assert data.remarks == [f"{tmp_path}/words.vec has vectors for 3 of the 5 ids of t."]
    (tmp_path / "words.vec").write_text("the 0 1\n")
    assert vectors(prepared(tmp_path, feature("words.vec"))) == {"the": [0, 1]}


def test_vectors_as_parquet(tmp_path):
    write_parquet(tmp_path / "items.parquet", {"vector": [[1.0, 2.0], [3.0, 4.0]], "id": [5, 17]})
    rows, found = prepared(tmp_path, feature("items.parquet", "id")).pretrained["t"]
    assert (rows.tolist(), found.tolist()) == ([2], [[3, 4]])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x 1 2 3\n", "line 1: the vector has 3 numbers, and the feature's `dim` is 2"),
        ("400000 300\n", "line 1: the vector has 300 numbers"),
        ("the 1 2\nx 1", "line 2: the vector has 1 number,"),
        ("x 1 2\nthe nan 1\n", "line 2: the vector holds something that is not a finite number"),
        ("1 2\nthe \0\0\0?", "is binary"),
        ("x 1 2\n", "has a vector for no id of t"),
        ("", "is empty"),
        (None, "does not exist"),
    ],
)
def test_bad_vectors_are_refused(tmp_path, content, expected):
    if content is not None:
        (tmp_path / "words.vec").write_text(content)
    message = refusal(tmp_path, feature("words.vec"))
    assert expected in message
    assert "words.vec" in message
