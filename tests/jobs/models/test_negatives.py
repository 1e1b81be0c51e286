"""The DSSM against negatives: the losses, where the negatives come from, and which row is blamed when one is bad."""

import csv

import numpy as np
import pytest
import tensorflow as tf

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.row_ids import hash_features
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.debug.replay import Replay
from evenkeel.jobs.examples.clicks import write_csv
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.models.batches import NO_KEYS, concat_rows
from evenkeel.jobs.models.dssm.batcher import NegativesBatcher
from evenkeel.jobs.models.dssm.item_index import ABSENT, ITEM, LOG_Q
from evenkeel.jobs.models.dssm.losses import DssmObjective
from evenkeel.monitor import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.recovery.incident_store import read_incident
from support.common import SMALL_LOG, brief, small_job, train_here
from support.models import assert_same_step, fresh_trainer, rows_of_step, summed_over, train_on_threads

EVERY_SOURCE = "model.negatives={batch: true, sampled: 5, file: 2}"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return small_job(tmp_path_factory.mktemp("negatives"))


class GivenVectors:
    """Stands for the towers."""

    class user:
        select_inputs = staticmethod(lambda inputs, rows: inputs)

    user_vectors = staticmethod(lambda inputs, training: tf.constant([[1.0], [2.0]]))
    item_vectors = staticmethod(
        lambda inputs, training: tf.constant([[3.0], [1.0], [3.0], [1.0], [0.5], [9.0]])
    )


def softplus(x):
    return np.log1p(np.exp(x))


# Two rows, with the items 0 and 1. They share the negatives 0, 1 and 2, and one slot is empty.
CONTEXT = [[0, 0], [1, 0], [0, np.log(1 / 2)], [1, np.log(1 / 4)], [2, np.log(1 / 8)], [ABSENT, 0]]
EXPECTED_LOSSES = {
    "softmax": [
        np.log(np.exp(3) + 4 * np.exp(1) + 8 * np.exp(0.5)) - 3,
        np.log(np.exp(2) + 2 * np.exp(6) + 8 * np.exp(1)) - 2,
    ],
    "pairwise": [
        (4 * softplus(1 - 3) + 8 * softplus(0.5 - 3)) / 12,
        (2 * softplus(6 - 2) + 8 * softplus(1 - 2)) / 10,
    ],
    "logistic": [
        softplus(-3) + (4 * softplus(1) + 8 * softplus(0.5)) / 12,
        softplus(-2) + (2 * softplus(6) + 8 * softplus(1)) / 10,
    ],
}


@pytest.mark.parametrize("loss", EXPECTED_LOSSES)
def test_each_loss_removes_accidental_hits_and_applies_the_logq_correction(job, loss):
    spec = load_job(job, [f"model.loss={loss}", "model.negatives.batch=true"]).model
    logits, losses = DssmObjective(GivenVectors, spec).train({}, tf.ones(2), tf.constant(CONTEXT, tf.float32))
    assert logits.numpy().tolist() == [3, 2]
    np.testing.assert_allclose(losses, EXPECTED_LOSSES[loss], rtol=1e-5)


def batcher_of(job, *overrides):
    loaded = load_job(job, ["model.loss=softmax", *overrides])
    return NegativesBatcher(loaded.model, Dataset(loaded), loaded.train.batch_size)


def test_the_stated_probability_of_a_negative_is_how_often_it_is_sampled(job):
    batcher = batcher_of(job, "train.batch_size=8", "model.negatives={batch: true, sampled: 6}")
    item, seen, stated = batcher.data.layout.columns["item"].start, np.zeros(42), np.zeros(42)
    for step in range(1, 601):
        batch = batcher.batch(step, rows_of_step(batcher, step), NO_KEYS)
        shared = 8 + np.flatnonzero(batch.context[8:, ITEM] != ABSENT)
        assert len(set(batch.ids[shared, item])) == len(shared)
        seen[batch.ids[shared, item]] += 1 / 600
        stated[batch.ids[shared, item]] = np.exp(batch.context[shared, LOG_Q])
    assert seen[2:].min() > 0.2
    np.testing.assert_allclose(seen, stated, atol=0.06)


