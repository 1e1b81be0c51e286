import csv
import json

import numpy as np
import pytest

from evenkeel.monitor import Guard
from evenkeel.monitor.checkpoints.manager import CheckpointManager
from evenkeel.monitor.common.rank_status import RankStatus
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import MonitorSettings
from evenkeel.monitor.distributed.communicator import SingleProcess
from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.recovery.policy import RunSize
from support.guard import Toy, ToyAttempt, ToyRun, keys_of, once, run_toy, step_once, toy_data


def nan_prediction(toy, guard, health):
    return health._replace(nonfinite_predictions=1)


def surge(toy, guard, health):
    toy.weights *= -1e4


def on_all_ranks(at, act, ranks):
    each = [once(at, act, rank) for rank in range(ranks)]
    return lambda toy, guard, rank, health: each[rank](toy, guard, rank, health)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return run_toy(tmp_path_factory.mktemp("clean"), ranks=3)


def test_a_healthy_run_is_left_alone(clean):
    assert clean.brief == []
    assert clean.state.step == 100
    assert clean.state.last_good_step == 100


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize(
    ("field", "value", "tensor"),
    [
        ("nonfinite_predictions", 1, "predictions"),
        ("loss", np.nan, "loss"),
        ("gradient_norm", np.inf, "gradients"),
        ("nonfinite_state", 2, "weights"),
    ],
)
def test_a_transient_fault_is_retried_in_its_own_step(tmp_path, clean, rank, field, value, tensor):
    run = run_toy(tmp_path, ranks=3, meddle=once(33, lambda t, g, h: h._replace(**{field: value}), rank))
    assert run.brief == [(33, "transient", "retry")]
    assert (run.state.incidents[0].rank, run.state.incidents[0].tensor) == (rank, tensor)
    np.testing.assert_array_equal(run.weights, clean.weights)


@pytest.mark.parametrize(("step", "restored"), [(1, 0), (15, 0), (16, 10), (35, 20), (36, 30)])
def test_a_rollback_goes_to_the_newest_checkpoint_past_probation(tmp_path, clean, step, restored):
    run = run_toy(tmp_path, ranks=3, mode="rollback", meddle=once(step, nan_prediction, 1))
    assert run.brief == [(step, "transient", "rollback")]
    assert run.state.incidents[0].restored_step == restored
    np.testing.assert_array_equal(run.weights, clean.weights)


def test_stop_mode_diagnoses_and_ends(tmp_path):
    run = run_toy(tmp_path, ranks=2, mode="stop", meddle=once(33, nan_prediction))
    assert run.brief == [(33, "transient", "stop")]
    assert run.ended.exit_status == 3


@pytest.mark.parametrize("value", [np.nan, 0.5], ids=["not finite", "differs"])
def test_state_that_no_loss_shows_never_reaches_a_checkpoint(tmp_path, clean, value):
    run = run_toy(tmp_path, ranks=3, meddle=once(27, lambda toy, g, h: toy.unused.fill(value), 2))
    (incident,) = run.state.incidents
    assert (incident.cause, incident.rank, incident.tensor, incident.restored_step) == (
        "corruption",
        2,
        "weights",
        20,
    )
    saves = [event.step for event in run.events if event.type == "checkpoint" and event.status == "saved"]
    assert saves == list(range(0, 101, 10))
    np.testing.assert_array_equal(run.weights, clean.weights)


def test_state_that_breaks_in_the_last_step_is_not_the_result(tmp_path):
    run = run_toy(tmp_path, steps=25, meddle=once(25, lambda toy, g, h: toy.unused.fill(np.inf)))
    assert run.brief == [(25, "corruption", "rollback")]
    assert run.ended is None


def test_bad_rows_on_several_ranks_are_named_once_and_stay_out(tmp_path):
    inputs, labels = toy_data()
    planted = [*keys_of(7, 0, 3)[[0, 5]], keys_of(7, 2, 3)[-1]]
    inputs[planted] = np.nan
    run = run_toy(tmp_path, ranks=3, steps=80, data=(inputs, labels))
    assert run.brief == [(7, "data", "quarantine")]
    assert [row.line for row in run.state.incidents[0].rows] == [key + 2 for key in planted]

    resumed = run_toy(tmp_path, ranks=2, steps=150, data=(inputs, labels))
    assert resumed.brief == []
    assert resumed.state.step == 150


