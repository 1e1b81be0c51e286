"""Where a script's events go: to the launcher that started it, or else into a journal that rank 0 keeps."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import printable
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import MonitorSettings
from evenkeel.monitor.exporters.observers import observed
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Event, Publish
from evenkeel.monitor.journal.heartbeats import HeartbeatSender, Position
from evenkeel.monitor.journal.pipe import EventSender
from evenkeel.monitor.journal.reader import read_snapshot
from evenkeel.monitor.journal.writer import Journal
from evenkeel.monitor.open_run import is_complete, nothing_to_do, refuse_foreign_folder

# The launcher's word to a script: JSON with the run folder, and the settings of its command line.
LAUNCH_VARIABLE = "EVENKEEL_LAUNCH"


def launch_orders() -> dict[str, Any] | None:
    text = os.environ.get(LAUNCH_VARIABLE)
    return dict(json.loads(text)) if text else None


def settings_from(
    given: Mapping[str, Mapping[str, Any] | None], orders: dict[str, Any] | None
) -> MonitorSettings:
    """The command line outranks the script."""
    sections = {name: dict(section) for name, section in given.items() if section}
    for name, section in (orders["settings"] if orders else {}).items():
        sections[name] = sections.get(name, {}) | section
    try:
        return MonitorSettings.model_validate(sections)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.errors())
        raise InputError(f"The guard's settings are wrong. {'; '.join(problems)}") from None


def to_launcher(position: Callable[[], Position]) -> Publish:
    sys.stdout.flush()
    sender = EventSender()
    HeartbeatSender(position, sender.publish)
    return sender.publish


def to_own_journal(
    stack: ExitStack, folder: RunFolder, settings: MonitorSettings, ranks: int, steps: int | None
) -> Publish | None:
    """For rank 0. None if the run has finished already, which it says."""
    refuse_foreign_folder(folder, for_script=True)
    stack.enter_context(folder.held())
    before = read_snapshot(folder).state
    if is_complete(before, steps):
        _say(nothing_to_do(folder, before))
        return None
    journal = stack.enter_context(closing(Journal(folder)))
    journal.listeners.append(_tell)
    journal.publish(events.Launched(name=folder.path.resolve().name, ranks=ranks, engine="script"))
    if url := stack.enter_context(observed(journal, settings)):
        _say(f"the run is in {folder.path}, and its live page at {url}/")
    return journal.publish


def default_run_dir(script: str) -> Path:
    return Path("runs") / (Path(script).stem.strip("-.") or "script")


def _tell(event: Event) -> None:
    match event:
        case events.Incident() | events.Notice() | events.Checkpoint(status="failed" | "damaged"):
            _say(event.message)
        case events.Ended(state="stopped" | "diverged"):
            _say(event.message)


def _say(text: str) -> None:
    print(f"evenkeel: {printable(text)}", file=sys.stderr, flush=True)
