"""The `accept` section: its verdicts, and who hears of them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.accept import AcceptSpec
from evenkeel.launcher.runs.gates import check_gates
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.run_state import RunState
from support.common import events_of, summary_of, train_here
from support.daily import hourly_job, launch_without_ranks, refusal, write_hour
from support.monitoring import Inbox, ended, rollback, running, window

OWN = {
    "validation": {"auc": 0.7, "logloss": 0.5, "calibration": 1.2, "user_auc": None},
    "new/users": {"auc": None, "positives": 0, "negatives": 40},
}
PARENTS = {"validation": {"auc": 0.75, "logloss": 0.6, "calibration": 0.95, "user_auc": 0.6}}


def verdict(accept, *more, ending=None):
    state = RunState()
    for event in (events.ParentScored(metrics=PARENTS), *more, events.Evaluated(step=30, metrics=OWN)):
        state.apply(event)
    return check_gates(ending or ended(), state, AcceptSpec(**accept), rows=1000)


@pytest.mark.parametrize(
    ("kind", "metric", "passes", "fails"),
    [
        ("at_least", "auc", 0.7, 0.71),
        ("at_least", "validation/calibration", 0.9, 1.3),
        ("at_most", "calibration", 1.2, 1.1),
        ("max_drop", "auc", 0.06, 0.04),
        ("max_drop", "calibration", 0.16, 0.14),
    ],
)
def test_a_gate_passes_up_to_its_limit(kind, metric, passes, fails):
    good, bad = (verdict({kind: {metric: limit}}) for limit in (passes, fails))
    assert (good.state, good.exit_status, good.message) == ("finished", 0, "")
    assert (bad.state, bad.exit_status) == ("rejected", 5)
    assert bad.message.startswith(f"accept.{kind}.{metric}: ")


def test_a_loss_that_fell_is_no_drop():
    (gate,) = verdict({"max_drop": {"logloss": 0}}).gates
    assert gate.passed and gate.value == pytest.approx(-0.1)


@pytest.mark.parametrize(
    ("accept", "why"),
    [
        ({"at_least": {"new/users/auc": 0}}, "undefined on new/users (0 positives and 40 negatives)"),
        ({"at_most": {"calibraton": 9}}, "no such metric (did you mean calibration?)"),
        ({"max_drop": {"user_auc": 1}}, "user_auc is undefined"),
    ],
)
def test_a_gate_on_an_undefined_score_fails_and_says_so(accept, why):
    found = verdict(accept)
    assert found.state == "rejected" and why in found.message and found.gates[0].value is None


def test_lost_rows_are_those_quarantined_and_skipped_that_no_rewind_has_undone():
    accept, fault = {"max_lost_share": 0.01}, rollback(5, 0, quarantined_rows=4, skipped_rows=7)
    assert "11 of 1,000 rows" in verdict(accept, fault).message
    undone = events.Rewound(step=0, excluded=[], skipped_rows=1, message="")
    assert verdict(accept, fault, undone).state == "finished"


def test_an_excluded_range_is_lost_and_released_rows_and_those_of_a_notice_are_not():
    accept, row = {"max_lost_share": 0.01}, events.Row(file="clicks.csv", line=2)
    harmless = [
        rollback(3, None, cause="shift", action="notice", rows=[row] * 20),
        rollback(4, None, cause="data", action="quarantine", quarantined_rows=20),
        rollback(5, 0, released_rows=20),
    ]
    assert verdict(accept, *harmless).gates[0].value == 0
    excluded = rollback(6, None, cause="data", action="quarantine", skipped_rows=64)
    assert "64 of 1,000 rows" in verdict(accept, *harmless, excluded).message


def stretches(aucs, first=1):
    for number, auc in enumerate(aucs, first):
        yield from (window(10 * number - 9, 10 * number), events.TrainingAuc(step=10 * number, auc=auc))


@given(st.lists(st.floats(0, 1), min_size=1, max_size=20), st.data())
def test_the_dip_is_the_deepest_fall_from_an_earlier_best_among_the_steps_that_stand(aucs, data):
    kept = data.draw(st.integers(0, len(aucs)))
    story = *stretches([*aucs[:kept], 1.0, 0.0]), rollback(99, 10 * kept), *stretches(aucs[kept:], kept + 1)
    (gate,) = verdict({"max_auc_dip": 0.1}, *story).gates
    assert gate.value == pytest.approx(max(max(0.75, *aucs[: n + 1]) - auc for n, auc in enumerate(aucs)))


def test_a_dip_names_its_step_and_a_stretch_of_few_rows_makes_none():
    accept, few = {"max_auc_dip": 0.1}, (window(21, 30, examples=150), events.TrainingAuc(step=30, auc=0.1))
    assert (
        "from 0.8000 to 0.4000, in the steps up to 20" in verdict(accept, *stretches([0.8, 0.4, 0.8])).message
    )
    assert verdict(accept, *stretches([0.8, 0.8]), *few).state == "finished"
    assert "undefined" in verdict(accept).message


def test_after_early_stopping_the_best_model_is_checked_and_other_endings_are_left_alone():
    accept = {"at_least": {"auc": 0.8}}
    best = events.Evaluated(step=10, metrics={"validation": {"auc": 0.9}}, best=True)
    assert verdict(accept, best).state == "rejected"
    assert verdict(accept, best, ending=ended(stopped_early=True)).state == "finished"
    assert verdict(accept, ending=(stop := ended("stopped"))) is stop


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["accept.at_least.auc=0.7", "data.validation=0"], "needs data.validation"),
        (["accept.at_least.later/auc=0.7"], "names no validation set"),
        (["accept.max_drop.auc=0.1"], "needs a parent"),
        (["accept.at_least.auc=0.7", "accept.at_most.auc=0.6"], "no auc is at least 0.7 and at most 0.6"),
    ],
)
def test_gates_that_cannot_be_met_are_refused_before_training(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        load_job(hourly_job(tmp_path, []), overrides)


def test_the_alert_and_the_metrics_name_the_gate_until_the_run_is_accepted(tmp_path):
    rejection = verdict({"at_least": {"auc": 0.5}, "max_drop": {"auc": 0.01}})
    with Inbox() as inbox:
        with running(tmp_path, alerts={"webhook": inbox.url}) as run:
            run.publish(window(1, 30), rejection)
            samples = run.scrape()
        with running(tmp_path, alerts={"webhook": inbox.url}) as run:
            run.publish(window(1, 30), ended())
    assert samples.values("state", state="rejected") == [1]
    assert samples.values("gate_failed", gate="accept.max_drop.auc") == [1]
    assert samples.values("gate_failed", gate="accept.at_least.auc") == [0]
    assert not samples.values("last_success_timestamp_seconds")
    fired, resolved = inbox.bodies
    assert (fired["alert"], fired["severity"]) == ("EvenkeelRejected", "page")
    assert fired["summary"] == "clicks was rejected by accept.max_drop.auc"
    assert (resolved["alert"], resolved["status"]) == ("EvenkeelRejected", "resolved")


def test_a_rejected_run_stays_rejected_until_its_gates_change(tmp_path):
    job, run = hourly_job(tmp_path, range(2), accept={"at_least": {"auc": 0.99}}), tmp_path / "run"
    first = train_here(job, run)
    assert first["state"] == "rejected" and [gate["passed"] for gate in first["gates"]] == [False]
    assert "was rejected (accept.at_least.auc" in refusal(job, tmp_path / "child", f"train.init_from={run}")

    late = write_hour(tmp_path / "logs", 2)
    status, output = launch_without_ranks(job, run)
    assert status == 5 and "was rejected on" in output and "accept.at_least.auc" in output
    assert [ending.state for ending in events_of(run, "ended")] == ["rejected"]

    late.unlink()
    for least, status, state in ((0.5, 0, "finished"), (0.5, 0, "finished"), (0.98, 5, "rejected")):
        assert launch_without_ranks(job, run, f"accept.at_least.auc={least}")[0] == status
        assert summary_of(run)["state"] == state
    assert summary_of(run)["weights_sha256"] == first["weights_sha256"]
    assert len(events_of(run, "ended")) == 3 and len(events_of(run, "training")) == 1