def test_an_outlier_that_stays_finite_is_named_too(tmp_path):
    inputs, labels = toy_data()
    key = keys_of(40)[9]
    inputs[key], labels[key] = [1e6, 0, 0, 0], 0
    run = run_toy(tmp_path, ranks=2, data=(inputs, labels))
    assert run.brief == [(40, "data", "quarantine")]
    assert [row.line for row in run.state.incidents[0].rows] == [key + 2]


def test_too_many_bad_rows_stop_the_run(tmp_path):
    inputs, labels = toy_data()
    inputs[::16] = np.nan
    run = run_toy(tmp_path, data=(inputs, labels))
    assert run.brief[-1][1:] == ("data", "stop")
    assert "max_quarantined_share" in str(run.ended)
    assert run.state.summary()["quarantined_rows"] == 40


def test_blown_up_weights_cut_the_rate_and_blame_no_row(tmp_path):
    run = run_toy(tmp_path, ranks=2, meddle=on_all_ranks(47, surge, 2))
    assert run.brief == [(48, "divergence", "rollback")]
    assert run.state.incidents[0].rows == []
    assert 0.05 < run.state.learning_rate < 0.2
    assert run_toy(tmp_path, steps=110).state.learning_rate == run.state.learning_rate


def test_weights_that_are_right_about_all_rows_but_one_do_not_make_it_guilty(tmp_path):
    inputs, _ = toy_data()
    labels = (inputs[:, 0] > 0).astype(np.float32)
    labels[keys_of(31)[3]] = 1 - labels[keys_of(31)[3]]
    blow_up = once(30, lambda toy, guard, health: np.copyto(toy.weights, [1e5, 0, 0, 0]))
    assert run_toy(tmp_path, data=(inputs, labels), meddle=blow_up).brief == [(31, "divergence", "rollback")]


def test_steps_of_bad_data_are_skipped_and_nothing_else_is_changed(tmp_path):
    inputs, labels = toy_data()
    inputs[np.concatenate([keys_of(40), keys_of(41)])] = np.nan
    run = run_toy(tmp_path, steps=60, data=(inputs, labels))
    assert (run.brief, run.ended) == ([(40, "data", "quarantine"), (41, "data", "quarantine")], None)
    assert run.state.summary()["skipped_rows"] == 2 * 64
    assert run.state.learning_rate == pytest.approx(0.2)


def test_when_every_step_fails_from_some_point_on_the_attempts_are_bounded(tmp_path):
    inputs, labels = toy_data()
    inputs[keys_of(30)[0] :] = np.nan
    run = run_toy(tmp_path, steps=60, data=(inputs, labels))
    assert (run.ended.exit_status, run.brief[-1]) == (3, (33, "data", "stop"))
    assert "max_skipped_share" in str(run.ended)
    assert (tmp_path / "checkpoints" / f"step-{run.state.last_good_step:08d}").is_dir()


def test_a_fault_in_the_check_of_the_final_weights_belongs_to_the_last_step_after_an_early_stop(tmp_path):
    inputs, labels = toy_data()
    toy, run = Toy(inputs, labels), ToyRun()
    options = {
        "train_state": toy,
        "size": RunSize(4096, 100),
        "comm": SingleProcess(),
        "publish": run.publish,
    }
    guard = Guard(RunFolder(tmp_path), MonitorSettings(), **options)
    guard.start()
    while guard.step <= 5:
        step_once(toy, guard, SingleProcess())
    key = keys_of(5)[3]
    inputs[key] = np.nan
    slots = np.array([guard.slot(toy.measure(keys_of(5))[0])], np.float32)
    assert not guard.clears(slots, ToyAttempt(toy, keys_of(5)), is_last_step_again=True)
    guard.close()
    assert (run.brief, guard.quarantined(5).tolist()) == ([(5, "data", "quarantine")], [key])


def test_experiments_that_find_nothing_leave_no_trace_in_the_weights(tmp_path, clean):
    def raise_a_false_alarm(toy, guard, health):
        guard.recover(
            Fault(kind="trend", tensor="loss", what="looks odd", detector="high_loss", lasted_steps=30)
        )

    alarms = [once(77, raise_a_false_alarm, rank) for rank in range(3)]
    run = run_toy(
        tmp_path, ranks=3, meddle=lambda toy, guard, rank, health: alarms[rank](toy, guard, rank, health)
    )
    assert all(alarm.fired for alarm in alarms) and run.brief == []
    np.testing.assert_array_equal(run.weights, clean.weights)


