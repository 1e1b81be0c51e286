"""Renders a journal's metrics in Prometheus' text format."""

import threading
import time
from collections.abc import Iterable
from types import SimpleNamespace
from typing import NamedTuple

from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import Metric

from evenkeel.monitor.common.settings import MonitorSettings
from evenkeel.monitor.exporters.liveness import Liveness
from evenkeel.monitor.exporters.metric_families import RunCollector
from evenkeel.monitor.journal.events import Event, Heartbeat
from evenkeel.monitor.journal.writer import Journal

# Every Prometheus, the Pushgateway and node_exporter all read this version of the text format.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_REUSE_SECONDS = 1.0


class Exposition(NamedTuple):
    text: bytes
    has_ended: bool


class Exporter:
    """`listen` is a journal listener. Any thread may call the other methods."""

    def __init__(self, journal: Journal, settings: MonitorSettings) -> None:
        self._journal = journal
        self._settings = settings
        self._liveness = Liveness(settings.recovery.hang_seconds)
        self._events = 0
        self._rendering = threading.Lock()
        self._rendered: tuple[int, float, Exposition] | None = None

    def listen(self, event: Event) -> None:
        self._liveness.listen(event)
        self._events += not isinstance(event, Heartbeat)

    def exposition(self) -> Exposition:
        """Return the metrics as of the latest event. They are cached between events to save the ranks' CPU."""
        with self._rendering:
            # Under the journal's lock, so that an event that is being published is counted.
            with self._journal.lock:
                events, now = self._events, time.monotonic()
            if self._rendered:
                as_of_events, rendered_at, exposition = self._rendered
                if as_of_events == events and now - rendered_at < _REUSE_SECONDS:
                    return exposition
            collector = self.snapshot()
            exposition = Exposition(render_text(collector.collect()), collector.state.ending is not None)
            self._rendered = events, now, exposition
            return exposition

    def snapshot(self) -> RunCollector:
        # The lock is held only for the copy: publishing, and so training, waits for it.
        with self._journal.lock:
            return RunCollector(
                self._journal.state.detached(), self._liveness.snapshot(), self._settings, time.time()
            )


def render_text(families: Iterable[Metric]) -> bytes:
    return generate_latest(SimpleNamespace(collect=lambda: families))
