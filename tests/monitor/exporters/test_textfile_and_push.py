"""Metrics for nodes that cannot be scraped."""

import pytest

from evenkeel.monitor.journal import events
from support.monitoring import (
    AWKWARD_NAME,
    Inbox,
    Samples,
    ended,
    get,
    rollback,
    running,
    service,
    tool,
    window,
)
from support.processes import wait_until


def test_a_run_that_nobody_scraped_leaves_its_last_state_in_a_text_file(tmp_path):
    with running(tmp_path) as run:
        run.publish(window(1, 10), rollback(11, 0), ended("diverged"))
    samples = Samples((tmp_path / "metrics.prom").read_text())
    assert samples.values("state", state="diverged") == samples.values("rollbacks_total") == [1]
    assert tool("promtool", "check", "metrics", text=samples.text) == ""


def test_each_name_has_one_file_for_node_exporter_which_remembers_the_last_success(tmp_path):
    collector = tmp_path / "collector"
    collector.mkdir()
    options = {
        "name": f"../{AWKWARD_NAME}",
        "metrics": {"textfile_directory": str(collector), "push_seconds": 0.02},
    }
    with running(tmp_path / "monday", **options) as run:
        [file] = wait_until(lambda: list(collector.glob("*.prom")))
        run.publish(window(1, 10))
        wait_until(lambda: Samples(file.read_text()).values("step") == [10])
        run.publish(ended(time=1234.5))
    with running(tmp_path / "tuesday", **options) as run:
        run.publish(ended("failed"))
    assert list(collector.iterdir()) == [file]
    samples = Samples(file.read_text())
    assert samples.values("state", state="failed") == [1]
    assert samples.values("last_success_timestamp_seconds") == [1234.5]


def test_a_missing_folder_is_reported_once(tmp_path, caplog):
    with running(tmp_path, metrics={"textfile_directory": str(tmp_path / "no"), "push_seconds": 0.01}) as run:
        wait_until(lambda: caplog.records)
        run.publish(window(1, 10), ended())
    [warning] = caplog.messages
    assert warning.startswith("Could not write to metrics.textfile_directory")


def test_a_real_pushgateway_holds_the_current_series_and_the_last_success(tmp_path, caplog):
    with service("pushgateway", tmp_path, "--persistence.file=") as url:

        def held(name, **labels):
            return Samples(get(f"{url}/metrics")).values(name, job="evenkeel", run=AWKWARD_NAME, **labels)

        metrics = {"pushgateway": url, "push_seconds": 0.05, "labels": {"team": "ads", "empty": ""}}
        with running(tmp_path / "monday", AWKWARD_NAME, metrics=metrics) as run:
            run.publish(window(1, 10))
            wait_until(lambda: held("rank_loss", team="ads") == [0.5, 1.5])
            run.publish(events.Crashed(rank=1, message="boom"))
            wait_until(lambda: held("rank_loss") == [0.5])
            run.publish(ended(time=1234.5))
        assert held("state", state="finished") == [1]
        with running(tmp_path / "tuesday", AWKWARD_NAME, metrics=metrics) as run:
            run.publish(ended("failed"))
        assert held("state", state="failed") == [1]
        assert held("last_success_timestamp_seconds") == [1234.5]
    assert caplog.messages == []


def test_a_real_pushgateway_takes_a_job_whose_label_is_named_like_a_metrics_own(tmp_path, caplog):
    gates = [events.Gate(name=name, passed=False, value=1, limit=0, message="") for name in ("a", "b")]
    with service("pushgateway", tmp_path, "--persistence.file=") as url:
        metrics = {"pushgateway": url, "labels": {"layer": "gold", "gate": "north"}}
        with running(tmp_path / "run", metrics=metrics) as run:
            run.publish(window(1, 10, update_ratios={"dense": 0.01, "gold": 0.5}), ended(gates=gates))
        held = Samples(get(f"{url}/metrics"))
    assert held.values("step", layer="gold", gate="north") == [10]
    assert held.values("update_ratio", layer="gold", exported_layer="dense") == [0.01]
    assert held.values("update_ratio", layer="gold", exported_layer="gold") == [0.5]
    assert held.values("gate_failed", gate="north", exported_gate="b") == [1]
    assert caplog.messages == []


@pytest.mark.parametrize(("statuses", "pushes"), [((200, 503), 3), ((401, 401), 2)])
def test_the_last_push_is_tried_again_unless_the_gateway_never_worked(tmp_path, caplog, statuses, pushes):
    with Inbox(*statuses) as gateway:
        with running(tmp_path, metrics={"pushgateway": gateway.url.replace("//", "//me:s3cret@")}) as run:
            wait_until(lambda: gateway.posts)
            run.publish(ended("stopped"))
        assert len(gateway.posts) == pushes
    assert f"Could not push to metrics.pushgateway: it answered with status {statuses[1]}" in caplog.text
    assert "s3cret" not in caplog.text
