"""The order and timing of one receiver's messages, on a clock that the test moves."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from evenkeel.monitor.alerts.alert import Alert, Origin
from evenkeel.monitor.alerts.outbox import BURST, Outbox
from support.monitoring import ended, rollback

ORIGIN = Origin("clicks", "/runs/clicks", {})
CAUSES = ("data", "transient", "corruption")


def ticket(cause="data"):
    return Alert("EvenkeelRecovered", ORIGIN, rollback(2, 1, cause=cause))


def drain(outbox, now):
    sent = []
    while alert := outbox.peek(now):
        sent.append(alert)
        outbox.mark_done(now)
    return sent


def test_the_back_off_doubles_up_to_a_minute_and_heeds_retry_after():
    outbox, times = Outbox(30, None, []), [0.0]
    outbox.put(ticket(), 0)
    for asked in [0, 0, 10, 0, 0, 0, 0, 0, 9999]:
        assert outbox.peek(times[-1])
        outbox.mark_failed(times[-1], asked)
        times.append(outbox.due_at())
        assert outbox.peek(times[-1] - 0.01) is None
    assert [later - earlier for earlier, later in pairwise(times)] == [0.5, 1, 10, 4, 8, 16, 32, 60, 60]


def test_a_storm_gets_one_message_an_interval_and_a_quiet_period_restores_the_burst():
    outbox, sent = Outbox(30, None, []), []
    for now in [*range(70), *range(1000, 1000 + BURST)]:
        outbox.put(ticket(), now)
        sent += [(now, alert.count) for alert in drain(outbox, now)]
    assert sent[:BURST] == [(now, 1) for now in range(BURST)]
    assert sent[BURST : BURST + 3] == [(30, 31 - BURST), (60, 30), (1000, 10)]
    assert sent[BURST + 3 :] == [(now, 1) for now in range(1001, 1000 + BURST)]


def test_a_page_does_not_wait_for_a_storm():
    outbox = Outbox(30, None, [])
    for _ in range(20):
        outbox.put(ticket(), 0)
    outbox.put(Alert("EvenkeelGaveUp", ORIGIN, ended("failed")), 0)
    assert [alert.severity for alert in drain(outbox, 0)] == ["ticket"] * (BURST + 1) + ["page"]


def test_what_fires_is_sent_again_until_it_resolves():
    alert = ticket()
    outbox = Outbox(30, 60, [alert])
    assert [len(drain(outbox, now)) for now in (0, 59, 60)] == [1, 0, 1]
    assert outbox.due_at() == 120
    outbox.put(replace(alert, resolved_at=61), 61)
    assert [len(drain(outbox, now)) for now in (61, 120)] == [1, 0]
    assert outbox.due_at() is None


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(CAUSES), st.booleans(), st.floats(0, 20), st.integers(0, 9)),
        min_size=30,
        max_size=120,
    )
)
def test_whatever_the_outages_every_incident_is_counted_and_the_final_status_is_right(script):
    outbox, now, sent = Outbox(30, None, []), 0.0, []
    incidents, is_firing = Counter(), {}
    for cause, resolves, pause, chance in script:
        now += pause
        is_resolution = resolves and is_firing.get(cause)
        outbox.put(replace(ticket(cause), resolved_at=now if is_resolution else None), now)
        incidents[cause] += not is_resolution
        is_firing[cause] = not is_resolution
        if chance == 9:
            sent += drain(outbox, now)
        elif outbox.peek(now):
            outbox.mark_failed(now)
        assert len(outbox) <= 2 * BURST + 3 * len(CAUSES)
    outbox.flush()
    sent += drain(outbox, now)
    counted = Counter(one.event.cause for one in sent if one.resolved_at is None for _ in range(one.count))
    assert counted == incidents
    assert {alert.event.cause: alert.resolved_at is None for alert in sent} == is_firing
