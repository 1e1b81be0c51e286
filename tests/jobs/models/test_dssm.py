import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import log_loss, roc_auc_score

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.training.trainer import Trainer
from evenkeel.monitor.distributed.communicator import SingleProcess
from support.common import SMALL_LOG, brief, events_of, small_job, train_here


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    job = load_job(small_job(tmp_path_factory.mktemp("dssm")))
    return Trainer(job, Dataset(job), SingleProcess(), 64)


@pytest.fixture
def trainer(built):
    built.reset()
    return built


def weights(trainer, ending):
    return [array for name, array in trainer.arrays().items() if name.endswith(ending)]


def is_finite(health):
    return np.isfinite([health.loss, health.gradient_norm]).all() and not health.nonfinite_predictions


@pytest.mark.parametrize("norm", [0, 1e-19])
def test_a_tower_whose_output_vanishes_stays_finite_forward_and_backward(trainer, norm):
    (kernel,) = weights(trainer, "user/dense_2/kernel")
    kernel *= norm
    assert is_finite(trainer.compute(1, trainer.data.train.read(np.arange(64))))


def test_an_empty_history_and_a_logit_of_minus_200_stay_finite(trainer):
    rows = trainer.data.train.read(np.arange(64))
    rows.cells(trainer.data.layout, "history")[:] = 0
    weights(trainer, "offset")[0][...] = -200
    health = trainer.compute(1, rows)
    assert is_finite(health)
    assert health.loss == pytest.approx(200 * rows.labels.sum(), rel=0.02)


def test_measuring_changes_nothing_and_padding_counts_for_nothing(trainer):
    rows, before = trainer.data.train.read(np.arange(64)), trainer.weights_sha256()
    whole, head, tail = (trainer.compute(1, some) for some in (rows, rows[:1], rows[1:]))
    assert head.loss + tail.loss == pytest.approx(whole.loss, rel=1e-5)
    assert trainer.weights_sha256() == before


def test_the_metrics_are_scikit_learns(trainer):
    validation = trainer.data.validation["validation"]
    rows = validation.rows.read(validation.keys(np.arange(validation.size)))
    logits = trainer.predict(rows)["output"]
    scores = trainer.evaluate(validation).values
    assert scores["rows"] == 1200
    assert scores["auc"] == pytest.approx(roc_auc_score(rows.labels, logits), abs=1e-6)
    assert scores["logloss"] == pytest.approx(log_loss(rows.labels, 1 / (1 + np.exp(-logits))), abs=1e-6)


def test_a_dot_product_learns_stops_early_and_keeps_its_best_model(tmp_path):
    settings = ["model.similarity=dot", "train.max_steps=3000", "train.evaluate_every_steps=20"]
    settings += ["train.early_stopping.patience=4", "train.schedule=plateau"]
    summary = train_here(small_job(tmp_path), tmp_path / "run", *settings)
    best = summary["best"]
    assert (summary["state"], summary["step"], brief(summary)) == ("finished", best["step"] + 4 * 20, [])
    assert best["metrics"]["validation"]["auc"] > 0.72
    assert summary["learning_rate"] <= 0.01 / 2
    assert "weights/table/item" in load_file(
        tmp_path / "run" / "best" / f"step-{best['step']:08d}" / "state.safetensors"
    )
    assert events_of(tmp_path / "run", "training_auc")[-1].auc > 0.72
    assert train_here(tmp_path / "job.yaml", tmp_path / "run", *settings) == summary


def test_one_class_has_no_auc_and_causes_no_rollback(tmp_path):
    columns = SMALL_LOG.columns()
    columns["clicked"][:] = 0
    summary = train_here(small_job(tmp_path, columns), tmp_path / "run")
    scores = summary["metrics"]["validation"]
    assert (scores["auc"], scores["positives"], scores["negatives"]) == (None, 0, 1200)
    assert (summary["state"], brief(summary)) == ("finished", [])


def test_equal_outputs_are_no_collapse_where_the_rows_are_equal_too(trainer):
    rows = trainer.data.train.read(np.zeros(64, np.int64))
    assert trainer.compute(1, rows).prediction_spread == np.inf
    rows.labels[5] = 1 - rows.labels[5]
    assert trainer.compute(1, rows).prediction_spread < 1e-5
