"""What /metrics says."""

import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evenkeel.monitor.common.settings import MetricsSettings, MonitorSettings
from evenkeel.monitor.exporters.liveness import Liveness
from evenkeel.monitor.exporters.metric_families import Families
from evenkeel.monitor.exporters.prometheus import as_text
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.run_state import RunState
from support.monitoring import AWKWARD_NAME, DEPLOY, Samples, ended, rollback, running, tool, window


class Moment:
    """A run's metrics on a clock that the test moves."""

    def __init__(self, *happened, name="clicks", **sections):
        self.now = 0.0
        self.settings = MonitorSettings.model_validate(sections)
        self.state = RunState()
        self.liveness = Liveness(self.settings.recovery.hang_seconds, lambda: self.now)
        self.publish(
            events.Launched(name=name, ranks=2, engine="mpi"),
            events.Training(step=0, last_step=100, hosts=["node0", "node1"]),
            *happened,
        )

    def publish(self, *happened):
        for event in happened:
            event.time = self.now
            if not isinstance(event, events.Heartbeat):
                self.state.apply(event)
            self.liveness.listen(event)

    def scrape(self):
        families = Families(self.state, self.liveness.pulse(), self.settings, self.now)
        return Samples(as_text(families.collect()).decode())


def beat(rank, collectives=0):
    return events.Heartbeat(rank=rank, step=1, phase="train", collectives=collectives)


def eventful(**options):
    moment = Moment(**options)
    moment.now = 4.0
    moment.publish(
        window(1, 20),
        events.Checkpoint(step=10, status="saved", seconds=0.4, pause_seconds=0.02),
        events.Checkpoint(step=10, status="good"),
        rollback(21, 10, nonfinite_ranks=[1], skipped_rows=7, learning_rate=0.001),
        window(11, 20, learning_rate=0.001),
        events.TrainingAuc(step=20, auc=0.7),
        events.Evaluated(
            step=20, metrics={"validation": {"auc": 0.8, "logloss": 0.5}, "tiny": {"auc": None}}
        ),
    )
    moment.now = 5.0
    return moment


def test_values_match_those_worked_out_by_hand():
    samples = eventful().scrape()
    expected = {
        "step": [20],
        "rank_loss": [0.5, 1.5],
        "rank_gradient_norm": [3, 3],
        "rank_up": [1, 1],
        "rank_memory_bytes": [2**30, 2**30],
        "rank_step_seconds": [0.01, 0.01, 0.06, 0.06, 0.03, 0.03],
        "auc": [0.7, 0.8],
        "learning_rate": [0.001],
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
    moment = eventful()
    moment.publish(events.Checkpoint(step=20, status="saved"), rollback(21, 10))
    samples = moment.scrape()
    assert samples.values("step") == samples.values("last_checkpoint_step") == [10]
    assert samples.values("auc") == []


def everything(**options):
    moment = eventful(**options)
    for step in (901, 902, 903):
        moment.publish(window(step, step, compute_seconds=[0.1, 5.0]))
    while_running = moment.scrape()
    gate = events.Gate(name="accept.at_least.auc", passed=True, value=0.8, limit=0.7, message="")
    moment.publish(ended(gates=[gate]))
    return while_running, moment.scrape()


def test_promtool_finds_nothing_to_say():
    for samples in everything(name=AWKWARD_NAME, metrics={"labels": {"team": AWKWARD_NAME}}):
        assert tool("promtool", "check", "metrics", text=samples.text) == ""


def test_the_manual_lists_every_metric_and_the_rules_use_no_others():
    exported = {sample.name for samples in everything() for sample in samples.all}
    manual = (DEPLOY.parent / "docs/monitoring.md").read_text()
    assert set(re.findall(r"`(evenkeel_[a-z_]+)", manual)) == exported
    assert set(re.findall(r"\bevenkeel_[a-z_]+", (DEPLOY / "prometheus/rules.yml").read_text())) <= exported


def test_no_constant_label_can_overwrite_one_of_ours():
    # A job may call a label `gate`, and on the one metric that has its own, ours stands.
    assert everything(metrics={"labels": {"gate": "mine"}})[1].values(
        "gate_failed", gate="accept.at_least.auc"
    )
    for name in {name for samples in everything() for sample in samples.all for name in sample.labels} - {
        "gate"
    }:
        with pytest.raises(ValueError, match="choose another name"):
            MetricsSettings(labels={name: "mine"})


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.text('a "\\n\n\r{}=,#<é\u2028🙂', min_size=1))
def test_any_name_comes_back_as_it_was_on_every_series(text):
    samples = Moment(window(1, 2), name=text, metrics={"labels": {"team": text}}).scrape()
    assert {(sample.labels["run"], sample.labels["team"]) for sample in samples.all} == {(text, text)}


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.sampled_from([math.nan, math.inf, -math.inf, None]), st.floats())
def test_gauges_are_finite_or_absent(bad, any_number):
    moment = Moment(
        window(1, 2, loss_mean=[0.5, bad], learning_rate=bad, thresholds={"loss_spike": any_number}),
        window(3, 3, loss_mean=[0.5, bad], gradient_norm_mean=[any_number, bad], seconds=0),
        events.Evaluated(step=3, metrics={"validation": {"auc": bad, "logloss": any_number}}),
    )
    samples = moment.scrape()
    assert all(math.isfinite(sample.value) for sample in samples.all)
    assert samples.values("rank_loss") == [0.5]
    assert samples.values("auc") == []


