"""Which label and which model `init` drafts, and where it asks instead."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.monitor.common.errors import InputError
from support.common import evenkeel
from support.drafts import (
    COIN,
    ITEM,
    RATING,
    ROWS,
    SECONDS,
    USER,
    X,
    Y,
    draft_job,
    draft_table,
    kinds,
    normal,
    sentences,
    unused_columns,
    write_table,
)

HASHES = np.char.mod("%08x", ITEM * 7919 + 0xA0000000)
QUESTIONS = sentences(1, 6)
ANSWERS = np.char.add(np.char.add(sentences(2, 4), " "), QUESTIONS)


@pytest.mark.parametrize(
    ("columns", "label"),
    [
        pytest.param([Y, (X * 9).astype(int), np.where(COIN, "", "3"), HASHES], "c1", id="Criteo"),
        pytest.param([X, np.array(["F", "M"])[COIN], np.array(["<=50K", ">50K"])[Y]], "c3", id="Adult"),
        pytest.param([np.char.mod("%.6e", Y), X, *map(normal, range(10, 18))], "c1", id="HIGGS"),
        pytest.param(
            [np.array(["ham", "spam"])[Y], np.char.add(QUESTIONS, np.where(Y & COIN, " win", ""))],
            "c1",
            id="SMS",
        ),
        pytest.param(
            [(X * 30 + 128).astype(int), (X * 20 + normal(5) * 20).astype(int), Y + 1], "c3", id="pixels"
        ),
        pytest.param(
            {"рост": X, "класс": np.array(["нет", "да"])[Y], "вес": normal(5)}, "класс", id="Russian"
        ),
        pytest.param({"a": X[np.argsort(Y)], "Ergebnis": np.sort(Y)}, "Ergebnis", id="sorted"),
        pytest.param(
            {"Survived": Y, "Fare": X, "Embarked": np.array(["S", "C"])[COIN]}, "Survived", id="Titanic"
        ),
    ],
)
def test_the_label_of_a_table(tmp_path, columns, label):
    job, text = draft_table(tmp_path, columns, "\t")
    data = Dataset(job)
    assert (job.model.kind, job.data.label.column, data.train.size, data.invalid_rows) == (
        "classifier",
        label,
        ROWS,
        0,
    )
    assert "Confidence: low" not in text
    assert job.train.early_stopping


@pytest.mark.parametrize(
    ("columns", "candidates"),
    [
        pytest.param({"crime": X, "river": COIN, "medv": X * 5 + 20}, ["medv", "river"], id="regression"),
        pytest.param({"x": X, "y": normal(5), "z": normal(6), "price": ITEM}, ["price"], id="coordinates"),
        pytest.param(
            {"value": X, "coast": np.array(["a", "b", "c"])[Y + COIN]}, ["value", "coast"], id="amount"
        ),
        pytest.param([np.array(["e", "p"])[Y], X, Y + COIN], ["c1", "c3"], id="both ends"),
        pytest.param(
            {"user": USER, "item": ITEM, "click": Y, "bought": Y & COIN}, ["click", "bought"], id="two"
        ),
        pytest.param({"user": USER, "item": ITEM, "mobile": COIN}, ["mobile"], id="flag in a log"),
        pytest.param({"user": USER, "item": ITEM, "puan": RATING}, ["puan"], id="unknown name in a log"),
        pytest.param({"a": X, "b": normal(5), "weekend": COIN}, ["weekend"], id="unpredictable"),
        pytest.param({"height": (X * 20).astype(int), "weight": (X * 25).astype(int)}, [], id="no ids"),
        pytest.param({"a": X, "label": [1] * ROWS}, [], id="one class"),
    ],
)
def test_a_guess_between_several_is_a_question(tmp_path, columns, candidates):
    with pytest.raises(InputError, match="--label COLUMN") as caught:
        draft_table(tmp_path, columns)
    assert all(f"{name} (" in str(caught.value) for name in candidates)
    assert not (tmp_path / "job.yaml").exists()


@pytest.mark.parametrize(
    ("columns", "delimiter"),
    [
        ([USER, np.char.mod("%07d", ITEM), RATING, SECONDS], "::"),
        ([np.char.mod("u%d", USER), HASHES, RATING / 1, SECONDS * 1000], ","),
        ({"kişi": USER, "yapim": ITEM, "puan": RATING, "zaman": SECONDS}, ";"),
        ({"用户ID": USER, "电影ID": ITEM, "评分": RATING, "时间": SECONDS}, ","),
    ],
)
def test_ratings_are_the_label_and_the_time_is_no_feature(tmp_path, columns, delimiter):
    job, text = draft_table(tmp_path, columns, delimiter)
    user, item, rating, _ = columns if isinstance(columns, dict) else ("c1", "c2", "c3", "c4")
    assert (list(job.model.user), list(job.model.item), job.model.loss) == ([user], [item], "logistic")
    assert (job.data.label.column, job.data.label.at_least, list(unused_columns(text).values())) == (
        rating,
        np.median(RATING),
        ["a time"],
    )
    assert job.train.optimizer.embedding_l2_per_id and not job.train.table_optimizer.weight_decay


def test_ratings_that_nothing_predicts_get_a_ranking(tmp_path):
    job, text = draft_table(tmp_path, [USER, ITEM, np.random.default_rng(0).permutation(RATING), SECONDS])
    assert (job.data.label.column, job.model.loss, list(job.accept.at_least)) == (
        "c3",
        "softmax",
        ["recall_at_10"],
    )
    assert "Confidence: low" in text
    assert job.model.unknown_rates() == {"c1": 0.1} and "recency: {time: c4" in text


def test_an_outcome_that_is_not_the_label_is_no_feature(tmp_path):
    columns = {"user": USER, "item": ITEM, "rating": RATING, "click": Y, "price": normal(5)[ITEM]}
    job, text = draft_table(tmp_path, columns, no_label=True)
    assert (list(job.model.item), list(unused_columns(text))) == (["item", "price"], ["rating", "click"])


@pytest.mark.parametrize("names", [("question", "answer"), ("问", "答"), None])
def test_two_texts_get_a_matcher_with_one_table(tmp_path, names):
    texts = [np.char.add(QUESTIONS, "?"), np.char.add(ANSWERS, ".")]
    job, text = draft_table(tmp_path, dict(zip(names, texts, strict=True)) if names else texts, "\t")
    query, answer = names or ("c1", "c2")
    assert (job.model.item[answer].table, job.model.loss, Dataset(job).train.size) == (query, "softmax", ROWS)
    assert "token overlap reaches recall@10 1.000" in text


@pytest.mark.parametrize(
    ("second", "kind"),
    [
        (np.where(Y, ANSWERS, sentences(3, 10)), "dssm"),
        (np.char.add(sentences(3, 10), np.where(Y & COIN, " good", "")), "classifier"),
    ],
)
def test_two_labelled_texts_are_matched_only_if_their_overlap_tells_the_label(tmp_path, second, kind):
    assert draft_table(tmp_path, {"a": QUESTIONS, "b": second, "label": Y})[0].model.kind == kind


def test_vectors_in_tabs_are_matched_and_none_of_their_numbers_is_a_label(tmp_path):
    bits = np.random.default_rng(0).integers(2, size=(3, 300, 20))
    job, text = draft_table(tmp_path, [[",".join(map(str, row)) for row in own] for own in bits], "\t")
    assert (kinds(job), job.model.loss) == ({"c1": "numbers", "c2": "numbers"}, "softmax")
    assert unused_columns(text)["c3"].startswith("20 numbers a row")
    assert "Confidence: low" in text


def test_files_are_classes_only_when_asked(tmp_path):
    for name, own in (("signal-0", 1), ("signal-1", 1), ("noise-0", 0)):
        write_table(
            tmp_path / "events" / f"{name}.csv",
            {"size": X[own == Y] + len(name) % 2 / 9, "truth": (normal(5) + 99 * own)[own == Y]},
        )
    with pytest.raises(InputError, match="--label-by-file"):
        draft_job(tmp_path, tmp_path / "events")
    job, text = draft_job(tmp_path, tmp_path / "events", label_by_file=True)
    assert [source.label for source in job.data.train] == ["noise", "signal", "signal"]
    assert (job.name, kinds(job), list(unused_columns(text))) == ("events", {"size": "number"}, ["truth"])


def test_a_class_is_not_taken_for_the_name_of_a_column(tmp_path):
    with pytest.raises(InputError, match="spam is a value in line"):
        draft_table(tmp_path, {"x": X, "kind": np.array(["ham", "spam"])[Y]}, label="spam")


def test_lists_of_items_are_no_table(tmp_path):
    (tmp_path / "train.txt").write_text("".join(f"{n} {'17 ' * (n % 9)}4\n" for n in range(50)))
    with pytest.raises(InputError, match="one row for each pair"):
        draft_job(tmp_path, tmp_path / "train.txt")


def test_the_gate_lies_between_chance_and_the_baseline(tmp_path):
    job, text = draft_table(tmp_path, {"x": X, "label": Y})
    assert "Confidence: high" in text
    assert job.accept.at_least["auc"] == pytest.approx((0.5 + 0.85) / 2, abs=0.02)


def test_a_finding_that_would_reject_the_run_is_announced(tmp_path, capsys):
    for number in range(4):
        price = np.exp(normal(number)) * (100 if number == 3 else 1)
        write_table(tmp_path / "days" / f"{number}.csv", {"x": X + number / 99, "price": price, "label": Y})
    _, text = draft_job(tmp_path, tmp_path / "days")
    assert "A run would be rejected" in capsys.readouterr().out
    assert "scale in price" in text


@pytest.mark.long
def test_a_draft_whose_label_is_noise_is_rejected(tmp_path):
    _, text = draft_table(tmp_path, {"a": X, "b": normal(5), "label": COIN})
    assert "Confidence: low" in text
    done = evenkeel("run", tmp_path / "job.yaml", "--run-dir", tmp_path / "run", status=5)
    assert "accept.at_least.auc" in done.stdout + done.stderr


@pytest.mark.long
def test_a_draft_stops_before_it_memorises_rare_ids(tmp_path):
    def rows(seed):
        random = np.random.default_rng(seed)
        x, noise = random.normal(size=ROWS), np.char.mod("h%x", random.integers(700, size=(10, ROWS)))
        labels = (random.logistic(size=ROWS) < 2 * x).astype(int)
        return {"label": labels, "x": x} | {f"C{n}": own for n, own in enumerate(noise)}

    draft_table(tmp_path, rows(0))
    evenkeel("run", tmp_path / "job.yaml", "--run-dir", tmp_path / "run")
    done = evenkeel("evaluate", tmp_path / "run", write_table(tmp_path / "new.csv", rows(1)), "--json")
    assert "since the run stopped early" in done.stderr
    assert json.loads(done.stdout)["metrics"]["auc"] > roc_auc_score(rows(1)["label"], rows(1)["x"]) - 0.02
