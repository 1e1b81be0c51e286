"""Where a script's events go: to the launcher that started it, or else into a journal that rank 0 keeps."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import printable
from evenkeel.monitor.common.settings import MonitorSettings
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.events import Event
from evenkeel.monitor.journal.writer import Journal

# The launcher passes a script JSON with `run_dir` and the `settings` of its command line.
LAUNCH_VARIABLE = "EVENKEEL_LAUNCH"


def launcher_options() -> dict[str, Any] | None:
    text = os.environ.get(LAUNCH_VARIABLE)
    return dict(json.loads(text)) if text else None


def settings_from(
    given: Mapping[str, Mapping[str, Any] | None], launch: dict[str, Any] | None
) -> MonitorSettings:
    """Merge the script's settings with those of the command line, which take precedence."""
    sections = {name: dict(section) for name, section in given.items() if section}
    for name, section in (launch["settings"] if launch else {}).items():
        sections[name] = _merge(sections.get(name), section)
    try:
        return MonitorSettings.model_validate(sections)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.errors())
        raise InputError(f"The guard's settings are wrong. {'; '.join(problems)}") from None


def _merge(base: Any, override: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(override, Mapping)):
        return override
    return {**base, **{key: _merge(base.get(key), value) for key, value in override.items()}}


def default_run_dir(script: str) -> Path:
    return Path("runs") / (Path(script).stem.strip("-.") or "script")


class StderrConsole:
    """Shows only what needs the user's attention, since the script prints its own progress."""

    def say(self, text: str) -> None:
        print(f"evenkeel: {printable(text)}", file=sys.stderr, flush=True)

    def follow(self, journal: Journal) -> AbstractContextManager[None]:
        self.say(f"The run is in {journal.folder.path}.")
        return journal.subscribe(self._show)

    def _show(self, event: Event) -> None:
        match event:
            case events.Incident() | events.Notice() | events.Checkpoint(status="failed" | "damaged"):
                self.say(event.message)
            case events.Ended(state="stopped" | "diverged"):
                self.say(event.message)
