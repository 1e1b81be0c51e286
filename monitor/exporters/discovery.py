"""The files by which Prometheus' file discovery finds a run."""

import hashlib
import json
import os
from pathlib import Path
from typing import Literal

from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.storage import write_text_atomically

TARGETS_FORMAT = 1


class DiscoveryTarget:
    """Writes the run's `targets.json`, and a copy in a folder that all runs share.

    The copy is needed because Prometheus allows no `*` in the name of a folder.
    """

    def __init__(self, folder: RunFolder, run: str, address: str, shared_directory: str | None) -> None:
        self._path = folder.targets
        self._folder = folder.path.resolve()
        self._run = run
        self._address = address
        shared = Path(shared_directory) if shared_directory else self._folder.parent / ".targets"
        name = f"evenkeel-{hashlib.sha256(os.fsencode(self._folder)).hexdigest()[:16]}.json"
        self._copy = shared / name if shared_directory or shared.is_dir() else None

    @property
    def is_shared(self) -> bool:
        """Whether the run announces itself in a folder that a Prometheus is meant to watch."""
        return self._copy is not None

    def announce(self) -> None:
        write_text_atomically(self._path, self._render("open"))
        if self._copy:
            self._copy.parent.mkdir(parents=True, exist_ok=True)
            write_text_atomically(self._copy, self._render("open"))

    def withdraw(self) -> None:
        if self._copy:
            self._copy.unlink(missing_ok=True)
        write_text_atomically(self._path, self._render("closed"))

    def _render(self, endpoint: Literal["open", "closed"]) -> str:
        metadata = {"format": TARGETS_FORMAT, "run": self._run, "folder": self._folder, "endpoint": endpoint}
        # Only meta labels: a plain `run` here would rename the metrics' own to `exported_run`.
        labels = {f"__meta_evenkeel_{name}": str(value) for name, value in metadata.items()}
        return json.dumps([{"targets": [self._address], "labels": labels}], indent=1) + "\n"
