"""Alerts that the run sends itself, from the journal to a receiver."""

import json
import logging

import pytest

from evenkeel.monitor.alerts.outbox import BURST
from evenkeel.monitor.journal import events
from support.monitoring import (
    AWKWARD_NAME,
    Inbox,
    alertmanager,
    ended,
    get,
    notified,
    rollback,
    running,
    window,
)
from support.processes import free_port, wait_until


@pytest.fixture
def inbox():
    with Inbox() as server:
        yield server


def list_alerts(inbox):
    return [(body["alert"], body["status"]) for body in inbox.bodies]


def test_the_webhook_gets_the_diagnosis_and_then_the_resolution(tmp_path, inbox):
    row = events.Row(file="clicks.csv", line=18233, column="price")
    fault = rollback(21, 10, number=1, rank=1, cause="data", tensor="predictions", rows=[row])
    with running(tmp_path, alerts={"webhook": inbox.url}, metrics={"labels": {"team": "ads"}}) as run:
        run.publish(window(1, 20), fault, window(11, 20))
        wait_until(lambda: inbox.posts)
        healthy = window(21, 30)
        run.publish(healthy, ended())
    fired, resolved = inbox.bodies
    assert fired == fault.model_dump() | {
        "format": 1,
        "status": "firing",
        "resolved_at": None,
        "alert": "EvenkeelRecovered",
        "severity": "ticket",
        "summary": "clicks rolled back to step 10 after a fault at step 21 (cause: data)",
        "run": "clicks",
        "run_folder": str(tmp_path),
        "labels": {"team": "ads"},
        "count": 1,
        "earlier": [],
    }
    assert resolved == fired | {"status": "resolved", "resolved_at": healthy.time}


@pytest.mark.parametrize(
    ("cause", "step", "when"),
    [("shift", 11, "at step 11"), ("divergence", 11, "at step 11"), ("data", 0, "before its first step")],
)
def test_a_notice_is_sent_once_with_its_evidence_and_never_as_a_recovery(tmp_path, inbox, cause, step, when):
    notice = rollback(step, None, cause=cause, action="notice", evidence=["The label rate is 0.9."])
    with Inbox() as slack, running(tmp_path, alerts={"webhook": inbox.url, "slack": slack.url}) as run:
        run.publish(notice, window(1, 20), ended())
    assert list_alerts(inbox) == [("EvenkeelNotice", "firing")]
    summary = f"clicks has a notice {when}, and trains on without a fix (cause: {cause})"
    assert (inbox.bodies[0]["summary"], inbox.bodies[0]["evidence"]) == (summary, notice.evidence)
    assert [body["text"].splitlines()[0] for body in slack.bodies] == [f"[ticket] {summary}"]


def test_alertmanager_is_told_when_a_notice_ends(tmp_path, inbox):
    with running(tmp_path, alerts={"alertmanager": inbox.url}) as run:
        run.publish(rollback(0, None, cause="data", action="notice"), window(1, 20), ended())
    (first,), *_, (last,) = inbox.bodies
    assert first["labels"]["alertname"] == "EvenkeelNotice" and first["labels"] == last["labels"]
    assert "endsAt" not in first and last["endsAt"] > last["startsAt"]


@pytest.mark.parametrize(
    ("place", "who"), [({"rank": 1, "host": "node1"}, "rank 1 on node1"), ({}, "one of its ranks")]
)
def test_a_hardware_fault_is_a_ticket_that_names_the_host_and_a_page_if_it_stops_the_run(
    tmp_path, inbox, place, who
):
    restart, stop = (
        rollback(21, 10, cause="hardware", action=action, **place) for action in ("restart", "stop")
    )
    with running(tmp_path, alerts={"webhook": inbox.url}) as run:
        run.publish(restart, stop, ended("diverged"))
    assert [(body["alert"], body["severity"], body["summary"]) for body in inbox.bodies] == [
        (
            "EvenkeelHardwareFault",
            "ticket",
            f"clicks went back to step 10 because {who} computed wrong numbers at step 21",
        ),
        ("EvenkeelGaveUp", "page", "clicks gave up at step 21 (cause: hardware)"),
    ]


