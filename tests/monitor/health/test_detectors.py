import json
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest

from evenkeel.monitor import Health
from evenkeel.monitor.common.settings import DetectorSettings
from evenkeel.monitor.health.detectors import Detectors
from evenkeel.monitor.health.faults import drift_fault
from evenkeel.monitor.health.step_stats import StepStats


def stats(loss=0.5, norm=1.0, spread=1.0, rate=0.4, rows=100, expected=None):
    return StepStats(loss * rows, rows, rows, norm * rows, spread, rate * rows, (expected or loss) * rows)


def first_alarm(readings, **modes):
    """Saved and restored at every step, as a checkpoint would."""
    detectors = Detectors(DetectorSettings(**modes))
    for step, current in enumerate(readings, 1):
        if faults := detectors.inspect(current):
            return step, faults[0].detector
        detectors.learn(current)
        detectors.restore(json.loads(json.dumps(detectors.saved(), allow_nan=False)))
    return None


HEALTHY = [stats()] * 300


@pytest.mark.parametrize(
    ("readings", "alarm"),
    [
        ([*HEALTHY, stats(loss=5)], (301, "loss_spike")),
        ([stats(), stats(loss=5)], (2, "loss_spike")),
        ([*HEALTHY, stats(norm=1000)], (301, "gradient_spike")),
        ([*HEALTHY, replace(stats(), statistics_growth=50)], (301, "statistics_spike")),
        (HEALTHY + [stats(loss=1.2)] * 100, (326, "high_loss")),
        ([stats(loss=0.7)] + [stats(loss=1.2)] * 100, (76, "high_loss")),
        (HEALTHY + [stats(spread=0)] * 100, (350, "collapse")),
        ([stats(spread=0)] * 100, (50, "collapse")),
        ([stats(loss=0.6)] + [stats(loss=0.6, expected=0.5)] * 100, (75, "overconfidence")),
    ],
)
def test_trouble_is_caught_within_the_default_probation(readings, alarm):
    assert first_alarm(readings) == alarm
    assert first_alarm(readings, **{alarm[1]: "off"}) is None


@pytest.mark.parametrize(
    "readings",
    [
        pytest.param(
            [*HEALTHY, stats(loss=9, norm=300, rows=1, spread=math.inf)], id="a last batch of one row"
        ),
        pytest.param(
            [stats(loss=8 * 0.999**n, expected=0.3) for n in range(300)], id="a bad start that fixes"
        ),
        pytest.param(HEALTHY + [stats(loss=0.54, expected=0.4)] * 300, id="a small, late change in the data"),
    ],
)
def test_a_healthy_run_raises_no_alarm(readings):
    assert first_alarm(readings) is None


@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1e3, 1e6])
def test_another_loss_is_judged_by_its_own_scale_and_noise(scale):
    def run_of(losses):
        return [stats(loss=scale * loss, norm=scale, rate=math.nan, expected=math.nan) for loss in losses]

    random = np.random.default_rng(0)
    calm, noisy = random.normal(1, 0.02, 600), random.normal(1, 0.3, 600)
    late = np.arange(600) >= 400
    assert first_alarm(run_of([*calm, 10])) == (601, "loss_spike")
    assert first_alarm(run_of(calm + 0.15 * late))[1] == "high_loss"
    assert first_alarm(run_of(noisy + 0.15 * late)) is None


@pytest.mark.parametrize("usual_rate", [0.005, 0.0001])
def test_rare_clicks_in_small_batches_raise_no_alarm(usual_rate):
    random, readings = np.random.default_rng(0), []
    for clicks in random.binomial(32, usual_rate, 1500).tolist():
        loss = -(clicks * math.log(usual_rate) + (32 - clicks) * math.log(1 - usual_rate))
        expected = -32 * sum(share * math.log(share) for share in (usual_rate, 1 - usual_rate))
        readings.append(StepStats(loss, 32, 32, abs(clicks - 32 * usual_rate), 0.3, clicks, expected))
    assert readings[0].loss < 1, "the first step has no click"
    assert first_alarm(readings) is None


@pytest.mark.parametrize("seed", range(5))
def test_a_heavy_tail_costs_few_investigations_once_its_spikes_are_accepted(seed):
    detectors, alarms = Detectors(DetectorSettings()), 0
    for loss in (np.random.default_rng(seed).lognormal(0, 1.2, (5000, 32)) ** 2).mean(axis=1).tolist():
        current = stats(loss=loss, norm=loss**0.5, rate=math.nan, expected=math.nan)
        while faults := detectors.inspect(current):
            alarms += 1
            detectors.accept(faults[0], current)
        detectors.learn(current)
    assert alarms <= 6


def test_a_detector_saved_by_an_earlier_release_starts_afresh():
    detectors = Detectors(DetectorSettings())
    detectors.restore(
        {"high_loss": {"best": 0.4, "steps": 70}, "loss_spike": {"floor": 1, "peaks": [2], "steps": 70}}
    )
    assert "high_loss" not in detectors.thresholds() and detectors.thresholds()["loss_spike"] == 8


def test_drift_blames_the_rank_whose_weights_changed_or_else_the_minority():
    same, other = Health(weights_digest=1), Health(weights_digest=2)
    assert drift_fault([same, same]) is None
    assert drift_fault([other._replace(weights_altered=1), same]).ranks == (0,)
    assert drift_fault([same, other, same]).ranks == (1,)
    assert drift_fault([same, other]).ranks == ()


def test_a_health_with_tasks_stays_a_tuple_of_numbers_and_keeps_them():
    health = Health(loss=3, weight=2).with_tasks({"click": Health(loss=1, weight=2)})
    assert np.array(health).shape == (len(Health._fields),)
    for copy in (pickle.loads(pickle.dumps(health)), health._replace(rows=2)):
        assert (copy.loss, copy.tasks["click"].loss, copy.of_task("click").loss) == (3, 1, 1)
