import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from evenkeel.monitor.health.auc import AucSketch
from support.thread_ranks import on_ranks


def auc_over(shares):
    def work(comm):
        sketch = AucSketch()
        sketch.add(*(np.asarray(values, np.float32) for values in shares[comm.rank]))
        return sketch.over_ranks(comm).auc()

    first, *others = on_ranks(len(shares), work)
    assert others == [first] * len(others)
    return first


def test_ranks_that_are_each_perfect_need_not_be_perfect_together():
    assert auc_over([([0.1, 0.2], [0, 1], [1, 1]), ([0.8, 0.9], [0, 1], [1, 1])]) == 0.75


def test_one_class_has_no_auc():
    assert auc_over([([0.1, 0.2], [1, 1], [1, 1]), ([], [], [])]) is None


@pytest.mark.parametrize("click_rate", [0.5, 0.002])
def test_many_scores_in_a_narrow_range_match_scikit_learn(click_rate):
    random = np.random.default_rng(0)
    labels = random.random(300_000) < click_rate
    scores = (0.001 + 0.003 * random.beta(2 + 2 * labels, 4 - labels)).astype(np.float32)
    shares = [(scores[rank::3], labels[rank::3], np.ones(100_000)) for rank in range(3)]
    assert auc_over(shares) == pytest.approx(roc_auc_score(labels, scores), abs=5e-5)


@given(
    st.lists(st.tuples(st.integers(-3, 3), st.booleans(), st.integers(1, 5)), max_size=40), st.integers(1, 3)
)
def test_ties_and_weights_match_scikit_learn(rows, ranks):
    table = np.array([*rows, (0, False, 1), (1, True, 1)], float)
    scores, labels, weights = table.T
    expected = roc_auc_score(labels, scores, sample_weight=weights)
    assert auc_over([table[rank::ranks].T for rank in range(ranks)]) == pytest.approx(expected)


def curve_over(shares):
    def work(comm):
        sketch = AucSketch()
        sketch.add(*(np.asarray(values, np.float64) for values in shares[comm.rank]))
        ranking = sketch.over_ranks(comm)
        return ranking.curve(ranking.scores)

    return on_ranks(len(shares), work)[0]


def test_the_calibration_curve_of_a_rare_label_over_ranks_matches_scikit_learn():
    random = np.random.default_rng(0)
    scores = random.beta(1, 60, 200_000)
    labels = random.random(len(scores)) < 2 * scores
    # Each rank has another part of the range, and more distinct scores than its sketch keeps.
    shares = [(scores[own], labels[own], np.ones(own.sum())) for own in (scores < 0.01, scores >= 0.01)]
    curve = curve_over(shares)
    label_rate, mean_prediction = calibration_curve(labels, scores, n_bins=10, strategy="quantile")
    assert curve.mean_prediction == pytest.approx(mean_prediction, rel=2e-3)
    assert curve.label_rate == pytest.approx(label_rate, abs=2e-4)


def test_the_calibration_curve_weighs_rows_and_keeps_equal_predictions_together():
    curve = curve_over([([0.2, 0.2, 0.7], [0, 1, 1], [3, 1, 2]), ([0.2, 0.7, 0.9], [0, 0, 1], [4, 2, 0])])
    assert (curve.mean_prediction, curve.label_rate) == (pytest.approx([0.2, 0.7]), [0.125, 0.5])
