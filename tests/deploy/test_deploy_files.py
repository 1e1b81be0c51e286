"""The shipped configuration, checked by the programs that read it."""

import re
from typing import get_args

import yaml

from evenkeel.monitor.alerts.alert import Name
from evenkeel.monitor.common.settings import AlertSettings, MetricsSettings
from support.monitoring import DEPLOY, tool


def load(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def alert_rules():
    return {
        rule["alert"]: rule for rule in load("prometheus/rules.yml")["groups"][0]["rules"] if "alert" in rule
    }


def test_prometheus_takes_its_configuration():
    assert "rules found" in tool("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_every_rule_is_seen_firing_and_silent_by_promtool():
    tool("promtool", "test", "rules", DEPLOY / "prometheus/rules_test.yml")
    cases = [case for test in load("prometheus/rules_test.yml")["tests"] for case in test["alert_rule_test"]]
    seen = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert seen == {(name, fires) for name in alert_rules() for fires in (True, False)}


def test_every_alert_has_a_runbook_entry_that_states_its_severity():
    runbook = (DEPLOY.parent / "docs/runbook.md").read_text()
    entries = dict(re.findall(r"^## (Evenkeel\w+)\n\n\*\*(\w+)", runbook, re.MULTILINE))
    rules = alert_rules()
    assert entries == {name: rule["labels"]["severity"].title() for name, rule in rules.items()}
    assert all(rule["annotations"]["runbook"].endswith(f"#{name.lower()}") for name, rule in rules.items())
    assert set(get_args(Name)) <= rules.keys()


def test_alertmanager_routes_pages_and_tickets_apart():
    config = f"--config.file={DEPLOY}/alertmanager/alertmanager.yml"
    for severity in ("page", "ticket"):
        assert (
            tool("amtool", "config", "routes", "test", config, f"severity={severity}").split()[0]
            == f"{severity}s"
        )


def test_the_shipped_intervals_fit_a_runs_defaults():
    def seconds(duration):
        return int(duration[:-1]) * {"s": 1, "m": 60}[duration[-1]]

    manager, alerts = load("alertmanager/alertmanager.yml"), AlertSettings()
    assert seconds(manager["global"]["resolve_timeout"]) > 2 * alerts.resend_seconds
    assert (
        max(seconds(manager["route"][key]) for key in ("group_wait", "group_interval")) < alerts.hold_seconds
    )
    scrape_interval = load("prometheus/prometheus.yml")["global"]["scrape_interval"]
    assert seconds(scrape_interval) < MetricsSettings().last_scrape_seconds


def test_compose_listens_on_loopback_only_and_names_files_that_exist():
    services = load("compose.yaml")["services"]
    assert not any("ports" in service for service in services.values())
    assert "--web.listen-address=127.0.0.1:9090" in services["prometheus"]["command"]
    assert {"--web.listen-address=127.0.0.1:9093", "--cluster.listen-address="} <= {
        *services["alertmanager"]["command"]
    }
    assert services["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    named = str(services) + str(load("grafana/provisioning/dashboards/evenkeel.yml"))
    paths = re.findall(r"/deploy/([\w/.]+)", named)
    assert paths and all((DEPLOY / path).exists() for path in paths)
