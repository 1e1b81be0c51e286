"""Faults in a step whose items pass their tower on one rank, and are scored on all."""

import re

import numpy as np
import pytest

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.models.dssm.item_index import VECTORS_ROUND
from evenkeel.jobs.models.dssm.numpy_pass import DssmPass
from support.common import SMALL_LOG, brief, events_of, small_job
from support.models import train_on_threads

SOFTMAX = ["model.loss=softmax", "model.negatives={batch: true, sampled: 4}", "train.max_steps=30"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return small_job(tmp_path_factory.mktemp("divided"))


@pytest.fixture(scope="module")
def healthy(job):
    summary = train_on_threads(job, job.parent / "healthy", *SOFTMAX, ranks=3)
    assert (summary["state"], summary["incidents"]) == ("finished", [])
    assert [event.path for event in events_of(job.parent / "healthy", "model_built")] == ["numpy"]
    return summary


def blamed(summary):
    return [(found["cause"], found["rank"]) for found in summary["incidents"]]


def test_a_nan_that_comes_once_is_put_on_its_rank_and_leaves_no_trace(job, healthy, tmp_path):
    summary = train_on_threads(job, tmp_path, *SOFTMAX, ranks=3, inject=["nan-gradient@7:2"])
    assert (blamed(summary), summary["weights_sha256"]) == ([("transient", 2)], healthy["weights_sha256"])


@pytest.mark.parametrize("factor", [np.nan, 1e6])
def test_item_vectors_that_are_wrong_once_are_put_on_the_rank_that_sent_them(
    job, healthy, tmp_path, monkeypatch, factor
):
    train, item_vectors, steps = DssmPass.train, DssmPass._item_vectors, []

    def count_steps(self, embedded, batch, seed):
        messages = getattr(batch, "messages", None)
        if is_training := messages and len(messages._received) == VECTORS_ROUND and messages._comm.rank == 1:
            steps.append(batch)
        self.factor = factor if is_training and len(steps) == 25 else 1
        return train(self, embedded, batch, seed)

    monkeypatch.setattr(DssmPass, "factor", 1, raising=False)
    monkeypatch.setattr(DssmPass, "train", count_steps)
    monkeypatch.setattr(
        DssmPass, "_item_vectors", lambda self, *given: item_vectors(self, *given) * self.factor
    )
    summary = train_on_threads(job, tmp_path, *SOFTMAX, ranks=3)
    assert (blamed(summary), summary["weights_sha256"]) == ([("transient", 1)], healthy["weights_sha256"])


def test_a_rank_that_computes_wrong_numbers_is_named(job, tmp_path):
    summary = train_on_threads(job, tmp_path, *SOFTMAX, ranks=3, inject=["wrong-rank@12:1"])
    assert blamed(summary) == [("hardware", 1)]


@pytest.mark.parametrize("negatives", ["{batch: true}", "{batch: 48}"])
def test_a_bad_item_on_a_rank_with_no_positive_row_is_quarantined(tmp_path, negatives):
    settings = ["model.loss=softmax", f"model.negatives={negatives}", "model.similarity=dot"]
    settings += ["model.item.price.normalize=none", "train.max_steps=14"]
    columns = SMALL_LOG.columns()
    columns["price"] /= 100
    keys = Dataset(load_job(small_job(tmp_path, columns))).order.shares(range(12, 13), 1, 2)[0]
    columns["clicked"][keys], columns["price"][keys[0]] = 0, np.float32(3e38)
    summary = train_on_threads(small_job(tmp_path, columns), tmp_path / "run", *settings)
    assert (summary["state"], brief(summary)) == ("finished", [(12, "data", "quarantine")])
    assert [(row["line"], row["column"]) for row in summary["incidents"][0]["rows"]] == [
        (keys[0] + 2, "price")
    ]


def test_the_evidence_gives_the_loss_that_a_bad_row_causes_among_negatives(tmp_path):
    settings = ["model.loss=softmax", "model.similarity=dot", "model.item.price.normalize=none"]
    columns = SMALL_LOG.columns()
    columns["price"] /= 100
    key = Dataset(load_job(small_job(tmp_path, columns))).order.shares(range(28, 29), 1, 2)[0][0]
    columns["clicked"][key], columns["price"][key] = 1, 1e12
    summary = train_on_threads(
        small_job(tmp_path, columns), tmp_path / "run", *settings, "train.max_steps=30"
    )
    (incident,) = summary["incidents"]
    assert [(row["line"], row["column"]) for row in incident["rows"]] == [(key + 2, "price")]
    loss = re.search(r"fails alone, with a loss of (\S+) ", " ".join(incident["evidence"]))
    assert float(loss[1]) > 1e4
