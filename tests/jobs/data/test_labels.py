"""Classes, clicks without labels, rows without labels, and domains."""

import numpy as np
import pytest

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.loading import job_as_stored, load_stored_job
from evenkeel.launcher.commands.data import check
from support.data import cells, classifier, job_file, prepared, refusal, training_rows, write_csv

MODEL = classifier({"x": "number"})
CLICKS = {"kind": "dssm", "user": {"u": "id"}, "item": {"i": "id"}, "loss": "softmax"}


def labelled(folder, labels, name="rows.csv"):
    write_csv(folder / name, {"x": range(len(labels)), "label": labels})


@pytest.mark.parametrize(
    ("labels", "rule", "classes", "expected"),
    [
        (["dog", " cat", "none", "dog"], {}, ["cat", "dog", "none"], [1, 0, 2, 1]),
        ([10, "9.0", 2, 9], {}, ["2", "9", "10"], [2, 1, 0, 1]),
        ([1, 2], {}, ["1", "2"], [0, 1]),
        ([1, -1], {}, ["0", "1"], [1, 0]),
        (["Yes", "no", "TRUE"], {}, ["0", "1"], [1, 0, 1]),
        ([5, 3, 4], {"at_least": 4}, ["0", "1"], [1, 0, 1]),
        (["g", "h", "e"], {"positive": "g"}, ["not g", "g"], [1, 0, 0]),
    ],
)
def test_classes(tmp_path, labels, rule, classes, expected):
    labelled(tmp_path, labels)
    data = prepared(tmp_path, model=MODEL, label={"column": "label", **rule})
    assert (data.classes, training_rows(data).labels.tolist()) == (classes, expected)
    assert data.class_rows == np.bincount(expected).tolist()


def test_classes_that_look_alike_are_pointed_out(tmp_path):
    labelled(tmp_path, ["Good.", "bad", "good"])
    (remark,) = prepared(tmp_path, model=MODEL).remarks
    assert remark.startswith("'Good.' and 'good' count as two classes")


def test_a_stray_word_among_two_valued_labels_is_no_class(tmp_path):
    labelled(tmp_path, [0, 1] * 100 + ["oops"])
    data = prepared(tmp_path, model=MODEL)
    assert (data.classes, [row_error.line for row_error in data.row_errors]) == (["0", "1"], [202])


def test_an_unknown_class_in_a_validation_set_is_quarantined(tmp_path, capsys):
    labelled(tmp_path, list("abca"))
    labelled(tmp_path, [*"ab" * 100, "d", ""], "late.csv")
    data = prepared(tmp_path, model=MODEL, validation="late.csv")
    assert [row_error.problem for row_error in data.row_errors] == [
        "the label is no class of the training rows",
        "the label is missing",
    ]
    check(tmp_path / "job.yaml")
    assert "train: 4 rows from 1 file, 3 classes: 50.0% a, 25.0% b, 25.0% c\n" in capsys.readouterr().out


def test_balance_weighs_classes_equally_and_ignores_unlabelled_rows(tmp_path):
    labelled(tmp_path, list("aaaaaabb"))
    write_csv(tmp_path / "more.csv", {"x": [1]})
    train = [
        {"files": "rows.csv", "domain": "simulated"},
        {"files": "more.csv", "label": "c", "domain": "simulated"},
        {"files": "more.csv", "labelled": False, "domain": "real", "weight": 7},
    ]
    data = prepared(tmp_path, model=MODEL | {"adversary": {}}, train=train, balance=True)
    rows = training_rows(data)
    assert rows.labels.tolist() == [0] * 6 + [1, 1, 2, -1]
    assert rows.weights.tolist() == [0.5] * 6 + [1.5, 1.5, 3, 7]
    assert (data.class_rows, data.unlabelled_rows) == ([6, 2, 1], 1)
    assert cells(data, "domain") == [3] * 9 + [2]


def test_a_domain_comes_from_its_column_or_its_source(tmp_path):
    write_csv(tmp_path / "rows.csv", {"x": [1, 2], "site": ["a", "c"], "label": [0, 1]})
    labelled(tmp_path, [1], "more.csv")
    train = [{"files": "more.csv", "domain": "b"}, "rows.csv"]
    data = prepared(tmp_path, model=MODEL | {"adversary": {"column": "site"}}, train=train)
    assert cells(data, "domain") == [3, 2, 4]


def test_a_log_of_clicks_needs_no_label(tmp_path):
    write_csv(tmp_path / "a.csv", {"u": [1, 2], "i": [3, 4]})
    job = load_job(job_file(tmp_path, model=CLICKS, train="?.csv"))
    (tmp_path / "stored.yaml").write_text(job_as_stored(job))
    for data in (Dataset(job), Dataset(load_stored_job(tmp_path / "stored.yaml"))):
        assert (training_rows(data).labels.tolist(), data.class_rows) == ([1, 1], [0, 2])
        assert data.remarks == ["The training files have no column label, so every row counts as a click."]
    assert "no column liked" in refusal(tmp_path, model=CLICKS, train="a.csv", label="liked")
    write_csv(tmp_path / "b.csv", {"u": [1, 2], "i": [3, 4], "label": [0, 1]})
    assert training_rows(prepared(tmp_path, model=CLICKS, train="b.csv")).labels.tolist() == [0, 1]
    assert "a.csv has no column label" in refusal(tmp_path, model=CLICKS, train="?.csv")


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        ("aa", {}, "All training rows are of the class a"),
        (range(1001), {}, "over 1,000 classes"),
        ("abcd", {"downsample": {"negatives": 0.99}}, "are for two classes, and there are 4"),
        ("ab", {"validation": {"files": "rows.csv", "label": "z"}}, "label z, and the classes are a, b"),
        ("ab", {"train": {"files": "rows.csv", "labelled": False}}, "No training row has a label"),
        ("ab", {"train": {"files": "rows.csv", "domain": "a"}}, "no domain head"),
        ("ab", {"model": {"kind": "language_model"}, "balance": True}, "Remove data.balance"),
        (
            "01",
            {"model": None, "train": {"files": "rows.csv", "label": 2}},
            "label 2, and the classes are 0, 1",
        ),
        ("01", {"model": None, "train": {"files": "rows.csv", "labelled": False}}, "is for a classifier"),
    ],
)
def test_refusals(tmp_path, labels, options, expected):
    labelled(tmp_path, list(labels))
    assert expected in refusal(tmp_path, {"x": "number"}, **{"model": MODEL} | options)


@pytest.mark.parametrize(
    ("common", "rare", "x", "lost"),
    [
        (["0"], "1", "oops", "1"),
        (["1"], "0", "oops", "0"),
        (["0"], "", 1, "1"),
        (["a", "b"], "c", "oops", "c"),
    ],
)
def test_a_class_that_is_wholly_quarantined_is_refused(tmp_path, common, rare, x, lost):
    labels = [*common * (1000 // len(common)), *[rare] * 6]
    write_csv(tmp_path / "rows.csv", {"x": [*range(1000), *[x] * 6], "label": labels})
    message = refusal(tmp_path, model=classifier({"x": "number"}))
    assert f"No usable training row is of the class {lost}" in message and "rows.csv, line 1002" in message


def test_repeated_headers_are_no_class(tmp_path):
    write_csv(
        tmp_path / "rows.csv", {"x": [*range(1000), *["x"] * 6], "label": [*"ab" * 500, *["label"] * 6]}
    )
    assert prepared(tmp_path, model=classifier({"x": "number"})).classes == ["a", "b"]
