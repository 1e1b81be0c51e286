"""The page in a real Chromium, as someone who has just been paged uses it."""

import json
import re
import threading
import time
from itertools import combinations

import pytest
from selenium.webdriver import ActionChains, Keys

from evenkeel.launcher.commands.status import status
from evenkeel.monitor.journal import events
from evenkeel.monitor.page.app import PageApp
from evenkeel.monitor.page.journal_follower import JournalFollower
from support.cluster import processes_of
from support.common import small_job, started, summary_of
from support.monitoring import Samples, ended, get, running
from support.page import journal_at, rollback, served, start, window, write_journal
from support.processes import free_port, wait_until

pytestmark = pytest.mark.long

ROWS = [events.Row(file="19.csv", line=2)]


def windows():
    """Events are made when a test needs them, since a journal whose last event is old counts as stalled."""
    return [window(step - 9, step, [1 / step, 2 / step]) for step in range(10, 901, 10)]


def quarantine(number, step):
    message = "\n".join(f"Line {line} of diagnosis {number}." for line in range(8))
    return rollback(step, None, number=number, cause="data", action="quarantine", rows=ROWS, message=message)


def wait_for_status(browser, name):
    browser.wait_for(f"document.querySelector('.state').textContent === '{name}'")
    assert browser.driver.title.endswith(name)


def has_time_left(browser):
    return " left" in browser.text(".tile")


def test_a_page_whose_server_stalls_claims_nothing_until_it_answers_again(browser, tmp_path):
    answers = threading.Event()
    with journal_at(tmp_path) as journal:
        for event in (*start(), windows()[0]):
            journal.publish(event)
        app = PageApp(JournalFollower(journal.folder))
        answers.set()
        with served(journal.folder, lambda *request: answers.wait() and app(*request)) as url:
            browser.open(url)
            assert (browser.text("#freshness"), browser.text("#folder")) == ("live", str(tmp_path))
            assert has_time_left(browser)
            answers.clear()
            try:
                wait_for_status(browser, "unknown")
                assert browser.text("#freshness").startswith("as of") and not has_time_left(browser)
                assert browser.text("#connection code") == f"evenkeel status {tmp_path}"
            finally:
                answers.set()
            wait_for_status(browser, "running")
            assert (browser.text("#freshness"), browser.text("#connection")) == ("live", "")


