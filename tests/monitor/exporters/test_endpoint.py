"""Where /metrics is served, how Prometheus finds it, and how long it stays."""

import json
import socket
import subprocess
import sys
import threading
from urllib.error import HTTPError
from urllib.request import urlopen

import psutil
import pytest

from evenkeel.monitor.exporters.scrapes import ScrapeTracker
from support.monitoring import Samples, ended, get, running, window
from support.processes import wait_until

AS_PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "10"}
# If a wait of this length were taken, the test would not end.
FOR_EVER = {"last_scrape_seconds": 1e6}


def read_target(path):
    [group] = json.loads(path.read_text())
    return group


def test_one_loopback_port_serves_the_metrics_and_the_page(tmp_path):
    with running(tmp_path) as run:
        [address] = read_target(tmp_path / "targets.json")["targets"]
        assert Samples(get(f"http://{address}/metrics")).values("step", run="clicks") == [0]
        assert "<html" in get(f"{run.url}/")
        port = int(address.rpartition(":")[2])
        listening = [one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"]
        assert [ip for ip, its_port in listening if its_port == port] == ["127.0.0.1"]
        with pytest.raises(HTTPError, match="405"):
            urlopen(f"{run.url}/metrics", b"")
    with pytest.raises(OSError, match="refused"):
        run.scrape()
    assert read_target(tmp_path / "targets.json")["labels"]["__meta_evenkeel_endpoint"] == "closed"
    assert run.journal.listeners == []


def test_a_scrape_shows_the_latest_event_and_ages_go_on_between_events(tmp_path):
    with running(tmp_path) as run:
        for step in range(1, 4):
            run.publish(window(step, step))
            assert run.scrape().values("step") == [step]
        first = run.scrape().values("rank_heartbeat_age_seconds")
        wait_until(lambda: run.scrape().values("rank_heartbeat_age_seconds") > first)


def test_a_taken_port_falls_back_to_a_free_one(tmp_path, caplog):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        taken = holder.getsockname()[1]
        with running(tmp_path, metrics={"port": taken}) as run:
            [address] = read_target(tmp_path / "targets.json")["targets"]
            assert run.url == f"http://{address}" != f"http://127.0.0.1:{taken}"
            assert run.scrape().values("step") == [0]
    assert f"Port {taken}: Address already in use" in caplog.text
    with running(tmp_path, metrics={"port": taken}) as run:
        assert run.url == f"http://127.0.0.1:{taken}"


def test_a_host_that_cannot_be_served_costs_only_the_endpoint(tmp_path, caplog):
    with running(tmp_path, metrics={"host": "no..such"}) as run:
        run.publish(window(1, 10), ended())
    assert run.url is None
    assert "Could not serve metrics on no..such (metrics.host)" in caplog.text
    assert Samples((tmp_path / "metrics.prom").read_text()).values("step") == [10]


def test_idle_and_malformed_clients_do_not_block_a_scrape(tmp_path, capfd):
    with running(tmp_path) as run:
        address = ("127.0.0.1", int(run.url.rpartition(":")[2]))
        silent = socket.create_connection(address)
        with socket.create_connection(address) as confused:
            confused.sendall(b"hello\r\n\r\n")
            assert b"400" in confused.recv(4096)
        assert run.scrape().values("step") == [0]
    silent.close()
    assert capfd.readouterr().err == ""


def test_runs_list_themselves_in_a_shared_folder_while_they_last(tmp_path):
    with running(tmp_path / "before"):
        assert not (tmp_path / ".targets").exists()
    (tmp_path / ".targets").mkdir()
    elsewhere = {"targets_directory": str(tmp_path / "found")}
    with running(tmp_path / "a"), running(tmp_path / "b"), running(tmp_path / "c", metrics=elsewhere):
        listed = {path.read_text() for path in (tmp_path / ".targets").iterdir()}
        assert listed == {(tmp_path / run / "targets.json").read_text() for run in "ab"}
        assert len(list((tmp_path / "found").glob("*.json"))) == 1
    assert [*(tmp_path / ".targets").iterdir(), *(tmp_path / "found").iterdir()] == []


def test_an_ended_run_waits_for_the_final_scrape_of_prometheus(tmp_path):
    scraped = threading.Event()
    runs = []

    def launcher():
        with running(tmp_path, metrics=FOR_EVER) as run:
            runs.append(run)
            scraped.wait()
            run.publish(ended())

    thread = threading.Thread(target=launcher, daemon=True)
    thread.start()
    [run] = wait_until(lambda: runs)
    get(f"{run.url}/metrics", AS_PROMETHEUS)
    scraped.set()
    # The last text file is written just before the wait.
    wait_until(lambda: run.journal.state.ending and "last_success" in (tmp_path / "metrics.prom").read_text())
    assert run.scrape().values("state", state="finished") == [1]
    thread.join(0.5)
    assert thread.is_alive()
    assert Samples(get(f"{run.url}/metrics", AS_PROMETHEUS)).values("state", state="finished") == [1]
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.parametrize(
    ("is_scraped", "interruption", "expected"),
    [(False, None, 0), (True, None, 0.25), (True, KeyboardInterrupt, 0)],
)
def test_the_wait_is_bounded_and_only_for_a_scraper(
    tmp_path, monkeypatch, is_scraped, interruption, expected
):
    waits = []
    monkeypatch.setattr(
        ScrapeTracker, "wait_for_last", lambda self, most: waits.append(min(most, self.next_scrape_timeout()))
    )
    try:
        with running(tmp_path, metrics={"last_scrape_seconds": 0.25}) as run:
            if is_scraped:
                get(f"{run.url}/metrics", AS_PROMETHEUS)
            run.publish(ended())
            if interruption:
                raise interruption
    except KeyboardInterrupt:
        pass
    assert waits == [expected]


@pytest.mark.parametrize(
    ("scrapes", "is_prometheus", "expected"),
    [
        ([], False, 0),
        ([99], False, 3),
        ([30], False, 0),
        ([99], True, 90),
        ([70, 80, 90], True, 15),
        ([10, 20, 30], True, 0),
    ],
)
def test_the_timeout_follows_the_scrape_interval(scrapes, is_prometheus, expected):
    now = [0]
    tracker = ScrapeTracker(lambda: now[0])
    for now[0] in scrapes:
        tracker.record(is_prometheus=is_prometheus)
    now[0] = 100
    assert tracker.next_scrape_timeout() == expected


def test_observing_a_run_never_loads_tensorflow(tmp_path):
    script = f"""
import sys, pathlib
sys.path[:] = {sys.path!r}
from support.monitoring import *
with running(pathlib.Path({str(tmp_path)!r}), metrics={{"tensorboard": True}}) as run:
    run.publish(window(1, 10), ended())
print(*(name in sys.modules for name in ("tensorboard", "tensorflow", "keras")))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False False\n"