def test_negatives_from_the_file_are_the_same_users_negative_training_rows_and_never_quarantined(job):
    batcher = batcher_of(job, "model.negatives={file: 3}")
    data, rows = batcher.data, rows_of_step(batcher, 1)

    def drawn(quarantined):
        batch = batcher.batch(1, rows, quarantined)
        present = np.flatnonzero(batch.context[128:, ITEM] != ABSENT)
        return rows[present // 3], data.train.read(batch.keys[128 + present])

    positives, negatives = drawn(NO_KEYS)
    assert len(negatives) == 3 * rows.labels.sum()
    assert positives.labels.all() and not negatives.labels.any()
    assert (
        hash_features(positives, data.layout, ["user"]) == hash_features(negatives, data.layout, ["user"])
    ).all()
    assert not np.isin(negatives.keys, data.order.split.held_rows(np.arange(1200))).any()
    quarantined = np.unique(negatives.keys)[::2]
    assert set(drawn(quarantined)[1].keys) == set(negatives.keys) - set(quarantined)


def test_a_step_is_the_same_on_one_rank_and_on_three(job):
    one, three = (
        summed_over(fresh_trainer(job, "model.loss=softmax", EVERY_SOURCE, ranks=ranks), ranks)
        for ranks in (1, 3)
    )
    assert_same_step(one, three)


def clicks_only(folder):
    """Each user clicks ten of the forty items."""
    columns = SMALL_LOG.columns()
    del columns["clicked"]
    user, item = (np.array([int(name[1:]) for name in columns[side]]) for side in ("user", "item"))
    columns = {name: values[user % 4 == item % 4] for name, values in columns.items()}
    return small_job(folder, columns, data={"train": "clicks.csv", "validation": 0.2})


@pytest.mark.parametrize(
    "settings",
    [
        ["model.loss=pairwise", "model.dropout=0.1", "model.layer_norm=true"],
        ["model.negatives={sampled: 20}", "model.user.history.encoder=lstm"],
    ],
)
@pytest.mark.long
def test_a_log_of_clicks_alone_learns_to_rank_and_survives_a_nan(tmp_path, settings):
    settings += ["train.max_steps=200", "train.evaluate_every_steps=100"]
    summary = train_here(
        clicks_only(tmp_path), tmp_path / "run", *settings, "model.top_k=10", inject=["nan-gradient@20"]
    )
    assert (summary["state"], brief(summary)) == ("finished", [(20, "transient", "retry")])
    # Ten items at random would hold a quarter of the clicks.
    assert summary["metrics"]["validation"]["recall_at_10"] > 0.8
    assert "auc" not in summary["metrics"]["validation"]


def test_settings_that_cannot_work_are_refused_before_the_first_step(tmp_path):
    job = clicks_only(tmp_path)
    for settings, message in [
        (["model.loss=softmax", "model.negatives.file=4"], "no training row is negative"),
        (["model.negatives.file=4"], "trains on the file's negative rows anyway"),
        (["model.loss=softmax", "model.layers=[]"], "give numbers `buckets`, or add a layer"),
        (["model.loss=softmax", "train.best_by=recall_at_7"], "metrics are: recall_at_10, recall_at_100"),
        (["model.loss=softmax", "accept.at_least={NDCG@10: 0, mmr: 0}"], "accept names the metric mmr, and"),
        (["model.user_id=item"], "the user tower has: user, history"),
    ]:
        with pytest.raises(InputError, match=message):
            train_here(job, tmp_path / "run", *settings)


@pytest.mark.parametrize(
    ("price", "negatives", "found"),
    [
        (-3e38, "{batch: true}", (12, 1, "predictions")),
        (-1e7, "{batch: true}", (12, 1, "loss")),
        # A sampled item comes up long before its own row does.
        (3e38, "{sampled: 200}", (1, 0, "gradients")),
    ],
)
def test_of_one_bad_item_that_every_rank_scores_only_its_row_is_blamed(tmp_path, price, negatives, found):
    settings = ["model.loss=softmax", f"model.negatives={negatives}", "model.similarity=dot"]
    settings += ["model.item.price.normalize=none", "train.max_steps=55"]
    columns = SMALL_LOG.columns()
    columns["price"] /= 100
    order = Dataset(load_job(small_job(tmp_path, columns))).order
    key = int(order.shares(range(12, 13), 1, 2)[0][5])
    columns["price"][key] = price
    summary = train_on_threads(small_job(tmp_path, columns), tmp_path / "run", *settings)

    assert (summary["state"], brief(summary)) == ("finished", [(found[0], "data", "quarantine")])
    (incident,) = summary["incidents"]
    assert (incident["step"], incident["rank"], incident["tensor"]) == found
    assert [(row["line"], row["column"]) for row in incident["rows"]] == [(key + 2, "price")]
    assert summary["metrics"]["validation"]["mrr"] > 0
    folder = RunFolder(tmp_path / "run")
    if price == -1e7:
        healths = list(csv.DictReader((folder.incident(1) / "health.csv").read_text().splitlines()))[-2:]
        assert all(float(rank["loss"]) + float(rank["gradient_norm"]) > 1e4 for rank in healths)
    if price == -3e38:
        assert Replay(folder, read_incident(folder.incident(1))).run().fault.kind == "nonfinite"


def test_an_outlier_that_harms_only_as_a_files_negative_is_quarantined_once_for_both_ranks(tmp_path):
    settings = ["model.loss=softmax", "model.negatives.file=20", "model.similarity=dot"]
    settings += ["model.item.price.normalize=none", "train.max_steps=4"]
    columns = SMALL_LOG.columns()
    columns["price"] /= 100
    batcher = batcher_of(small_job(tmp_path, columns), *settings)
    *earlier, first, second = (
        batcher.extra_rows(step, rows_of_step(batcher, step, rank, 2), NO_KEYS, rank).keys
        for step in (1, 2, 3)
        for rank in (0, 1)
    )
    key = int(np.setdiff1d(np.intersect1d(first, second), np.concatenate(earlier))[0])
    columns["price"][key] = -1e7
    summary = train_on_threads(small_job(tmp_path, columns), tmp_path / "run", *settings)
    assert brief(summary) == [(3, "data", "quarantine")]
    assert [(row["line"], row["column"]) for row in summary["incidents"][0]["rows"]] == [(key + 2, "price")]


def test_an_isolated_batch_of_more_rows_than_slots_keeps_the_sampled_items_as_negatives(job):
    batcher = batcher_of(job, "model.negatives={sampled: 5}")
    rows = rows_of_step(batcher, 1)[:100]
    sampled = batcher.extra_rows(1, rows, NO_KEYS, 0)
    batch = batcher.isolated_batch(1, concat_rows(rows, sampled), rows[:0], 128)
    assert len(sampled) and set(sampled.keys) <= set(batch.keys[128:])


def test_an_incident_replays_after_an_exclusion_has_left_fewer_items(tmp_path):
    job = small_job(tmp_path, data={"train": "hour-*.csv", "label": "clicked", "validation": 0})
    for hour in range(2):
        columns = {name: values[hour:40:2] for name, values in SMALL_LOG.columns().items()}
        write_csv(columns, tmp_path / f"hour-{hour}.csv")
    settings = ["model.loss=softmax", "model.layers=[4]", "train.max_steps=3"]
    train_here(job, tmp_path / "run", *settings, inject=["nan-gradient@2"])
    folder = RunFolder(tmp_path / "run")
    Exclusions(masked={"train": [1]}).save(folder)
    replayed = Replay(folder, read_incident(folder.incident(1))).run()
    assert replayed.fault is None and replayed.health.loss > 0
