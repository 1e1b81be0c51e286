"""The metrics as a file, for node_exporter's textfile collector."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from evenkeel.monitor.common.storage import write_text_atomically
from evenkeel.monitor.exporters.metric_families import LAST_SUCCESS
from evenkeel.monitor.exporters.prometheus import Exporter, render_text

TEXTFILE_FORMAT = 1


def textfile_name(run: str, labels: dict[str, str]) -> str:
    """Name the file after its series, since node_exporter rejects the same series from two files."""
    digest = hashlib.sha256(json.dumps([run, labels], sort_keys=True).encode()).hexdigest()[:8]
    return f"evenkeel-{re.sub(r'[^A-Za-z0-9_-]', '_', run)[:64]}-{digest}.prom"


def write_textfile(path: Path, exporter: Exporter) -> None:
    collector = exporter.snapshot()
    if collector.state.succeeded_at is None:
        # A run replaces the file of an earlier run of its name, but keeps that run's time of success.
        state = collector.state.model_copy(update={"succeeded_at": _read_last_success(path)})
        collector = replace(collector, state=state)
    text = render_text(collector.collect()).decode()
    write_text_atomically(path, f"# evenkeel format {TEXTFILE_FORMAT}\n{text}")


def _read_last_success(path: Path) -> float | None:
    with suppress(OSError, ValueError), path.open(encoding="utf-8", newline="\n") as earlier:
        for line in earlier:
            if line.startswith(LAST_SUCCESS):
                return float(line.rpartition(" ")[2])
    return None