@pytest.mark.parametrize("state", ["finished", "stopped"])
def test_a_healthy_run_sends_nothing(tmp_path, inbox, state):
    with running(tmp_path, alerts=dict.fromkeys(("webhook", "slack", "alertmanager"), inbox.url)) as run:
        run.publish(window(1, 10), events.Checkpoint(step=10, status="saved"), ended(state))
    assert inbox.posts == []


def test_giving_up_pages_once_and_a_healthy_resume_resolves_what_was_left_firing(tmp_path, inbox):
    with running(tmp_path, alerts={"webhook": inbox.url}) as run:
        run.publish(rollback(21, 10), rollback(21, None, action="stop"), ended("diverged"))
    assert list_alerts(inbox) == [("EvenkeelDiverged", "firing"), ("EvenkeelGaveUp", "firing")]
    assert inbox.bodies[1]["severity"] == "page"
    with running(tmp_path, step=10, alerts={"webhook": inbox.url}) as run:
        run.publish(window(11, 20), window(21, 30), ended("failed", message="Rank 1 kept crashing."))
    assert list_alerts(inbox)[2:] == [
        ("EvenkeelGaveUp", "resolved"),
        ("EvenkeelDiverged", "resolved"),
        ("EvenkeelGaveUp", "firing"),
    ]
    assert inbox.bodies[-1]["message"] == "Rank 1 kept crashing."


def test_a_full_disk_is_reported_once_and_resolves_with_the_next_save(tmp_path, inbox):
    with running(tmp_path, alerts={"webhook": inbox.url}) as run:
        run.publish(*(events.Checkpoint(step=step, status="failed", message="No space") for step in (10, 20)))
        run.publish(events.Checkpoint(step=30, status="saved"))
    assert list_alerts(inbox) == [
        ("EvenkeelCheckpointFailing", "firing"),
        ("EvenkeelCheckpointFailing", "resolved"),
    ]


def test_a_storm_is_grouped_and_no_incident_goes_uncounted(tmp_path, inbox):
    with running(tmp_path, alerts={"webhook": inbox.url, "storm_seconds": 1e6}) as run:
        for number in range(1, 201):
            run.publish(rollback(number, number - 1, number=number), window(number, number + 1))
    fired = [body for body in inbox.bodies if body["status"] == "firing"]
    assert [body["count"] for body in fired] == [1] * BURST + [200 - BURST]
    assert [fired[-1]["earlier"][-1]["number"], fired[-1]["number"]] == [199, 200]
    assert inbox.bodies[-1]["status"] == "resolved"


@pytest.mark.parametrize(("statuses", "attempts"), [((503, 429), 3), ((404,), 1), ((302,), 1)])
def test_only_a_temporary_refusal_is_tried_again_and_no_redirect_is_followed(
    tmp_path, caplog, statuses, attempts
):
    with (
        Inbox(*statuses) as inbox,
        running(tmp_path, alerts={"webhook": inbox.url, "flush_seconds": 60}) as run,
    ):
        run.publish(rollback(21, 10))
    assert [(post.path, post.body["step"]) for post in inbox.posts] == [("/", 21)] * attempts
    assert f"alerts.webhook did not take an alert: it answered with status {statuses[0]}" in caplog.text


def test_a_receiver_that_hangs_holds_up_neither_the_run_nor_the_others(tmp_path, inbox, caplog):
    with Inbox() as hanging:
        hanging.is_open.clear()
        with running(
            tmp_path, alerts={"slack": hanging.url, "webhook": inbox.url, "flush_seconds": 0.1}
        ) as run:
            run.publish(rollback(21, 10))
            wait_until(lambda: hanging.posts)
            run.publish(window(11, 30), ended())
            wait_until(lambda: len(inbox.posts) == 2)
        assert len(hanging.posts) == 1
    assert "alerts.slack: messages left undelivered: 2" in caplog.text


