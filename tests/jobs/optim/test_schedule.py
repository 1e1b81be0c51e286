import pytest

from evenkeel.jobs.optim.schedule import EvaluationHistory, scheduled_learning_rate
from evenkeel.jobs.spec.train import TrainSpec


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", {1: 1, 100: 1}),
        ({"kind": "exponential"}, {1: 1, 11: 0.5, 21: 0.25}),
        (
            {"kind": "exponential", "factor": 0.1, "decay_steps": 5, "min_learning_rate": 0.05},
            {6: 0.1, 11: 0.05},
        ),
        ({"kind": "cosine", "warmup_steps": 20}, {1: 0.05, 20: 1, 21: 1, 61: 0.5}),
        ({"kind": "plateau", "factor": 0.2}, {50: 0.04}),
    ],
)
def test_rates_worked_out_by_hand(schedule, expected):
    spec = TrainSpec(optimizer={"learning_rate": 1}, schedule=schedule)
    rates = {
        step: scheduled_learning_rate(spec, step, steps_per_epoch=10, last_step=100, plateaus=2)
        for step in expected
    }
    assert rates == pytest.approx(expected)


def test_plateaus_patience_and_the_best_score():
    spec, board = TrainSpec(early_stopping={"patience": 3, "min_delta": 0.01}), EvaluationHistory()
    bests = [
        board.record(n, {"auc": auc}, spec, is_regular=True) for n, auc in enumerate([0.6, 0.7, 0.705, 0.69])
    ]
    assert (bests, board.plateaus, board.is_out_of_patience(spec)) == ([True, True, True, False], 1, False)
    board.record(4, {"auc": 0.6}, spec, is_regular=False)
    assert not board.is_out_of_patience(spec)
    board.record(5, {"auc": 0.6}, spec, is_regular=True)
    assert board.is_out_of_patience(spec)


def test_without_an_auc_the_log_loss_decides():
    board = EvaluationHistory()
    bests = [
        board.record(1, {"auc": None, "logloss": x}, TrainSpec(), is_regular=True) for x in (0.5, 0.4, 0.6)
    ]
    assert bests == [True, True, False]
