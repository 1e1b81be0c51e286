"""The factorization machine."""

import shutil
from itertools import combinations

import numpy as np
import pytest
import tensorflow as tf

from evenkeel.jobs.examples.clicks import ClickLog, write_csv
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.models.fm import pairwise_interactions
from evenkeel.monitor import InputError
from support.common import EXAMPLES, train_here
from support.inference import command


def test_the_interactions_equal_the_sum_over_pairs():
    embeddings = list(np.random.default_rng(0).normal(size=(4, 5, 3)))
    expected = sum((a * b).sum(axis=1) for a, b in combinations(embeddings, 2))
    np.testing.assert_allclose(pairwise_interactions(embeddings), expected)


def test_embeddings_of_different_widths_are_refused():
    with pytest.raises(InputError, match="the same `dim`"):
        load_job(EXAMPLES / "fm.yaml", ["model.features.user={kind: id, dim: 4}"])


def test_it_learns_and_its_export_agrees_with_predict(tmp_path):
    write_csv(ClickLog().columns(), tmp_path / "clicks.csv")
    shutil.copy(EXAMPLES / "fm.yaml", tmp_path)
    run = tmp_path / "run"
    assert (
        train_here(tmp_path / "fm.yaml", run)["state"] == "finished"
    )  # It has passed the job's gate on AUC.

    (tmp_path / "new.csv").write_text("user,item,category,price\nu1,i2,c3,9.5\n")
    predicted = command("predict", run, tmp_path / "new.csv").numbers("probability")

    command("export", run, "-o", tmp_path / "export")
    serve = tf.saved_model.load(str(tmp_path / "export")).signatures["serving_default"]
    row = {"user": "u1", "item": "i2", "category": "c3", "price": 9.5}
    exported = serve(**{name: tf.constant([value]) for name, value in row.items()})
    np.testing.assert_allclose(exported["probability"], predicted, atol=1e-5)
