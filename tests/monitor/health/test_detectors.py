import json
import math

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
        (HEALTHY + [stats(loss=1.2)] * 100, (375, "high_loss")),
        ([stats(loss=0.7)] + [stats(loss=1.2)] * 100, (75, "high_loss")),
        ([stats(rate=math.nan)] + [stats(loss=1.2, rate=math.nan)] * 100, (75, "high_loss")),
        (HEALTHY + [stats(spread=0)] * 100, (350, "collapse")),
        ([stats(spread=0)] * 100, (50, "collapse")),
        ([stats()] + [stats(loss=0.6, expected=0.5)] * 100, (75, "overconfidence")),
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
        pytest.param(HEALTHY + [stats(loss=0.5 + 1.4 * 0.98**n) for n in range(300)], id="new data, learned"),
        pytest.param(HEALTHY + [stats(loss=0.6, expected=0.5)] * 300, id="a late change in the data"),
    ],
)
def test_a_healthy_run_raises_no_alarm(readings):
    assert first_alarm(readings) is None


@pytest.mark.parametrize("is_log_loss", [True, False])
@pytest.mark.parametrize("usual_rate", [0.005, 0.0001])
def test_rare_clicks_in_small_batches_whose_rate_drifts_raise_no_alarm(usual_rate, is_log_loss):
    random, readings = np.random.default_rng(0), []
    for rate in usual_rate * np.exp(1.5 * np.sin(np.linspace(0, 2 * np.pi, 1500))):
        rate, clicks = float(rate), int(random.binomial(32, rate))
        loss = -(clicks * math.log(rate) + (32 - clicks) * math.log(1 - rate))
        expected = -32 * (rate * math.log(rate) + (1 - rate) * math.log(1 - rate))
        readings.append(
            StepStats(
                loss, 32, 32, abs(clicks - 32 * rate), 0.3, clicks if is_log_loss else math.nan, expected
            )
        )
    assert readings[0].loss < 1, "the first step has no click"
    assert first_alarm(readings) is None


def test_drift_blames_the_rank_whose_weights_changed_or_else_the_minority():
    same, other = Health(weights_digest=1), Health(weights_digest=2)
    assert drift_fault([same, same]) is None
    assert drift_fault([other._replace(weights_altered=1), same]).ranks == (0,)
    assert drift_fault([same, other, same]).ranks == (1,)
    assert drift_fault([same, other]).ranks == ()