def test_an_open_page_follows_a_resume_on_the_same_port(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("evenkeel.monitor.page.live._VIEWER_SECONDS", 60)
    metrics = {"port": free_port()}
    with running(tmp_path, metrics=metrics) as run:
        run.publish(windows()[0])
        browser.open(run.url)
        run.publish(ended("stopped"))
    browser.wait_for("byId('connection').textContent.includes('server closed')")
    assert browser.text(".state") == "stopped" and "To resume" in browser.text("#next-steps")
    with running(tmp_path, step=10, metrics=metrics) as resumed:
        resumed.publish(windows()[1])
        wait_for_status(browser, "running")
        assert resumed.url == run.url and browser.text("#connection") == ""
        assert len(browser.lines("loss")["rank 0"]) == 2 and "To resume" not in browser.text("header")


def test_the_page_follows_real_ranks_through_a_hang_and_a_restart_to_a_killed_launcher(
    browser, tmp_path, capsys
):
    job, run = small_job(tmp_path, train={"epochs": 10**5, "batch_size": 128}), tmp_path / "run"
    flags = ["-n", 2, "--run-dir", run, "--set=recovery.hang_seconds=7", "--inject=hang@35:1"]

    def printed_status():
        status(run, as_json=True)
        return json.loads(capsys.readouterr().out)["status"]

    with started("run", job, *flags) as launcher:
        url = next(found[0] for line in launcher.stdout if (found := re.search(r"http://[\d.:]+/", line)))
        browser.driver.get(url)
        # The page records what it shows, so that a slow test misses no status.
        browser.value(
            "window.seen = {}, setInterval(() => shown && "
            "(seen[shown.status] = document.querySelector('main').innerText), 50)"
        )
        for name in ("starting", "stalled", "restarting", "running"):

            def do_all_agree(name=name):
                time.sleep(0.1)
                samples = Samples(get(f"{url}metrics"))
                is_exported = (
                    samples.values("status", state=name) == samples.values("state", state="running") == [1]
                )
                return is_exported and printed_status() == summary_of(run)["status"] == name

            wait_until(do_all_agree)
        browser.wait_for("shown.status === 'running' && /(s|min|h) left/.test(seen.running)")
        seen = browser.value("seen")
        assert "wait for rank 1" in seen["stalled"] and "after incident 1" in seen["restarting"]
        assert not re.search(r" left\b", seen["stalled"] + seen["restarting"])
        launcher.kill()
        launcher.wait()
    wait_for_status(browser, "unknown")
    assert not has_time_left(browser)
    wait_until(lambda: not processes_of(run))
    assert printed_status() == "failed"
    assert [(one["cause"], one["rank"]) for one in summary_of(run)["incidents"]] == [("hang", 1)]


@pytest.fixture
def phone(browser, tmp_path):
    """The page of a run that gave up after many incidents, most of them close together."""
    steps = [100, *range(600, 640, 2), 700, 720]
    incidents = [quarantine(number, step) for number, step in enumerate(steps, 1)]
    gave_up = incidents[-1].model_copy(update={"number": 24, "step": 901, "action": "stop"})
    names = [f"{kind}_at_{k}" for k in (10, 50, 100) for kind in ("recall", "ndcg")]
    names += [f"user_{name}" for name in names]
    scores = dict.fromkeys(names, 0.25) | {f"popularity_{name}": 0.125 for name in names} | {"rows": 9000}
    metrics = {"validation": scores | {"popularity_recall_at_10": 0.5}}
    scored = [events.ParentScored(metrics=metrics), events.Evaluated(step=900, metrics=metrics)]
    run_events = [
        *start(),
        *windows(),
        *scored,
        *incidents,
        gave_up,
        ended("diverged", message="recovery gave up"),
    ]
    browser.resize(375, 812, is_phone=True)
    with served(write_journal(tmp_path, run_events)) as url:
        browser.open(url)
        yield browser
    assert [message for message in browser.console_messages() if "ERR_CONNECTION" not in message] == []


def chart_points(browser, *shares):
    browser.value("byId('loss').scrollIntoView({block: 'center'})")
    browser.next_frame()
    box = browser.box("#loss .frame")
    return [(box["x"] + share * box["width"], box["y"] + box["height"] / 2) for share in shares]


def test_a_phone_shows_the_diagnosis_first_and_nothing_covers_it(phone):
    assert "--from-step 0 --exclude 19.csv" in phone.text("#next-steps")
    assert phone.box("#next-steps")["bottom"] < phone.box("#incident-24 h3")["bottom"] < 812
    assert phone.text("#incident-23") == "" and phone.text("#show-earlier") == "Show 23 earlier incidents"
    assert phone.value("document.documentElement.scrollWidth") == 375

    dots = phone.value(
        "[...document.querySelectorAll('.markers button')].map((dot) => dot.getBoundingClientRect())"
    )
    assert all(one["right"] <= other["left"] for one, other in combinations(dots, 2))
    numbers = phone.value(
        "[...document.querySelectorAll('.markers button')].flatMap((dot) => dot.value.split(' '))"
    )
    assert sorted(map(int, numbers)) == list(range(1, 25)) and len(dots) >= 3

    phone.touch(chart_points(phone, 0.3))
    phone.wait_for("!byId('tooltip').hidden")
    phone.tap("#marker-1")
    phone.wait_for("byId('incident-1').ariaCurrent")
    assert phone.value("byId('tooltip').hidden") and "diagnosis 1." in phone.text("#incident-1")
    assert -1 < phone.box("#incident-1")["top"] < phone.box("#incident-1")["bottom"] < 813
    scrolls = (
        "(box) => box.scrollHeight > box.clientHeight + 1 && getComputedStyle(box).overflowY !== 'visible'"
    )
    assert not phone.value(f"[...document.querySelectorAll('#incidents, #incidents *')].some({scrolls})")

    # Of 25 metrics, each baseline stands beside its metric, in a table that fits the screen.
    assert phone.value("document.querySelectorAll('.scores tr').length") == 1 + 13
    assert phone.box(".scores")["right"] < 375 and phone.text(".unbeaten") == "0.5000"
    assert "does not beat popularity" in phone.text(".warning")


def test_fingers_zoom_the_charts_and_still_scroll_the_page(phone):
    def assert_steps(first, last):
        phone.next_frame()
        assert phone.value("chartsById.throughput.spec.xRange") == pytest.approx([first, last], abs=20)

    phone.touch(*([point] for point in chart_points(phone, 0.2, 0.3, 0.5, 0.6)))
    assert_steps(180, 540)
    phone.tap("#zoom-out")
    phone.wait_for("choices.steps === null")
    phone.touch(*(chart_points(phone, 0.5 - spread, 0.5 + spread) for spread in (0.1, 0.2, 0.3, 0.4)))
    assert_steps(338, 563)
    assert phone.value("visualViewport.scale") == 1

    phone.tap("#show-earlier")
    phone.wait_for("document.activeElement.id === 'incident-23'")
    ((x, y),) = chart_points(phone, 0.5)
    scrolled = phone.value("scrollY")
    phone.touch(*([(x, y - up)] for up in (0, 30, 60, 90)))
    phone.wait_for(f"scrollY > {scrolled} + 40")
    assert_steps(338, 563)


def test_updates_leave_the_focus_the_selection_and_open_details_alone(browser, tmp_path):
    with journal_at(tmp_path) as journal, served(journal.folder) as url:
        for event in (*start(), *windows()[:50], quarantine(1, 100), events.Crashed(rank=0, message="boom")):
            journal.publish(event)
        browser.open(url)
        browser.value("getSelection().selectAllChildren(document.querySelector('#incident-1 pre'))")
        for number, selector in enumerate(
            ("#rows-1 summary", ".remark summary", "#marker-1", "#loss-legend button"), 2
        ):
            browser.value(f"(window.focused = document.querySelector('{selector}')).focus()")
            if selector != "#marker-1":
                ActionChains(browser.driver).send_keys(Keys.ENTER).perform()
            step = 500 + 10 * (number - 1)
            for event in (
                windows()[step // 10 - 1],
                quarantine(number, step),
                events.Checkpoint(step=step, status="saved"),
                events.Notice(message=f"notice {number}"),
            ):
                journal.publish(event)
            browser.value("void refresh()")
            browser.wait_for(f"byId('incidents').textContent.includes('notice {number}')")
            assert browser.value("document.activeElement === focused"), selector
            if number == 2:
                assert "diagnosis 1." in browser.value("getSelection().toString()")
        assert browser.value("document.querySelectorAll('details[open]').length") == 2
        assert list(browser.lines("loss")) == ["rank 1"]
        # Updating in place has led to the same text as a fresh rendering.
        fresh = "(fresh = parseMarkup(shown.panels.incidents), showLocalTimes(fresh), fresh.textContent)"
        assert browser.value("byId('incidents').textContent").split() == browser.value(fresh).split()
