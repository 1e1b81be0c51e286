"""Pushes the metrics to a Pushgateway, for nodes that Prometheus cannot reach."""

from base64 import urlsafe_b64encode

from prometheus_client.metrics_core import Metric

from evenkeel.monitor.common.http import send
from evenkeel.monitor.exporters.metric_families import LAST_SUCCESS
from evenkeel.monitor.exporters.prometheus import CONTENT_TYPE, Exporter, render_text


def push(url: str, labels: dict[str, str], exporter: Exporter) -> None:
    """Replace the run's group whole, so that a series that is gone from the run is gone from the gateway."""
    collector = exporter.snapshot()
    families = [_rename_clashing_labels(family, labels) for family in collector.collect()]
    group = {"job": "evenkeel", "run": collector.state.name, **labels}
    rest = [family for family in families if family.name != LAST_SUCCESS]
    send(url, render_text(rest), CONTENT_TYPE, method="PUT", path=_group_path(group))
    # In a group of its own, the time of the last success outlives the next run of the same name.
    if success := [family for family in families if family.name == LAST_SUCCESS]:
        group["kept"] = "last_success"
        send(url, render_text(success), CONTENT_TYPE, method="PUT", path=_group_path(group))


def _rename_clashing_labels(family: Metric, group: dict[str, str]) -> Metric:
    """Rename a metric's own label to `exported_NAME` if the group has one of that name, as Prometheus would.

    The gateway writes the group's value over it, and would then refuse the whole push for its duplicate series.
    """
    clashing = {name for name in group for sample in family.samples if sample.labels[name] != group[name]}
    family.samples = [
        sample._replace(
            labels=sample.labels | {f"exported_{name}": sample.labels[name] for name in clashing} | group
        )
        for sample in family.samples
    ]
    return family


def _group_path(group: dict[str, str]) -> str:
    encoded = {name: urlsafe_b64encode(value.encode()).decode() or "=" for name, value in group.items()}
    return "/metrics" + "".join(f"/{name}@base64/{value}" for name, value in encoded.items())
