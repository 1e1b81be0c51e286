"""The content of /metrics."""

import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenkeel.monitor.common.settings import MetricsSettings, MonitorSettings
from evenkeel.monitor.exporters.liveness import Liveness
from evenkeel.monitor.exporters.metric_families import RunCollector
from evenkeel.monitor.exporters.prometheus import render_text
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.run_state import RunState
from support.monitoring import (
    AWKWARD_NAME,
    DEPLOY,
    Samples,
    data_checked,
    ended,
    rollback,
    running,
    tool,
    window,
)


class SimulatedMetrics:
    """A run's metrics on a clock that the test moves."""

    def __init__(self, *new_events, name="clicks", **sections):
        self.now = 0.0
        self.settings = MonitorSettings.model_validate(sections)
        self.state = RunState()
        self.liveness = Liveness(self.settings.recovery.hang_seconds, lambda: self.now)
        self.publish(
            events.Launched(name=name, ranks=2, engine="mpi"),
            events.Training(step=0, last_step=100, hosts=["node0", "node1"], table_bytes=[640, 320]),
            *new_events,
        )

    def publish(self, *new_events):
        for event in new_events:
            event.time = self.now
            if not isinstance(event, events.Heartbeat):
                self.state.apply(event)
            self.liveness.listen(event)

    def scrape(self):
        collector = RunCollector(self.state, self.liveness.snapshot(), self.settings, self.now)
        return Samples(render_text(collector.collect()).decode())


def heartbeat(rank, collectives=0):
    return events.Heartbeat(rank=rank, step=1, phase="train", collectives=collectives)


def make_eventful_run(**options):
    simulated = SimulatedMetrics(**options)
    simulated.now = 4.0
    simulated.publish(
        data_checked(),
        window(1, 20),
        events.Checkpoint(step=10, status="saved", seconds=0.4, pause_seconds=0.02),
        events.Checkpoint(step=10, status="good"),
        rollback(21, 10, nonfinite_ranks=[1], skipped_rows=7, learning_rate=0.001),
        window(
            11,
            20,
            learning_rate=0.001,
            update_ratios={"dense": 0.01, AWKWARD_NAME: 0.5},
            task_losses={"click": 0.25},
        ),
        events.TrainingAuc(step=20, auc=0.7),
        events.Evaluated(
            step=20, metrics={"validation": {"auc": 0.8, "logloss": 0.5}, "tiny": {"auc": None}}
        ),
    )
    simulated.now = 5.0
    return simulated


def test_values_match_those_computed_by_hand():
    samples = make_eventful_run().scrape()
    expected = {
        "step": [20],
        "rank_loss": [0.5, 1.5],
        "rank_gradient_norm": [3, 3],
        "rank_up": [1, 1],
        "rank_memory_bytes": [2**30, 2**30],
        "rank_table_bytes": [640, 320],
        "rank_exchanged_bytes_total": [30_000, 60_000],
        "rank_step_seconds": [0.01, 0.01, 0.06, 0.06, 0.03, 0.03],
        "auc": [0.7, 0.8],
        "learning_rate": [0.001],
        "update_ratio": [0.01, 0.5],
        "task_loss": [0.25],
        "examples_total": [3000],
        "examples_per_second": [1000],
        "nonfinite_total": [0, 1],
        "rollbacks_total": [1],
        "restarts_total": [0],
        "skipped_rows_total": [7],
        "open_incidents": [1],
        "last_good_checkpoint_step": [10],
        "checkpoint_age_seconds": [1],
        "checkpoint_duration_seconds": [0.4],
        "checkpoint_interval_seconds": [60],
        "detector_threshold": [4, 300],
        "time_left_seconds": [8],
        # Three seconds of steps, one of them rolled back, in five seconds.
        "goodput_ratio": [0.4],
        "last_success_timestamp_seconds": [],
    }
    assert {name: samples.values(name) for name in expected} == {
        name: pytest.approx(values) for name, values in expected.items()
    }
    assert samples.values("incidents_total", cause="divergence", action="rollback") == [1]
    assert samples.values("rank_up", rank="1", host="node1") == [1]
    assert samples.values("auc", set="validation") == [0.8]


def test_a_rollback_takes_back_what_the_discarded_steps_had_set():
    simulated = make_eventful_run()
    simulated.publish(events.Checkpoint(step=20, status="saved"), rollback(21, 10))
    samples = simulated.scrape()
    assert samples.values("step") == samples.values("last_checkpoint_step") == [10]
    assert samples.values("auc") == samples.values("update_ratio") == []


