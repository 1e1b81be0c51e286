"""Runs as the real Prometheus and Alertmanager see them, set up by the files in deploy/."""

import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from evenkeel.monitor.journal import events
from support.common import EVENKEEL, MPIRUN, brief, small_job, started, summary_of
from support.monitoring import (
    DEPLOY,
    Inbox,
    Samples,
    alertmanager,
    data_checked,
    ended,
    finding,
    get,
    notified,
    prometheus,
    query,
    rejected_on_data,
    rollback,
    running,
    tool,
    window,
)
from support.processes import wait_until


@dataclass
class Stack:
    runs: Path
    prometheus: str
    alertmanager: str
    inbox: Inbox


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    home = tmp_path_factory.mktemp("stack")
    with Inbox() as inbox, alertmanager(home, inbox) as manager, prometheus(home, manager) as server:
        yield Stack(home / "runs", server, manager, inbox)


def dashboard_queries(run):
    dashboard = json.loads((DEPLOY / "grafana/dashboards/evenkeel.json").read_text())
    found = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    found += [annotation["expr"] for annotation in dashboard["annotations"]["list"]]
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            selector, _, label = variable["query"].removeprefix("label_values(")[:-1].rpartition(", ")
            found.append(f'{selector} and on ({label}) {{__name__="evenkeel_step", {label}!=""}}')
    values = {"$run": run, "$instance": ".*", "$__rate_interval": "20s", "$__range": "1h"}
    for name, value in values.items():
        found = [expression.replace(name, value) for expression in found]
    return found


def test_the_dashboard_has_data_and_an_ending_between_two_scrapes_pages(stack):
    metrics = {"labels": {"team": "ads"}, "last_scrape_seconds": 60}
    with running(stack.runs / "doomed", "doomed", metrics=metrics) as run:
        run.publish(
            data_checked(finding(), finding("leak", waived=True)),
            events.Checkpoint(step=0, status="saved"),
            events.Checkpoint(step=0, status="good"),
            # Dated ahead, since discovery can take as long as the rule's shortened ten minutes.
            rollback(5, 0, time=time.time() + 60),
            rollback(7, 0, cause="crash", action="restart"),
            # Steps this slow keep the run from stalling, and so from losing its time left, while the test waits.
            window(1, 10, seconds=1000, update_ratios={"dense": 0.001}, task_losses={"click": 0.5}),
            events.TrainingAuc(step=10, auc=0.7),
        )
        # These faults came before the first scrape, so no counter ever rises.
        wait_until(lambda: notified(stack.inbox, "firing", run="doomed", alertname="EvenkeelDiverged"))
        wait_until(lambda: query(stack.prometheus, 'count_over_time(evenkeel_step{run="doomed"}[1m]) > 2'))
        span = {"start": time.time() - 10, "end": time.time(), "step": 0.25}
        assert [one for one in dashboard_queries("doomed") if not query(stack.prometheus, one, **span)] == []
        run.publish(ended("diverged"))

    [page, *_] = wait_until(lambda: notified(stack.inbox, "firing", run="doomed", alertname="EvenkeelGaveUp"))
    assert page["receiver"] == "pages"
    assert page["labels"]["team"] == "ads"
    assert page["labels"]["instance"] == str(stack.runs / "doomed")
    [group] = json.loads(get(f"{stack.prometheus}/api/v1/rules"))["data"]["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}


@pytest.mark.long
def test_a_run_that_is_rejected_before_its_first_step_waits_to_be_discovered_and_alerts(stack):
    with running(stack.runs / "cents", "cents", step=None, metrics={"last_scrape_seconds": 60}) as run:
        run.publish(data_checked(finding(), finding("leak", waived=True)), rejected_on_data())
    pages = wait_until(lambda: notified(stack.inbox, "firing", run="cents", alertname="EvenkeelRejected"))
    tickets = wait_until(
        lambda: notified(stack.inbox, "firing", run="cents", alertname="EvenkeelDataFinding")
    )
    assert {(page["receiver"], page["labels"]["gate"]) for page in pages} == {("pages", "accept.data")}
    assert {(ticket["receiver"], ticket["labels"]["kind"]) for ticket in tickets} == {("tickets", "scale")}


# Long enough never to end by itself.
ENDLESS = {
    "train": {"max_steps": 10**7, "batch_size": 128, "optimizer": {"kind": "adam", "learning_rate": 0.01}},
    "checkpoint": {"every_steps": 100, "probation_steps": 50},
}


def test_a_surge_on_two_ranks_goes_through_the_rule_to_a_receiver_and_resolves(stack, tmp_path):
    folder, ticket = (
        stack.runs / "surge",
        {"run": "surge", "alertname": "EvenkeelDiverged", "job": "evenkeel"},
    )
    with Inbox() as webhook:
        job = small_job(tmp_path, name="surge", alerts={"webhook": f"{webhook.url}/s3cret"}, **ENDLESS)
        with started("run", job, "-n", 2, "--run-dir", folder, "--inject", "lr-surge@220") as launcher:
            [fired, *_] = wait_until(lambda: notified(stack.inbox, "firing", **ticket))
            assert fired["receiver"] == "tickets"
            wait_until(lambda: len(query(stack.prometheus, 'evenkeel_rank_loss{run="surge"}')) == 2)
            wait_until(lambda: any(body["status"] == "resolved" for body in webhook.bodies), seconds=60)
            launcher.terminate()
            output, _ = launcher.communicate(timeout=60)
    assert launcher.returncode == 75, output
    wait_until(lambda: notified(stack.inbox, "resolved", **ticket), seconds=60)

    step, cause, action = brief(summary_of(folder))[0]
    assert 220 <= step < 320 and (cause, action) == ("divergence", "rollback")
    assert [webhook.bodies[0][key] for key in ("status", "step", "action")] == ["firing", step, action]
    assert query(stack.prometheus, 'last_over_time(evenkeel_state{run="surge", state="stopped"}[5m]) == 1')
    assert notified(stack.inbox, "firing", run="surge", severity="page") == []
    stored = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert b"s3cret" not in b"".join([output.encode(), *stored])


def test_under_a_plain_mpirun_rank_zero_serves_every_ranks_metrics(tmp_path):
    folder = tmp_path / "run"
    options = ["--run-dir", folder, "--inject", "nan-gradient@20:1"]
    command = [*MPIRUN, "-n", "2", EVENKEEL, "rank", small_job(tmp_path, **ENDLESS), *options]

    def after_the_fault():
        assert mpirun.poll() is None
        if not (folder / "targets.json").exists():
            return None
        [address] = json.loads((folder / "targets.json").read_text())[0]["targets"]
        samples = Samples(get(f"http://{address}/metrics"))
        return samples if samples.values("step")[0] > 30 else time.sleep(0.2)

    with subprocess.Popen(command) as mpirun:
        try:
            samples = wait_until(after_the_fault)
        finally:
            mpirun.terminate()
            try:
                mpirun.wait(60)
            finally:
                mpirun.kill()
    assert samples.values("nonfinite_total") == [0, 1]
    assert samples.values("rank_up") == [1, 1]
    assert len(set(samples.values("rank_loss"))) == 2
    assert all(seconds > 0 for seconds in samples.values("rank_step_seconds", part="compute"))
    assert tool("promtool", "check", "metrics", text=samples.text) == ""
