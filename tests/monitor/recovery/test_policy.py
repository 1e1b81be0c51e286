import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.learning_rate_search import best_cut
from evenkeel.monitor.recovery.policy import RunSize, decide, record
from evenkeel.monitor.recovery.protocols import BadRow
from evenkeel.monitor.recovery.state import RecoveryState

SIZE = RunSize(rows=100_000, steps=10_000)


def diagnosis(cause, step=500, kind="nonfinite", lasted=0):
    bad_rows = (BadRow(step, "a.csv", step),) * (cause == "data")
    fault = Fault(kind=kind, tensor="loss", what="failed", lasted_steps=lasted)
    return Diagnosis(step=step, fault=fault, cause=cause, bad_rows=bad_rows)


def play(diagnoses, **settings):
    """With a good checkpoint every 100 steps."""
    state, decisions = RecoveryState(), []
    for found in diagnoses:
        decision = decide(found, state, RecoverySettings(**settings), SIZE)
        restored = None if decision.restore_up_to is None else decision.restore_up_to // 100 * 100
        state = record(state, found, decision, restored)
        decisions.append(decision)
    return decisions, state


@pytest.mark.parametrize(
    ("cause", "auto", "rollback"),
    [
        ("transient", "retry", "rollback"),
        ("data", "quarantine", "rollback"),
        ("corruption", "rollback", "rollback"),
        ("divergence", "rollback", "rollback"),
        ("model", "stop", "stop"),
    ],
)
def test_the_recovery_table(cause, auto, rollback):
    for mode, action in (("auto", auto), ("rollback", rollback), ("stop", "stop")):
        (decision,), state = play([diagnosis(cause)], mode=mode)
        assert decision.action == action
        assert bool(state.cuts) == (cause == "divergence" and mode != "stop")
        assert bool(state.quarantined) == (cause == "data" and mode != "stop")


def test_a_cut_applies_from_the_restored_step_on():
    _, state = play([diagnosis("divergence", 550)])
    assert state.rate_factor(500) == 1 > state.rate_factor(501)


def test_a_fault_that_returns_goes_further_back_and_cuts_harder_then_skips():
    (first, second, third), state = play([diagnosis("divergence", 550)] * 3)
    assert second.restore_up_to < 500 <= first.restore_up_to
    assert second.cut < first.cut < 1
    assert list(third.skip.steps) == [550]
    assert state.cuts == []


def test_a_fault_far_later_is_cut_firmly_but_goes_no_further_back():
    first, second = play([diagnosis("divergence", 550), diagnosis("divergence", 5050)])[0]
    assert 0.1 < second.cut < first.cut
    assert second.restore_up_to == 5049


def test_a_trend_goes_back_to_before_it_began():
    (decision,), _ = play([diagnosis("divergence", 550, "trend", lasted=75)])
    assert decision.restore_up_to < 475


def test_weights_that_break_again_at_the_same_step_are_divergence():
    decisions, state = play([diagnosis("corruption")] * 2)
    assert [decision.cause for decision in decisions] == ["corruption", "divergence"]
    assert state.cuts
    assert not play([diagnosis("corruption", 500), diagnosis("corruption", 510)])[1].cuts


def test_fresh_weights_that_are_broken_twice_are_the_models_fault():
    assert play([diagnosis("corruption", 1)] * 2)[0][1].cause == "model"


@given(
    st.lists(
        st.tuples(st.sampled_from(["transient", "corruption", "divergence"]), st.integers(1, 600)),
        min_size=30,
    )
)
def test_without_progress_any_series_of_faults_ends_in_a_stop(faults):
    decisions, state = play([diagnosis(cause, step) for cause, step in faults])
    assert sum(decision.action != "stop" for decision in decisions) <= 18
    assert sum(len(steps.steps) for steps in state.skipped) <= 0.05 * SIZE.steps


def test_the_ledger_survives_a_restart(tmp_path):
    _, state = play([diagnosis("data", 7), *[diagnosis("divergence", 550)] * 3, diagnosis("divergence", 900)])
    state.save(tmp_path / "recovery.json")
    assert RecoveryState.load(tmp_path / "recovery.json") == state


def test_the_rate_search_passes_the_rates_that_fail_and_stops_after_the_best():
    cut, trials = best_cut(lambda cut: float("inf") if cut > 0.01 else 1 + abs(cut - 0.002) * 1000)
    assert cut == pytest.approx(0.9 / 3**6)
    assert trials == 8
    assert best_cut(lambda cut: float("inf")) is None
