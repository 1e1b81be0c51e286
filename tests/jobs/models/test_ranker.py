"""The ranker's NumPy pass against its Keras model, and on several ranks."""

import numpy as np
import pytest
import tensorflow as tf

from evenkeel.jobs.execution.network import PassResult
from evenkeel.jobs.models.batches import NO_KEYS
from evenkeel.jobs.models.inputs import model_inputs
from support.common import brief
from support.models import assert_same_step, fresh_trainer, rows_of_step, summed_over, train_on_threads
from support.tasks import task_job

pytestmark = pytest.mark.usefixtures("without_gpu")

MODELS = [
    [],
    ["model.experts=1", "model.cross_layers=3", "model.task_layers=[5]", "model.tasks.watch.loss=huber"],
    ["model.experts=3", "model.layer_norm=true", "model.layers=[9, 7]", "model.tasks.watch.normalize=false"],
    ["model.experts=1", "model.cross_layers=0", "model.layers=[]"],
    ["model.tasks=null", "data.label=clicked"],
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return task_job(tmp_path_factory.mktemp("ranker"))


@pytest.mark.parametrize("overrides", MODELS, ids=" ".join)
def test_the_numpy_pass_gives_the_results_of_the_keras_model(job, overrides):
    trainer = fresh_trainer(job, *overrides)
    network, rows = trainer.network, rows_of_step(trainer, 1)
    rows.weights[:] = np.linspace(0, 2, len(rows))
    batch = trainer.batcher.batch(1, rows, NO_KEYS)
    embedded = 10 * trainer.embeddings.look_up(batch.ids)
    assert network.uses_numpy
    ours = network.gradients(embedded, batch, 0)
    theirs = PassResult(*network.forward_backward(*map(tf.constant, network.arguments(embedded, batch, 0))))
    for name, own, expected in zip(PassResult._fields, ours, theirs, strict=True):
        size = np.nanmax(np.abs(expected), initial=1) if name != "tasks" else 10
        np.testing.assert_allclose(own, expected, rtol=1e-3, atol=1e-5 * size, err_msg=name)

    inputs = model_inputs(
        trainer.data.layout, *map(tf.constant, (trainer.embeddings.look_up(rows.ids), rows.ids, rows.numbers))
    )
    expected, found = (
        network.bundle.objective.predict(inputs, tf.constant(rows.labels)),
        trainer.predict(rows),
    )
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-3, atol=1e-4, err_msg=name)


def test_with_dropout_the_gradient_is_that_of_the_loss(job):
    trainer = fresh_trainer(job, "model.dropout=0.3", "model.task_layers=[6]")
    batch, weights = trainer.batcher.batch(1, rows_of_step(trainer, 1), NO_KEYS), trainer.weights.dense
    gradient = trainer.forward_backward(1, batch).dense_grads.copy()
    start, direction = weights.copy(), gradient / np.linalg.norm(gradient)
    losses = []
    for distance in (-1e-3, 1e-3):
        weights[:] = start + distance * direction
        losses.append(float(trainer.forward_backward(1, batch).loss))
    assert (losses[1] - losses[0]) / 2e-3 == pytest.approx(np.linalg.norm(gradient), rel=0.01)
    assert float(trainer.forward_backward(2, batch).loss) != pytest.approx(losses[1], rel=1e-3)


def test_a_step_does_not_depend_on_the_number_of_ranks(job):
    trainer = fresh_trainer(job, "model.dropout=0.2")
    assert_same_step(summed_over(trainer, 1), summed_over(trainer, 3))


def test_sharded_tables_and_a_rollback_leave_the_same_weights(job, tmp_path):
    plain = train_on_threads(job, tmp_path / "plain", "train.max_steps=40")
    sharded = train_on_threads(
        job, tmp_path / "sharded", "train.max_steps=40", "train.tables=sharded", inject=["nan-weight@25:1"]
    )
    assert (brief(plain), brief(sharded)) == ([], [(25, "corruption", "rollback")])
    assert sharded["weights_sha256"] == plain["weights_sha256"] and sharded["metrics"] == plain["metrics"]