def test_an_update_ratio_stays_until_the_next_is_measured():
    simulated = make_eventful_run()
    simulated.publish(window(21, 30))
    assert simulated.scrape().values("update_ratio", layer=AWKWARD_NAME) == [0.5]
    simulated.publish(window(31, 40, update_ratios={"dense": 0.02, AWKWARD_NAME: math.inf}))
    assert simulated.scrape().values("update_ratio") == [0.02]


def test_no_counter_falls_when_rows_are_released():
    simulated = SimulatedMetrics(rollback(5, None, cause="data", action="quarantine", quarantined_rows=3))
    simulated.publish(rollback(9, 0, released_rows=2))
    samples = simulated.scrape()
    assert (samples.values("quarantined_rows_total"), samples.values("released_rows_total")) == ([3], [2])
    assert simulated.state.summary()["quarantined_rows"] == 1


@pytest.mark.parametrize(
    ("cause", "action", "is_open"),
    [("shift", "notice", False), ("divergence", "notice", False), ("hardware", "restart", True)],
)
def test_notices_and_hardware_faults_count_from_zero_and_a_notice_is_not_open(cause, action, is_open):
    simulated = SimulatedMetrics()
    assert simulated.scrape().values("incidents_total", cause=cause, action=action) == [0]
    simulated.publish(rollback(5, None, cause=cause, action=action))
    samples = simulated.scrape()
    assert samples.values("incidents_total", cause=cause, action=action) == [1]
    assert samples.values("open_incidents") == [is_open]


def scrape_running_and_ended(**options):
    simulated = make_eventful_run(**options)
    for step in (901, 902, 903):
        simulated.publish(window(step, step, compute_seconds=[0.1, 5.0], task_losses={"click": 0.25}))
    while_running = simulated.scrape()
    gate = events.Gate(name="accept.at_least.auc", passed=True, value=0.8, limit=0.7, message="")
    simulated.publish(ended(gates=[gate]))
    return while_running, simulated.scrape()


def test_promtool_reports_no_problems():
    for samples in scrape_running_and_ended(name=AWKWARD_NAME, metrics={"labels": {"team": AWKWARD_NAME}}):
        assert tool("promtool", "check", "metrics", text=samples.text) == ""


def test_the_manual_lists_every_metric_and_the_rules_use_no_others():
    exported = {sample.name for samples in scrape_running_and_ended() for sample in samples.all}
    manual = (DEPLOY.parent / "docs/reference/prometheus.md").read_text()
    assert set(re.findall(r"`(evenkeel_[a-z_]+)", manual)) == exported
    assert set(re.findall(r"\bevenkeel_[a-z_]+", (DEPLOY / "prometheus/rules.yml").read_text())) <= exported


def test_no_constant_label_can_overwrite_one_of_ours():
    # A job may call a label `gate`, `layer`, `kind`, `feature` or `task`. On a metric with its own, ours stands.
    samples = make_eventful_run(metrics={"labels": {"layer": "mine"}}).scrape()
    assert samples.values("update_ratio", layer="dense") == [0.01]
    assert samples.values("step", layer="mine") == [20]
    assert scrape_running_and_ended(metrics={"labels": {"gate": "mine"}})[1].values(
        "gate_failed", gate="accept.at_least.auc"
    )
    for name in {
        name for samples in scrape_running_and_ended() for sample in samples.all for name in sample.labels
    } - {"gate", "layer", "kind", "feature", "task"}:
        with pytest.raises(ValueError, match="choose another name"):
            MetricsSettings(labels={name: "mine"})


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.text('a "\\n\n\r{}=,#<é\u2028🙂', min_size=1))
def test_any_name_comes_back_as_it_was_on_every_series(text):
    samples = SimulatedMetrics(window(1, 2), name=text, metrics={"labels": {"team": text}}).scrape()
    assert {(sample.labels["run"], sample.labels["team"]) for sample in samples.all} == {(text, text)}


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.sampled_from([math.nan, math.inf, -math.inf, None]), st.floats())
def test_gauges_are_finite_or_absent(bad, any_number):
    simulated = SimulatedMetrics(
        window(1, 2, loss_mean=[0.5, bad], learning_rate=bad, thresholds={"loss_spike": any_number}),
        window(3, 3, loss_mean=[0.5, bad], gradient_norm_mean=[any_number, bad], seconds=0),
        events.Evaluated(step=3, metrics={"validation": {"auc": bad, "logloss": any_number}}),
    )
    samples = simulated.scrape()
    assert all(math.isfinite(sample.value) for sample in samples.all)
    assert samples.values("rank_loss") == [0.5]
    assert samples.values("auc") == []


