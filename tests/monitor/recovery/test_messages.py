"""An incident says whether rows were quarantined, excluded or skipped."""

import pytest

from evenkeel.monitor.health.faults import Fault
from evenkeel.monitor.recovery.diagnosis import Diagnosis
from evenkeel.monitor.recovery.messages import Outcome, describe_incident
from evenkeel.monitor.recovery.policy import Decision
from evenkeel.monitor.recovery.protocols import BadRange, BadRow

ROW = BadRow(7, "clicks.csv", 9)
FILE, RANGE = (BadRange(range(7, 99), ROW, (9, 100), is_whole, "") for is_whole in (True, False))


@pytest.mark.parametrize(
    ("found", "words"),
    [
        ({"bad_rows": (ROW,)}, "The row is quarantined"),
        ({"bad_range": FILE}, "The file is excluded"),
        ({"bad_range": RANGE, "bad_rows": (ROW,)}, "The range is excluded (with 1 other row quarantined)"),
        ({}, "The step is skipped"),
    ],
)
def test_an_incident_says_what_happens_to_the_bad_rows(found, words):
    fault = Fault(kind="nonfinite", tensor="loss", what="the loss is NaN")
    message = describe_incident(
        Diagnosis(step=3, fault=fault, cause="data", **found),
        Decision(action="quarantine", cause="data", skips_step=not found),
        Outcome(restored_step=None, learning_rate=0.1, hosts=[], transients_on_host=0, released_rows=0),
    )
    assert f"{words} and training goes on." in message.splitlines()
