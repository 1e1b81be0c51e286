"""The NumPy pass against the Keras model: each layer, each loss, and a step that the ranks divide."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from evenkeel.jobs.data.order import hash_integers
from evenkeel.jobs.data.row_ids import hash_features
from evenkeel.jobs.models.batches import NO_KEYS
from evenkeel.jobs.models.dssm.numpy_pass import DssmPass
from evenkeel.jobs.models.layers import CrossNetwork, MixtureOfExperts, Mlp, SumFeatures, UnitNorm
from evenkeel.jobs.models.numpy_layers.layers import LAYERS, Stack, Views
from support.common import small_job
from support.models import (
    assert_same_step,
    fresh_trainer,
    on_trainers,
    rows_of_step,
    summed_over,
    summed_step,
)

pytestmark = pytest.mark.usefixtures("without_gpu")

STACKS = {
    "dense": lambda: [keras.layers.Dense(5)],
    "dense and ReLU": lambda: [keras.layers.Dense(70), keras.layers.ReLU()],
    "layer norm": lambda: [keras.layers.LayerNormalization()],
    "layer norm and ReLU": lambda: [keras.layers.LayerNormalization(), keras.layers.ReLU()],
    "unit norm": lambda: [UnitNorm()],
    "sum": lambda: [SumFeatures(3, "sum")],
    "cross": lambda: [CrossNetwork(1, "cross")],
    "experts": lambda: [
        MixtureOfExperts(
            [Mlp([5], 0, False, f"expert_{n}") for n in range(3)],
            [Mlp([], 0, False, f"head_{n}", 0.0) for n in range(2)],
            5,
            "mixture",
        )
    ],
    "dropout": lambda: [keras.layers.Dropout(0.3)],
    "ReLU and dropout": lambda: [keras.layers.Dense(9), keras.layers.ReLU(), keras.layers.Dropout(0.5)],
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return small_job(tmp_path_factory.mktemp("numpy_pass"))


def built(name, width=39):
    model, random = keras.Sequential([keras.Input((width,)), *STACKS[name]()]), np.random.default_rng(1)
    model.set_weights([random.normal(size=own.shape) for own in model.get_weights()])
    weights = {id(own): own.numpy() for own in model.trainable_weights}
    grads = {key: np.full_like(own, np.nan) for key, own in weights.items()}
    views = Views(lambda own: weights[id(own)], lambda own: grads[id(own)])
    return model, Stack(model.layers, views), list(grads.values())


def test_every_layer_is_compared():
    assert {type(layer) for make in STACKS.values() for layer in make()} == {*LAYERS, keras.layers.ReLU}


@pytest.mark.parametrize("name", STACKS)
def test_a_layer_gives_the_values_and_gradients_of_its_keras_layer(name):
    (model, stack, grads), random = built(name), np.random.default_rng(0)
    inputs = random.normal(size=(33, 39)).astype(np.float32)
    inputs[0] = 0
    np.testing.assert_allclose(stack.forward(inputs.copy(), None), model(inputs), rtol=1e-4, atol=1e-5)

    outputs = stack.forward(inputs.copy(), hash_integers(np.arange(33), 0)).copy()
    upstream, tensor = random.normal(size=outputs.shape).astype(np.float32), tf.constant(inputs)
    with tf.GradientTape() as tape:
        tape.watch(tensor)
        expected = model(tensor)
        if isinstance(last := model.layers[-1], keras.layers.Dropout):
            # Keras draws other masks, so it is given this one. A row of zeros does not show its mask.
            upstream[0] = 0
            expected *= (outputs != 0) / np.float32(1 - last.rate)
    np.testing.assert_allclose(outputs, expected, rtol=1e-4, atol=1e-5)
    by_keras = tape.gradient(expected, [tensor, *model.trainable_weights], tf.constant(upstream))
    for ours, theirs in zip([stack.backward(upstream.copy()), *grads], by_keras, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", STACKS)
def test_a_nan_passes_every_layer_and_stays_in_its_row(name):
    inputs = np.ones((200, 39), np.float32)
    inputs[::2, 3] = np.nan
    outputs = built(name)[1].forward(inputs, hash_integers(np.arange(200), 0))
    assert np.isnan(outputs[::2]).any(axis=1).all() and np.isfinite(outputs[1::2]).all()


def test_a_variance_that_overflows_does_not_turn_into_zeros():
    inputs = np.ones((1, 39), np.float32)
    inputs[0, 0] = 1e30
    assert np.isnan(built("layer norm and ReLU")[1].forward(inputs, None)).all()


def test_dropout_drops_its_share_independently_by_row_and_column():
    ones = np.ones((4000, 200), np.float32)
    is_dropped = built("dropout", 200)[1].forward(ones, hash_integers(np.arange(4000), 0)) == 0
    assert is_dropped.mean() == pytest.approx(0.3, abs=0.003)
    for axis in (is_dropped.T, is_dropped[:500]):
        assert np.abs(np.corrcoef(axis) - np.eye(len(axis))).max() < 5.5 / np.sqrt(axis.shape[1])


CONTRASTIVE = ["model.loss=contrastive", "model.biases=false"]
MODELS = [
    [],
    ["model.similarity=dot", "model.biases=false", "model.item.history={kind: ids, table: item}"],
    ["model.layer_norm=true", "model.temperature=0.5", "model.top_k=5"],
    ["model.layers=[]", "model.item={item: id}"],
    ["model.loss=softmax"],
    ["model.loss=softmax", "model.negatives={batch: 48, sampled: 5, file: 2}"],
    ["model.loss=pairwise", "model.negatives={batch: true, file: 3}", "model.log_q=false"],
    ["model.loss=pairwise", "model.negatives={file: 1}"],
    ["model.negatives={batch: 7, sampled: 9}"],
    [*CONTRASTIVE, "model.negatives={batch: 48, sampled: 5, file: 2}", "model.margin=0.1"],
    ["model.loss=softmax", "model.item={item: {kind: id, unknown_rate: 0.4}}"],
]


@pytest.mark.parametrize("settings", MODELS, ids=" ".join)
def test_the_numpy_pass_equals_the_keras_model(job, settings):
    trainer, random = fresh_trainer(job, "train.batch_size=400", *settings), np.random.default_rng(0)
    network, rows = trainer.network, rows_of_step(trainer, 1)[:390]
    assert network.describe_path().path == "numpy"
    trainer.weights.dense[:] = random.normal(scale=0.3, size=len(trainer.weights.dense))
    rows.weights[:] = random.random(len(rows))
    batch = trainer.batcher.batch(1, rows, NO_KEYS)
    embedded = trainer.embeddings.look_up(batch.ids)

    def with_merged_rows(outputs, loss, dense_grads, embedding_grads, *others):
        tables = trainer.embeddings.gradients(batch.ids, np.asarray(embedding_grads))
        return [outputs, loss, dense_grads, *(table.sums.copy() for table in tables)]

    by_keras = network.forward_backward(*map(tf.constant, network.arguments(embedded, batch, 0)))
    for ours, theirs in zip(
        with_merged_rows(*network.gradients(embedded, batch, 0)), with_merged_rows(*by_keras), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5 * max(10, np.abs(theirs).max()))

    predicted = trainer.predict(rows)
    trainer.predict._numpy_pass = None
    with mock.patch("evenkeel.jobs.evaluation.predictor.Compiled", lambda function, examples: function):
        for name, theirs in trainer.predict(rows).items():
            np.testing.assert_allclose(predicted[name], theirs, rtol=1e-3, atol=1e-4)


def test_the_gradient_with_dropout_is_the_slope_of_the_loss(job):
    settings = ["model.loss=softmax", "model.temperature=1", "model.dropout=0.3", "model.layer_norm=true"]
    trainer = fresh_trainer(job, *settings)
    trainer.weights.dense[:] = np.random.default_rng(0).normal(scale=0.3, size=len(trainer.weights.dense))
    batch = trainer.batcher.batch(1, rows_of_step(trainer, 1), NO_KEYS)
    gradient, start = trainer.forward_backward(1, batch).dense_grads.copy(), trainer.weights.dense.copy()
    norm, losses = np.linalg.norm(gradient), []
    for distance in (-1e-3, 1e-3):
        trainer.weights.dense[:] = start + distance * gradient / norm
        losses.append(float(trainer.forward_backward(1, batch).loss))
    assert (losses[1] - losses[0]) / 2e-3 == pytest.approx(norm, rel=0.02)
    assert trainer.forward_backward(2, batch).loss != losses[1]


def test_an_lstm_runs_on_tensorflow_and_the_run_says_why(job):
    with mock.patch("evenkeel.jobs.execution.network.Compiled"):
        path = fresh_trainer(job, "model.user.history.encoder=lstm").network.describe_path()
    assert path.path == "xla" and "no LSTM for history" in path.message


@pytest.mark.parametrize(
    "negatives",
    ["{batch: true}", "{batch: 20, sampled: 5, file: 2}", "{batch: 100}", "{sampled: 30}", "{file: 2}"],
)
@pytest.mark.parametrize("empty_rank", [None, 0])
def test_ranks_that_divide_a_step_get_the_gradients_of_one_rank_that_does_it_all(job, negatives, empty_rank):
    settings = ["model.loss=softmax", f"model.negatives={negatives}", "model.dropout=0.2"]
    alone = fresh_trainer(job, *settings)
    quarantined = rows_of_step(alone, 2).keys[::9]
    if empty_rank is not None:
        quarantined = np.append(quarantined, rows_of_step(alone, 2, empty_rank, 3).keys)
    quarantined = np.unique(quarantined)
    whole = summed_over(alone, 1, 2, quarantined)
    assert_same_step(whole, summed_step(job, settings, 3, 2, quarantined))
    assert_same_step(whole, summed_step(job, settings, 1, 2, quarantined))
    assert_same_step(whole, summed_over(fresh_trainer(job, *settings, ranks=3), 3, 2, quarantined))


def test_an_item_passes_its_tower_once_a_step_in_the_whole_job(job):
    passed, item_vectors = [], DssmPass._item_vectors

    def counting(self, embedded, numbers, rows, noise):
        passed.append(len(rows))
        return item_vectors(self, embedded, numbers, rows, noise)

    def work(trainer):
        trainer.compute(1, rows_of_step(trainer, 1, trainer.comm.rank, 3))
        return hash_features(rows_of_step(trainer, 1), trainer.data.layout, list(trainer.job.model.item))

    with mock.patch.object(DssmPass, "_item_vectors", counting):
        hashes = on_trainers(job, ["model.loss=softmax"], 3, work)[0]
    assert sum(passed) == len(np.unique(hashes)) < len(hashes) and min(passed) > 0


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_group_bounds_the_softmax_whatever_the_number_of_ranks(job, ranks):
    # Every logit is zero so a row's loss is the log of how many distinct items its group has.
    settings = [
        "model.loss=softmax",
        "model.negatives.batch=16",
        "model.log_q=false",
        "model.item={item: id}",
    ]

    def work(trainer):
        trainer.weights.dense[:] = 0
        rows = rows_of_step(trainer, 1, trainer.comm.rank, ranks)
        rows.labels[:] = 1
        return trainer.compute(1, rows).loss, rows.cells(trainer.data.layout, "item")[:, 0]

    losses, items = zip(*on_trainers(job, settings, ranks, work), strict=True)
    groups = np.concatenate(items).reshape(8, 16)
    assert sum(losses) == pytest.approx(sum(16 * np.log(len(set(group))) for group in groups), rel=1e-5)