def test_every_counter_is_there_at_zero_before_anything_happens():
    def counters(samples):
        return {(one.name, str(one.labels)): one.value for one in samples.all if one.name.endswith("_total")}

    at_first = counters(SimulatedMetrics().scrape())
    assert set(at_first.values()) == {0}
    assert at_first.keys() == counters(make_eventful_run().scrape()).keys()


def test_a_fault_before_the_first_scrape_leaves_its_time():
    assert make_eventful_run().scrape().values("last_incident_timestamp_seconds", cause="divergence") == [4]


def test_a_silent_rank_is_down_and_loses_its_loss():
    simulated = SimulatedMetrics(window(1, 10), heartbeat(0), heartbeat(1))
    simulated.now = 11.0
    simulated.publish(heartbeat(0))
    samples = simulated.scrape()
    assert samples.values("rank_up") == [1, 0]
    assert samples.values("rank_heartbeat_age_seconds") == [0, 11]
    assert samples.values("rank_loss") == [0.5]
    simulated.publish(heartbeat(1))
    assert simulated.scrape().values("rank_loss") == [0.5, 1.5]


@pytest.mark.parametrize(
    "death",
    [events.Crashed(rank=1, message="boom"), rollback(11, 0, rank=1, cause="hang", action="restart")],
)
def test_a_rank_known_to_be_dead_is_down_at_once_and_up_after_the_restart(death):
    simulated = SimulatedMetrics(window(1, 10), heartbeat(0), heartbeat(1), death)
    assert simulated.scrape().values("rank_up") == [1, 0]
    simulated.publish(events.Training(step=0, last_step=100, hosts=["node0", "node2"]))
    assert simulated.scrape().values("rank_up", rank="1", host="node2") == [1]


def test_without_heartbeats_steps_keep_ranks_alive():
    simulated = SimulatedMetrics(window(1, 10), recovery={"hang_seconds": 100})
    simulated.now = 99.0
    assert simulated.scrape().values("rank_up") == [1, 1]
    simulated.now = 101.0
    assert simulated.scrape().values("rank_up") == [0, 0]


def test_heartbeats_are_progress_only_while_collectives_go_on():
    simulated = SimulatedMetrics(heartbeat(0, 5))
    for simulated.now, collectives in [(10.0, 6), (20.0, 6)]:
        simulated.publish(heartbeat(0, collectives))
    assert simulated.scrape().values("last_progress_timestamp_seconds") == [10]


def test_an_ended_run_has_no_rank_up_and_keeps_its_last_numbers():
    simulated = make_eventful_run()
    simulated.publish(ended())
    simulated.now = 1000.0
    samples = simulated.scrape()
    assert samples.values("rank_up") == [0, 0]
    assert samples.values("rank_loss") == [0.5, 1.5]
    assert samples.values("goodput_ratio") == [pytest.approx(0.4)]
    assert samples.values("state", state="finished") == [1]
    assert samples.values("last_success_timestamp_seconds") == [5]


def test_goodput_leaves_out_the_time_between_launches():
    simulated = SimulatedMetrics()
    simulated.now = 2.0
    simulated.publish(window(1, 10), ended("stopped"))
    simulated.now = 500.0
    simulated.publish(events.Launched(name="clicks", ranks=2, engine="mpi"))
    simulated.now = 502.0
    assert simulated.scrape().values("goodput_ratio") == [0.25]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 300), st.floats(0, 1)), max_size=4))
def test_goodput_counts_each_kept_step_once_in_bounded_memory(segments):
    simulated = SimulatedMetrics()
    for windows, share_kept in segments:
        start = simulated.state.step
        simulated.publish(*(window(start + 10 * n + 1, start + 10 * n + 10) for n in range(windows)))
        simulated.publish(rollback(simulated.state.step + 1, int(share_kept * simulated.state.step)))
    assert simulated.state.goodput.ratio(now=10_000) == pytest.approx(0.1 * simulated.state.step / 10_000)
    assert len(simulated.state.goodput.marks) <= 129


def test_counters_outlive_a_resume(tmp_path):
    with running(tmp_path) as run:
        run.publish(window(1, 10), rollback(11, 0, nonfinite_ranks=[3]), ended("stopped"))
    with running(tmp_path) as run:
        samples = run.scrape()
    assert samples.values("rollbacks_total") == [1]
    assert samples.values("examples_total") == [1000]
    assert samples.values("nonfinite_total", rank="3") == [1]
