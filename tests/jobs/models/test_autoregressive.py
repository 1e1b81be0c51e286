"""The language model and seq2seq."""

import numpy as np
import pytest
import tensorflow as tf
import yaml

from evenkeel.jobs.examples import generated
from evenkeel.jobs.models.inputs import model_inputs
from support.common import EXAMPLES, brief, train_here
from support.models import assert_same_step, fresh_trainer, rows_of_step, summed_over

SMALL = ["model.units=8", "model.cell=gru", "train.batch_size=10"]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    generated.digits(folder, rows=200, longest=4)
    (folder / "job.yaml").write_text((EXAMPLES / "reversal.yaml").read_text())
    return folder / "job.yaml"


@pytest.fixture(scope="module")
def trainer(pairs):
    return fresh_trainer(pairs, *SMALL)


def logits_of(trainer, rows, embedded=None):
    embedded = trainer.embeddings.look_up(rows.ids) if embedded is None else embedded
    inputs = model_inputs(trainer.data.layout, *map(tf.constant, (embedded, rows.ids, rows.numbers)))
    return trainer.network.bundle.model(inputs).numpy()


@pytest.mark.long
def test_the_loss_is_the_sum_over_tokens_and_one_end_on_any_number_of_ranks(pairs, trainer):
    rows = rows_of_step(trainer, 1)
    targets, logits = rows.cells(trainer.data.layout, "target"), logits_of(trainer, rows)
    log_shares = logits - np.logaddexp.reduce(logits, axis=2, keepdims=True)
    counted = [
        -log_shares[row, position, token]
        for row, tokens in enumerate(targets)
        for position, token in enumerate(tokens[: np.count_nonzero(tokens) + 1])
    ]
    assert len(counted) < targets.size
    one = summed_over(trainer, 1)
    assert one[:2] == pytest.approx((sum(counted), len(counted)), rel=1e-5)
    assert_same_step(one, summed_over(fresh_trainer(pairs, *SMALL, ranks=3), 3))


def test_a_token_is_predicted_from_neither_itself_nor_later_ones_nor_the_inputs_padding(trainer):
    rows, layout = rows_of_step(trainer, 1), trainer.data.layout
    before = logits_of(trainer, rows)
    rows.cells(layout, "target")[:, 2:] = 5
    embedded = trainer.embeddings.look_up(rows.ids)
    is_padding = np.repeat(rows.cells(layout, "input") == 0, 16, axis=1)
    assert is_padding.any()
    embedded[:, : is_padding.shape[1]][is_padding] = 7
    after = logits_of(trainer, rows, embedded)
    np.testing.assert_allclose(after[:, :3], before[:, :3], atol=1e-6)
    assert not np.allclose(after[:, 3], before[:, 3], atol=1e-6)


def test_the_guard_can_see_a_collapse_and_a_nan(trainer):
    rows, arrays = rows_of_step(trainer, 1), trainer.arrays()
    (head,) = (array for name, array in arrays.items() if name.endswith("head/kernel"))
    assert trainer.compute(1, rows).prediction_spread > 1e-4
    head[:] = 0
    assert trainer.compute(1, rows).prediction_spread < 1e-6
    head[0, 5] = np.nan
    assert trainer.compute(1, rows).nonfinite_predictions == len(rows)
    trainer.reset()


@pytest.mark.long
def test_a_language_model_over_words_learns_a_refrain_through_a_rollback(tmp_path):
    (tmp_path / "song.txt").write_text("the keel is even , the sea is not\n" * 300)
    job = {
        "data": {"train": "song.txt"},
        "model": {"kind": "language_model", "tokens": "words", "window": 7, "layers": [16], "dropout": 0.1},
        "train": {"max_steps": 80, "batch_size": 32, "optimizer": {"learning_rate": 0.05}},
        "checkpoint": {"every_steps": 10, "probation_steps": 5},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    summary = train_here(tmp_path / "job.yaml", tmp_path / "run", inject=["nan-weight@30"])
    assert brief(summary) == [(30, "corruption", "rollback")]
    # Guessing by frequency gives 7.6. Only the start of a window stays in doubt, and a leak would remove that.
    assert 1.1 < summary["metrics"]["validation"]["perplexity"] < 1.5