def test_every_counter_is_there_at_zero_before_anything_happens():
    def counters(samples):
        return {(one.name, str(one.labels)): one.value for one in samples.all if one.name.endswith("_total")}

    at_first = counters(Moment().scrape())
    assert set(at_first.values()) == {0}
    assert at_first.keys() == counters(eventful().scrape()).keys()


def test_a_fault_before_the_first_scrape_leaves_its_time():
    assert eventful().scrape().values("last_incident_timestamp_seconds", cause="divergence") == [4]


def test_a_silent_rank_is_down_and_loses_its_loss():
    moment = Moment(window(1, 10), beat(0), beat(1))
    moment.now = 11.0
    moment.publish(beat(0))
    samples = moment.scrape()
    assert samples.values("rank_up") == [1, 0]
    assert samples.values("rank_heartbeat_age_seconds") == [0, 11]
    assert samples.values("rank_loss") == [0.5]
    moment.publish(beat(1))
    assert moment.scrape().values("rank_loss") == [0.5, 1.5]


@pytest.mark.parametrize(
    "death",
    [events.Crashed(rank=1, message="boom"), rollback(11, 0, rank=1, cause="hang", action="restart")],
)
def test_a_rank_known_to_be_dead_is_down_at_once_and_up_after_the_restart(death):
    moment = Moment(window(1, 10), beat(0), beat(1), death)
    assert moment.scrape().values("rank_up") == [1, 0]
    moment.publish(events.Training(step=0, last_step=100, hosts=["node0", "node2"]))
    assert moment.scrape().values("rank_up", rank="1", host="node2") == [1]


def test_without_heartbeats_steps_are_the_sign_of_life():
    moment = Moment(window(1, 10), recovery={"hang_seconds": 100})
    moment.now = 99.0
    assert moment.scrape().values("rank_up") == [1, 1]
    moment.now = 101.0
    assert moment.scrape().values("rank_up") == [0, 0]


def test_heartbeats_are_progress_only_while_collectives_go_on():
    moment = Moment(beat(0, 5))
    for moment.now, collectives in [(10.0, 6), (20.0, 6)]:
        moment.publish(beat(0, collectives))
    assert moment.scrape().values("last_progress_timestamp_seconds") == [10]


def test_an_ended_run_has_no_rank_up_and_keeps_its_last_numbers():
    moment = eventful()
    moment.publish(ended())
    moment.now = 1000.0
    samples = moment.scrape()
    assert samples.values("rank_up") == [0, 0]
    assert samples.values("rank_loss") == [0.5, 1.5]
    assert samples.values("goodput_ratio") == [pytest.approx(0.4)]
    assert samples.values("state", state="finished") == [1]
    assert samples.values("last_success_timestamp_seconds") == [5]


def test_goodput_leaves_out_the_time_between_launches():
    moment = Moment()
    moment.now = 2.0
    moment.publish(window(1, 10), ended("stopped"))
    moment.now = 500.0
    moment.publish(events.Launched(name="clicks", ranks=2, engine="mpi"))
    moment.now = 502.0
    assert moment.scrape().values("goodput_ratio") == [0.25]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 300), st.floats(0, 1)), max_size=4))
def test_goodput_counts_each_standing_step_once_in_bounded_memory(stretches):
    moment = Moment()
    for windows, share_kept in stretches:
        start = moment.state.step
        moment.publish(*(window(start + 10 * n + 1, start + 10 * n + 10) for n in range(windows)))
        moment.publish(rollback(moment.state.step + 1, int(share_kept * moment.state.step)))
    assert moment.state.goodput.ratio(now=10_000) == pytest.approx(0.1 * moment.state.step / 10_000)
    assert len(moment.state.goodput.marks) <= 129


def test_counters_outlive_a_resume(tmp_path):
    with running(tmp_path) as run:
        run.publish(window(1, 10), rollback(11, 0, nonfinite_ranks=[3]), ended("stopped"))
    with running(tmp_path) as run:
        samples = run.scrape()
    assert samples.values("rollbacks_total") == [1]
    assert samples.values("examples_total") == [1000]
    assert samples.values("nonfinite_total", rank="3") == [1]
