import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from evenkeel.jobs.data.features import Feature, Layout
from evenkeel.jobs.embeddings.tables import Embeddings
from evenkeel.jobs.optim.kernels import sum_of_squares
from evenkeel.jobs.optim.optimizer import Optimizer, Optimizers
from evenkeel.jobs.spec.train import OptimizerSpec, TrainSpec
from evenkeel.jobs.training.output_kernels import output_stats

KERAS = {
    "sgd": keras.optimizers.SGD,
    "adagrad": lambda **options: keras.optimizers.Adagrad(
        initial_accumulator_value=1e-4, epsilon=0, **options
    ),
    "adam": keras.optimizers.Adam,
}


def stepper(weights, **settings):
    optimizers = Optimizers(TrainSpec(optimizer=settings))
    optimizer = optimizers.tables
    slots = optimizer.slots_for(weights)
    optimizer.reset(slots)

    def step(number, rows, sums, weight=1.0):
        optimizers.begin(number, 0.1, weight, [sum_of_squares(sums.reshape(-1))])
        return optimizer.update(weights, slots, sums, np.array(rows, np.int32), decays=True)

    return step, slots


@pytest.mark.parametrize("kind", KERAS)
def test_updates_equal_those_of_keras_with_decay_and_clipping(kind):
    random = np.random.default_rng(0)
    weights = random.normal(size=(3, 37)).astype(np.float32)
    variable = keras.Variable(weights.copy())
    theirs = KERAS[kind](learning_rate=0.1, weight_decay=0.05, global_clipnorm=2.0)
    step, _ = stepper(weights, kind=kind, weight_decay=0.05, clip_norm=2.0)
    for number, size in enumerate([0.1, 10, 0.5, 3], 1):
        sums = (size * random.normal(size=weights.shape)).astype(np.float32)
        assert step(number, [0, 1, 2], sums, weight=4) == 0
        theirs.apply([tf.constant(sums / 4)], [variable])
    np.testing.assert_allclose(weights, variable.numpy(), atol=2e-5)


@pytest.mark.parametrize("kind", KERAS)
def test_rows_that_a_step_does_not_touch_stay_as_they_are(kind):
    weights = np.ones((4, 2), np.float32)
    step, slots = stepper(weights, kind=kind, weight_decay=0.1)
    step(1, [1, 3], np.ones((2, 2), np.float32))
    before = weights.copy(), slots.copy()
    step(2, [3], np.ones((1, 2), np.float32))
    np.testing.assert_equal((weights[:3], slots[:, :3]), (before[0][:3], before[1][:, :3]))
    assert (weights[3] < before[0][3]).all()


@pytest.mark.parametrize(
    ("kind", "gradient"), [("sgd", np.inf), ("adagrad", 1e25), ("adam", 1e25), ("adam", np.nan)]
)
def test_an_update_counts_the_weights_and_slots_that_it_breaks(kind, gradient):
    sums = np.zeros((1, 40), np.float32)
    sums[0, [3, 39]] = gradient
    assert stepper(np.ones((1, 40), np.float32), kind=kind)[0](1, [0], sums) == 2


@given(st.integers(1, 200), st.data(), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_no_check_loses_a_value_that_is_not_finite(size, data, bad):
    values = np.ones(size, np.float32)
    assert sum_of_squares(values) == size
    ones = values.copy()
    values[data.draw(st.integers(0, size - 1))] = bad
    assert not np.isfinite(sum_of_squares(values))
    assert output_stats(values, ones, ones)[0] == 1


@given(arrays(np.int32, (5, 4), elements=st.integers(0, 6)), st.sampled_from(["mean", "sum", "none"]))
def test_look_ups_and_their_gradients_equal_tensorflows(ids, pooling):
    shared = {"table": "item", "vocabulary_size": 7, "dim": 3}
    features = [
        Feature(name="item", kind="id", **shared),
        Feature(name="seen", kind="ids", width=3, pooling=pooling, **shared),
    ]
    embeddings = Embeddings(Layout(features), Optimizer(OptimizerSpec()))
    embeddings.reset(seed=0, pretrained={})
    table = tf.constant(embeddings.arrays()["weights/table/item"])
    upstream = np.random.default_rng(0).normal(size=(5, embeddings.width)).astype(np.float32)
    with tf.GradientTape() as tape:
        tape.watch(table)
        present = (ids > 0).astype(np.float32)[..., None]
        rows = tf.gather(table, ids) * present
        seen = tf.reshape(rows[:, 1:], (5, -1)) if pooling == "none" else tf.reduce_sum(rows[:, 1:], axis=1)
        seen /= np.maximum(present[:, 1:].sum(axis=1), 1) if pooling == "mean" else 1
        expected = tf.concat([rows[:, 0], seen], axis=1)
    np.testing.assert_allclose(embeddings.look_up(ids), expected, atol=1e-6)

    own = embeddings.gradients(ids, upstream)
    (merged,) = embeddings.merged([own, own])
    assert sorted(merged.rows) == sorted(set(ids.flat) - {0})
    dense = tf.convert_to_tensor(tape.gradient(expected, table, tf.constant(upstream))).numpy()
    np.testing.assert_allclose(merged.sums, 2 * dense[merged.rows], atol=1e-5)
