"""Reading a journal: its snapshot, then the events written since."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import refuse_newer
from evenkeel.monitor.journal.events import JOURNAL_FORMAT, Event, Record, parse_event
from evenkeel.monitor.journal.run_state import RunState

SNAPSHOT_FORMAT = 2


class Snapshot(Record):
    """The state after the journal's first `offset` bytes. It is a cache, and can always be rebuilt."""

    format: int = SNAPSHOT_FORMAT
    offset: int = 0
    state: RunState


def read_events(path: Path, offset: int = 0) -> Iterator[tuple[Event, int]]:
    """Yield each whole event from `offset` on, with the offset of the next. Torn lines are skipped."""
    if not path.exists():
        return
    with path.open("rb") as journal:
        journal.seek(offset)
        for line in journal:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            if b'"format"' in line:
                with suppress(ValueError, TypeError, AttributeError):
                    refuse_newer(json.loads(line).get("format", 0), JOURNAL_FORMAT, path)
            try:
                event = parse_event(line)
            except ValueError:
                continue
            yield event, offset


def read_snapshot(folder: RunFolder) -> Snapshot:
    """Return the run's state as of the journal's last whole line."""
    snapshot = Snapshot(state=RunState())
    with suppress(OSError, ValueError):
        stored = Snapshot.model_validate_json(folder.snapshot.read_bytes())
        if stored.format == SNAPSHOT_FORMAT and stored.offset <= folder.events.stat().st_size:
            snapshot = stored
    for event, offset in read_events(folder.events, snapshot.offset):
        snapshot.state.apply(event)
        snapshot.offset = offset
    return snapshot


def mark_if_abandoned(state: RunState, has_writer: bool) -> RunState:
    """Return the state as failed if it says "running" but no process writes the journal any more."""
    is_abandoned = state.state == "running" and not has_writer
    return state.model_copy(update={"state": "failed"}) if is_abandoned else state


def read_state(folder: RunFolder) -> RunState:
    """Return the run's state for a reader. A run whose writer has died without an ending is `failed`."""
    alive = folder.has_writer()
    return mark_if_abandoned(read_snapshot(folder).state, alive)
