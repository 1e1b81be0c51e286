"""What the job file's `metrics` and `alerts` refuse, and what they keep to themselves."""

import pytest
from pydantic import ValidationError

from evenkeel.monitor.common.settings import MetricsSettings, MonitorSettings
from evenkeel.monitor.integrations.event_sink import settings_from

URL_KEYS = [
    ("alerts", "webhook"),
    ("alerts", "slack"),
    ("alerts", "alertmanager"),
    ("metrics", "pushgateway"),
]


@pytest.mark.parametrize(("section", "key"), URL_KEYS)
@pytest.mark.parametrize(
    "url",
    [
        "s3cret:9093",
        "file:///s3cret",
        "http:///s3cret",
        "http://localhost:s3cret",
        "http://localhost/s3cret\nX: y",
    ],
)
def test_a_url_that_cannot_work_is_refused_without_being_quoted(section, key, url):
    with pytest.raises(ValidationError) as refusal:
        MonitorSettings.model_validate({section: {key: url}})
    [error] = refusal.value.errors()
    assert error["loc"] == (section, key)
    assert "http://" in error["msg"] and "s3cret" not in error["msg"]


@pytest.mark.parametrize(("section", "key"), URL_KEYS)
def test_printed_settings_show_no_url(section, key):
    settings = MonitorSettings.model_validate({section: {key: "http://localhost/s3cret"}})
    assert "s3cret" not in repr(settings) + settings.metrics.model_dump_json()


@pytest.mark.parametrize("name", ["my-team", "9th", "__name__", "é", ""])
def test_a_label_that_prometheus_would_reject_is_refused(name):
    with pytest.raises(ValidationError, match="is no label name"):
        MetricsSettings(labels={name: "x"})


def test_the_command_line_overrides_only_the_detectors_of_a_script_that_it_names():
    script = {"recovery": {"detectors": {"high_loss": "off", "collapse": "off"}}}
    launch = {"settings": {"recovery": {"detectors": {"collapse": "warn"}}}}
    detectors = settings_from(script, launch).recovery.detectors
    assert (detectors.high_loss, detectors.collapse) == ("off", "warn")
