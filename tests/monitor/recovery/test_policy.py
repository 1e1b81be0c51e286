import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.policy import MIN_FACTOR, RunSize, decide, record
from evenkeel.monitor.recovery.protocols import BadRange, BadRow
from evenkeel.monitor.recovery.state import LeftOutRows, RecoveryState

SIZE = RunSize(rows=100_000, steps=10_000)


def diagnosis(cause, step=500, kind="nonfinite", lasted=0, **found):
    if cause == "data":
        found.setdefault("bad_rows", (BadRow(step, "a.csv", step),))
    fault = Fault(kind=kind, tensor="loss", what="failed", lasted_steps=lasted)
    return Diagnosis(step=step, fault=fault, cause=cause, **found)


def bad_file(rows, kind="nonfinite"):
    found = BadRange(range(1000, 1000 + rows), BadRow(1000, "b.csv", 2), (2, rows + 1), True, "")
    return diagnosis("data", kind=kind, bad_rows=(), bad_range=found)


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
        ("hardware", "restart", "restart"),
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


@pytest.mark.parametrize("mode", ["auto", "rollback", "stop"])
def test_a_shift_gets_a_notice_and_changes_nothing(mode):
    (decision,), state = play([diagnosis("shift", kind="spike")], mode=mode)
    assert (decision.action, state) == ("notice", RecoveryState())


def test_a_fault_that_returns_goes_further_back_and_cuts_harder():
    (first, second, third), _ = play([diagnosis("divergence", 550)] * 3)
    assert third.restore_up_to < second.restore_up_to < 500 <= first.restore_up_to
    assert third.cut < second.cut < first.cut < 1


@pytest.mark.parametrize(
    ("fault", "action"),
    [({"kind": "spike", "severity": 5}, "notice"), ({"is_few_rows": True}, "quarantine")],
    ids=["finite", "a few rows overflow"],
)
def test_cuts_that_neither_delay_nor_ease_a_fault_are_withdrawn(fault, action):
    decisions, state = play([diagnosis("divergence", 550, **fault)] * 3)
    assert [decision.action for decision in decisions] == ["rollback", "rollback", action]
    assert state.rate_factor(549) < 0.5 and state.rate_factor(550) == pytest.approx(1)
    assert state.is_skipped(550) == (action == "quarantine") and not state.quarantined


def test_cuts_that_ease_a_fault_are_kept():
    decisions, state = play([diagnosis("divergence", 3, "spike", severity=10.0**-n) for n in range(-8, 0, 2)])
    assert {decision.action for decision in decisions} == {"rollback"}
    assert state.rate_factor(3) == pytest.approx(1e-4)


def test_a_cut_that_lost_its_trials_is_not_made():
    (decision,), state = play([diagnosis("divergence", kind="trend", severity=3, trials=5)])
    assert (decision.action, state.cuts) == ("notice", [])


def test_provisional_rows_are_released_when_the_weights_prove_guilty():
    _, state = play([diagnosis("data", 300), diagnosis("data", 400, is_provisional=True)])
    assert set(state.quarantined) == {300, 400}
    found = diagnosis("divergence", 550)
    after = record(state, found, decide(found, state, RecoverySettings(), SIZE), 500)
    assert set(after.quarantined) == {300}


def test_provisional_rows_are_released_when_their_like_keep_coming():
    found = [
        diagnosis("data", 300, "spike", is_provisional=True),
        diagnosis("data", kind="spike", is_recurring=True),
    ]
    decisions, state = play(found)
    assert ([decision.action for decision in decisions], state.quarantined) == (["quarantine", "notice"], {})


def test_a_bad_file_is_left_out_from_its_step_on_within_the_budget():
    (decision,), state = play([bad_file(20_000)])
    left_out = LeftOutRows(state)
    assert (decision.action, len(left_out.at(499))) == ("quarantine", 0)
    assert left_out.at(500).tolist() == list(range(1000, 21_000))
    assert "max_excluded_share" in play([bad_file(20_001)])[0][0].reason
    assert [play([bad_file(20_001, kind)])[0][0].action for kind in ("nonfinite", "spike")] == [
        "stop",
        "notice",
    ]


def test_a_wrong_rank_is_restarted_while_that_gets_the_run_further():
    stuck, _ = play([diagnosis("hardware", restore_up_to=100)] * 4)
    assert [decision.action for decision in stuck] == ["restart"] * 3 + ["stop"]
    assert stuck[-1].restore_up_to == 100
    moving, _ = play([diagnosis("hardware", restore_up_to=100 * n) for n in range(9)])
    assert {decision.action for decision in moving} == {"restart"}


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["data", "divergence", "shift", "transient"]),
            st.integers(1, 600),
            st.sampled_from(["spike", "trend"]),
            st.booleans(),
        ),
        min_size=30,
    )
)
def test_finite_symptoms_never_end_a_run_and_the_learning_rate_has_a_floor(faults):
    found = [
        diagnosis(cause, step, kind, severity=1e9 / step, is_few_rows=few)
        for cause, step, kind, few in faults
    ]
    decisions, state = play(found, max_quarantined_share=0)
    assert "stop" not in {decision.action for decision in decisions}
    assert state.rate_factor(SIZE.steps) >= MIN_FACTOR


def test_a_fault_far_later_is_cut_firmly_but_goes_no_further_back():
    first, second = play([diagnosis("divergence", 550), diagnosis("divergence", 5050)])[0]
    assert 0.1 < second.cut < first.cut
    assert second.restore_up_to == 5049


def test_a_trend_goes_back_to_before_it_began():
    (decision,), _ = play([diagnosis("divergence", 550, "trend", lasted=75)])
    assert decision.restore_up_to < 475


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


def test_the_state_survives_a_restart(tmp_path):
    _, state = play([diagnosis("data", 7), *[diagnosis("divergence", 550)] * 3, diagnosis("divergence", 900)])
    state.save(tmp_path / "recovery.json")
    assert RecoveryState.load(tmp_path / "recovery.json") == state


def test_a_state_of_the_first_format_is_read(tmp_path):
    trouble = {"step": 9, "cause": "divergence", "restored_step": 0, "repeats_in_place": 1}
    stored = {
        "format": 1,
        "quarantined": {"7": 3},
        "cuts": [{"from_step": 1, "factor": 0.4}],
        "trouble": trouble,
    }
    (tmp_path / "recovery.json").write_text(json.dumps(stored))
    state = RecoveryState.load(tmp_path / "recovery.json")
    assert (LeftOutRows(state).at(3).tolist(), state.rate_factor(1), state.trouble.step) == ([7], 0.4, 9)