def test_urls_reach_neither_the_log_nor_the_run_folder(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with Inbox(*[500] * 9) as inbox:
        urls = {
            "webhook": inbox.url.replace("//", "//me:s3cret%40@") + "/s3cret?token=s3cret",
            "slack": f"http://127.0.0.1:{free_port()}/s3cret",
            "alertmanager": inbox.url.replace("http", "https") + "/s3cret",
        }
        metrics = {"pushgateway": urls["slack"]}
        with running(tmp_path, alerts=urls | {"flush_seconds": 0}, metrics=metrics) as run:
            run.publish(rollback(21, 10))
            wait_until(lambda: all(f"alerts.{kind} did not take" in caplog.text for kind in urls))
            shown = run.scrape().text + get(f"{run.url}/view.json")
            run.publish(ended())
    stored = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert "s3cret" not in "".join([caplog.text, shown, *stored])
    assert inbox.posts[0].path == "/s3cret?token=s3cret"
    assert inbox.posts[0].headers["Authorization"] == "Basic bWU6czNjcmV0QA=="


def test_slack_shows_the_users_text_as_text(tmp_path, inbox):
    with running(tmp_path, "<!channel> & *co*", alerts={"slack": inbox.url}) as run:
        run.publish(rollback(21, 10, message="<@U1> " + "long " * 5000 + "the end"), ended())
    fired, resolved = inbox.bodies
    assert fired["text"].startswith("[ticket] &lt;!channel&gt; &amp; *co* rolled back to step 10")
    assert "the end" in fired["text"] and len(fired["text"]) < 4000
    assert resolved["text"].startswith("[resolved]")
    assert all("<" not in body["text"] and body["mrkdwn"] is False for body in inbox.bodies)


def active(url):
    return json.loads(get(f"{url}/api/v2/alerts"))


def test_alertmanager_gets_resends_so_that_one_alert_lasts_until_the_run_is_healthy(tmp_path, inbox):
    with alertmanager(tmp_path, inbox) as url:
        alerts = {"alertmanager": url, "resend_seconds": 0.05, "hold_seconds": 0}
        with running(tmp_path / "run", AWKWARD_NAME, alerts=alerts) as run:
            run.publish(rollback(21, 10), rollback(25, 10))
            wait_until(lambda: [alert["annotations"]["step"] for alert in active(url)] == ["25"])
            [first] = active(url)
            wait_until(lambda: active(url)[0]["endsAt"] > first["endsAt"])
            [notification] = wait_until(lambda: notified(inbox, "firing", run=AWKWARD_NAME))
            assert notification["receiver"] == "tickets"
            assert notification["annotations"]["description"] == "The loss jumped."
            run.publish(window(11, 30))
            wait_until(lambda: notified(inbox, "resolved", alertname="EvenkeelDiverged"), seconds=60)
            assert active(url) == []


def test_alertmanager_passes_on_a_fault_that_resolved_within_its_group_wait(tmp_path, inbox):
    with alertmanager(tmp_path, inbox) as url:
        with running(tmp_path / "run", alerts={"alertmanager": f"{url}/api/v2/alerts"}) as run:
            run.publish(rollback(21, 10), window(11, 30), ended())
        wait_until(lambda: notified(inbox, "firing", alertname="EvenkeelDiverged"))


def test_a_page_outlives_its_sender_in_alertmanager_until_a_healthy_resume(tmp_path, inbox):
    with alertmanager(tmp_path, inbox, resolve_timeout="1ms") as url:
        with running(tmp_path / "run", alerts={"alertmanager": url}) as run:
            run.publish(ended("failed"))
        [page] = wait_until(lambda: notified(inbox, "firing", alertname="EvenkeelGaveUp"))
        assert page["receiver"] == "pages"
        assert len(active(url)) == 1
        with running(tmp_path / "run", alerts={"alertmanager": url}) as run:
            run.publish(window(1, 10))
        wait_until(lambda: notified(inbox, "resolved", alertname="EvenkeelGaveUp"), seconds=60)