def test_failing_on_fresh_weights_is_the_models_fault(tmp_path, monkeypatch):
    measure = Toy.measure

    def broken(toy, keys):
        health, gradient = measure(toy, keys)
        return health._replace(loss=np.nan), gradient

    monkeypatch.setattr(Toy, "measure", broken)
    run = run_toy(tmp_path, ranks=2)
    assert run.brief == [(1, "model", "stop")]
    assert run.state.incidents[0].rows == []


def test_inputs_that_are_all_nan_are_the_datas_fault_and_spend_its_budget(tmp_path):
    inputs, labels = toy_data()
    run = run_toy(tmp_path, ranks=2, data=(inputs * np.nan, labels))
    assert {cause for _, cause, _ in run.brief} == {"data"} and run.brief[-1][2] == "stop"


def test_budgets_refill_with_progress_and_not_without(tmp_path):
    def fails_every(gap):
        seen = set()

        def meddle(toy, guard, rank, health):
            is_first_time = guard.step % gap == 0 and guard.step not in seen
            seen.add(guard.step)
            return nan_prediction(toy, guard, health) if is_first_time else None

        return meddle

    rare = run_toy(tmp_path / "rare", meddle=fails_every(12), max_retries=2, refill_steps=10)
    assert (rare.ended, rare.state.count("retry")) == (None, 8)
    assert "check its hardware" in rare.state.incidents[-1].message
    frequent = run_toy(tmp_path / "frequent", meddle=fails_every(2), max_retries=2, refill_steps=10)
    assert frequent.brief[-1] == (6, "transient", "stop")


def test_a_detector_that_only_warns_changes_nothing(tmp_path):
    meddle = once(50, lambda toy, guard, health: health._replace(loss=1e6))
    run = run_toy(tmp_path, meddle=meddle, detectors={"loss_spike": "warn"})
    assert run.brief == []
    assert [event.detector for event in run.events if event.type == "notice"] == ["loss_spike"]
    assert run.state.window.thresholds["loss_spike"] > 0


def test_one_ranks_request_stops_all_after_the_same_step(tmp_path, clean):
    stopped = run_toy(
        tmp_path, ranks=3, meddle=once(23, lambda t, guard, h: setattr(guard, "stop_requested", True), 2)
    )
    assert stopped.ended.exit_status == 75
    resumed = run_toy(tmp_path, ranks=3)
    assert next(event.step for event in resumed.events if event.type == "training") == 23
    np.testing.assert_array_equal(resumed.weights, clean.weights)


def test_an_incident_has_a_folder(tmp_path):
    run = run_toy(tmp_path, ranks=2, meddle=once(33, nan_prediction, 1))
    folder = tmp_path / "incidents" / "0001"
    assert (folder / "diagnosis.txt").read_text().strip() == run.state.incidents[0].message
    assert json.loads((folder / "incident.json").read_text())["format"] == 2
    assert (folder / "batch.safetensors").exists()
    *_, healthy, faulty = csv.DictReader((folder / "health.csv").read_text().splitlines())
    assert (healthy["nonfinite_predictions"], faulty["nonfinite_predictions"], faulty["step"]) == (
        "0",
        "1",
        "33",
    )


def test_the_status_says_when_the_guard_saves_and_recovers(tmp_path, monkeypatch):
    status, seen = RankStatus(), []

    def note_phase(owner, name):
        method = getattr(owner, name)

        def noting(*arguments, **options):
            seen.append((name, status.phase))
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, noting)

    for owner, name in ((Toy, "measure"), (CheckpointManager, "start_save"), (ToyAttempt, "replay_tensors")):
        note_phase(owner, name)
    fault = once(15, lambda toy, guard, health: health._replace(nonfinite_predictions=1))
    run_toy(tmp_path, steps=20, meddle=fault, status=status)
    assert fault.fired and (status.phase, status.step) == ("training", 21)
    assert set(seen) == {
        ("measure", "training"),
        ("measure", "recovering"),
        ("start_save", "saving"),
        ("replay_tensors", "recovering"),
    }
