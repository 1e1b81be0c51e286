"""Each metric against scikit-learn or a case worked by hand, with the rows spread over ranks."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from evenkeel.jobs.data.features import Feature, Layout, Rows
from evenkeel.jobs.metrics import per_user, ranks, retrieval
from evenkeel.jobs.metrics.binary import Auc, BinaryAccuracy, LogLoss
from evenkeel.jobs.metrics.multiclass import DomainAuc, LabelledRowsOnly, MulticlassAccuracy
from evenkeel.jobs.metrics.tokens import Perplexity
from evenkeel.monitor.common.metric_names import display_name, headline, merit
from support.common import SMALL_LOG, small_job
from support.models import fresh_trainer, on_trainers
from support.thread_ranks import on_ranks

LAYOUT = Layout([Feature(name="user", kind="id", table="user", vocabulary_size=50)])
SIZE = 600


def rows_with(labels, weights=1.0, users=2):
    rows = Rows.blank(LAYOUT, len(labels))
    rows.labels[:], rows.weights[:], rows.ids[:, 0] = labels, weights, users
    return rows


def over_three_ranks(make, rows, **predictions):
    def work(world):
        metric, mine = make(), slice(world.rank, None, 3)
        metric.update(rows[mine], {name: values[mine] for name, values in predictions.items()})
        return metric.result(world)

    first, *others = on_ranks(3, work)
    assert others == [first, first]
    return first


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_binary_metrics(random):
    logits = random.normal(size=SIZE).astype(np.float32)
    rows = rows_with(logits + random.logistic(size=SIZE) > 0.5, random.random(SIZE))
    labels, weights, chances = rows.labels, {"sample_weight": rows.weights}, 1 / (1 + np.exp(-logits))
    auc, loss, decisions = (
        over_three_ranks(kind, rows, output=logits) for kind in (Auc, LogLoss, BinaryAccuracy)
    )
    assert auc.values["auc"] == pytest.approx(sk.roc_auc_score(labels, logits, **weights))
    assert loss.values["logloss"] == pytest.approx(sk.log_loss(labels, chances, **weights))
    assert decisions.values == pytest.approx(
        {
            "calibration": (chances @ rows.weights) / (labels @ rows.weights),
            "accuracy": sk.accuracy_score(labels, logits >= 0, **weights),
            "precision": sk.precision_score(labels, logits >= 0, **weights),
            "recall": sk.recall_score(labels, logits >= 0, **weights),
        }
    )
    np.testing.assert_allclose(decisions.confusion, sk.confusion_matrix(labels, logits >= 0, **weights), 1e-5)


def test_multiclass_metrics_skip_rows_without_a_label(random):
    logits = random.normal(size=(SIZE, 5)) - [0, 0, 0, 99, 99]
    rows = rows_with(random.integers(-1, 4, size=SIZE), random.random(SIZE))
    found = over_three_ranks(lambda: LabelledRowsOnly(MulticlassAccuracy("abcde")), rows, logits=logits)
    has = rows.labels >= 0
    pair, weights = (rows.labels[has], logits.argmax(axis=1)[has]), {"sample_weight": rows.weights[has]}
    precision, recall, *_ = sk.precision_recall_fscore_support(
        *pair, average="macro", zero_division=0, **weights
    )
    assert found.values == pytest.approx(
        {"accuracy": sk.accuracy_score(*pair, **weights), "precision": precision, "recall": recall}
    )
    np.testing.assert_allclose(found.confusion, sk.confusion_matrix(*pair, labels=range(5), **weights), 1e-5)


def test_the_domain_auc(random):
    domains = random.integers(3, size=SIZE)
    logits = random.normal(size=(SIZE, 3)) + np.eye(3)[domains]
    found = over_three_ranks(
        lambda: DomainAuc(LAYOUT, "user", 3),
        rows_with(np.zeros(SIZE), users=domains + 2),
        domain_logits=logits,
    )
    shares = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    assert found.values["domain_auc"] == pytest.approx(sk.roc_auc_score(domains, shares, multi_class="ovr"))


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4), st.booleans(), st.integers(1, 3)), min_size=1)
)
def test_the_per_user_auc_is_the_mean_of_each_users_own(rows):
    users, scores, labels, weights = np.array(rows, np.float64).T
    each = [
        (sk.roc_auc_score(labels[own], scores[own], sample_weight=weights[own]), weights[own].sum())
        for own in (users == user for user in set(users))
        if len(set(labels[own])) == 2
    ]
    expected = pytest.approx(np.average([a for a, _ in each], weights=[w for _, w in each])) if each else None
    assert per_user.user_auc_and_mrr(users, scores, labels, weights)[0] == expected


def test_a_users_rows_meet_across_ranks_and_unknown_users_are_nobody():
    # User 2 finds a positive first. User 3 finds one third, after a tie. User 4 has no negative, and 1 is unknown.
    users, labels = [2, 2, 3, 3, 3, 4, 1, 1], [1, 0, 0, 0, 1, 1, 1, 0]
    outputs = np.array([9, 1, 5, 4, 4, 0, 0, 9], np.float32)
    context = SimpleNamespace(
        layout=LAYOUT,
        validation=SimpleNamespace(size=8, rows=SimpleNamespace(history_owner=lambda name: None)),
    )
    found = over_three_ranks(
        lambda: per_user.PerUserRanking(context, ["user"]), rows_with(labels, 1, users), output=outputs
    )
    assert found.values == pytest.approx({"user_auc": (2 * 1 + 3 * 0.25) / 5, "user_mrr": (1 + 1 / 3) / 2})


def test_perplexity_counts_tokens_and_not_rows():
    tokens, losses, right = np.array([1.0, 3, 4]), np.log([2.0, 4, 2]), np.array([1.0, 2, 4])
    found = over_three_ranks(
        lambda: Perplexity(with_exact_match=True),
        rows_with([0] * 3),
        tokens=tokens,
        loss=losses,
        correct_tokens=right,
    )
    assert found.values == pytest.approx(
        {"perplexity": 2 ** (11 / 8), "logloss": 11 / 8 * math.log(2), "accuracy": 7 / 8, "exact": 2 / 3}
    )


def test_retrieval_metrics_rank_each_distinct_item_id_including_those_that_training_lacks(
    tmp_path, monkeypatch
):
    columns = SMALL_LOG.columns()
    job = small_job(tmp_path, columns)
    later = {name: values[:500].astype(object) for name, values in columns.items()}
    # Three new items, of which two look alike to the model and so tie.
    later["item"][:3], later["category"][:3], later["price"][:3] = ["a", "b", "c"], "new", [1.5, 1.5, 3.5]
    later["clicked"][:3] = 1
    small_job(tmp_path / "later", later)
    overrides = [
        "model.loss=softmax",
        "model.top_k=[3, 10]",
        "model.rank_new_items=true",
        f"data.validation={tmp_path}/later/clicks.csv",
    ]
    trainer = fresh_trainer(job, *overrides)
    validation = trainer.data.validation["validation"]
    rows = validation.rows.read(np.arange(500))
    found = trainer.predict(rows)
    _, firsts, truths = np.unique(later["item"].astype(str), return_index=True, return_inverse=True)
    assert len(firsts) == 43
    clicked = rows.labels > 0
    logits, truths = (found["user"] @ found["item"][firsts].T)[clicked], truths[clicked]
    wanted, shares = np.eye(43)[truths], np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    expected = {"logloss": sk.log_loss(wanted, shares), "ranked_rows": clicked.sum()}
    # A tie counts against the row.
    logits = logits - 1e-5 * wanted
    expected["mrr"] = sk.label_ranking_average_precision_score(wanted, logits)
    for k in (3, 10):
        expected[f"recall_at_{k}"] = sk.top_k_accuracy_score(truths, logits, k=k, labels=range(43))
        expected[f"ndcg_at_{k}"] = sk.ndcg_score(wanted, logits, k=k)
    scores = trainer.evaluate(validation).values
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)

    # A large catalogue is split between the ranks, and ranked block by block.
    monkeypatch.setattr(retrieval, "MAX_HELD_ITEMS", 42)
    monkeypatch.setattr(retrieval, "_ITEMS_AT_ONCE", 5)
    monkeypatch.setattr(ranks, "_PAIRS_AT_ONCE", 1000)
    for report in on_trainers(job, overrides, 3, lambda own: own.evaluate(own.data.validation["validation"])):
        assert {name: report.values[name] for name in expected} == pytest.approx(expected, rel=1e-4)

    monkeypatch.setattr(retrieval, "MAX_PAIRS", 43 * 250)
    monkeypatch.setattr(retrieval, "MIN_ROWS", 1)
    assert trainer.evaluate(validation).values["ranked_rows"] == pytest.approx(clicked.sum() / 2, rel=0.25)


def test_names_of_metrics():
    assert [display_name(name) for name in ("recall_at_10", "user_auc", "logloss")] == [
        "recall@10",
        "user AUC",
        "log loss",
    ]
    assert headline({"rows": 3, "perplexity": 2.0, "logloss": 0.7}) == "perplexity"
    assert merit("perplexity", 2) > merit("perplexity", 3)
    assert merit("calibration", 1.1) > merit("calibration", 0.8)
    assert merit("mrr", 0.3) > merit("mrr", 0.2)
