"""Opens a run folder for training. Job files and scripts open it alike, with or without a launcher."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Protocol

from evenkeel.monitor.checkpoints.directory import CheckpointDirectory
from evenkeel.monitor.common.errors import EXIT_STATUS, InputError, writing_to
from evenkeel.monitor.common.retries import exists, list_names, repeat, with_retries
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import MonitorSettings
from evenkeel.monitor.common.storage import add_missing_copy, copy_path, repair_from_copies
from evenkeel.monitor.exporters.observers import observed
from evenkeel.monitor.journal.events import SCRIPT_ENGINE, CarriedOver, Ended, Launched, Notice, PendingGate
from evenkeel.monitor.journal.reader import read_events, read_snapshot
from evenkeel.monitor.journal.run_state import RunState
from evenkeel.monitor.journal.writer import Journal
from evenkeel.monitor.recovery.state import RecoveryState


class Console(Protocol):
    def say(self, text: str) -> None: ...

    def follow(self, journal: Journal) -> AbstractContextManager[None]:
        """Show the journal's events until the block ends."""


@dataclass
class RunOpener:
    """Opens any run. One process calls `open`: the launcher, or else rank 0.

    A script uses it as it is. A subclass in the launcher adds what is particular to job files.
    """

    folder: RunFolder
    settings: MonitorSettings
    console: Console
    ranks: int
    name: str | None = None
    engine: str = SCRIPT_ENGINE
    command: Sequence[str] = ()
    """A script's command line, if it is known."""

    @contextmanager
    def open(self) -> Iterator[Journal | None]:
        """Lock the folder, publish `Launched`, and run the observers until the block ends.

        It yields the journal, or None if there is nothing to train. `read_exit_status` then gives the result.
        """
        folder = self.folder
        self._refuse_foreign_folder()
        with folder.held(), ExitStack() as stack:
            with writing_to(folder.path):
                for message in _repair(folder):
                    self.console.say(message)
                cleared = self._clear_untrained_run()
            previous = read_snapshot(folder).state
            if not self._has_work_left(previous):
                self.console.say(f"{describe_ending(folder, previous)} Nothing to do.")
                yield None
                return
            with writing_to(folder.path):
                _add_missing_copies(folder)
                notices = [*self._before_launch(previous), *_reset_recovery_budgets(folder, previous)]
                journal = stack.enter_context(
                    closing(repeat(folder.events, lambda: Journal(folder, self._finalize_ending)))
                )
            stack.enter_context(self.console.follow(journal))
            journal.publish(
                Launched(
                    name=self.name or folder.path.resolve().name,
                    ranks=self.ranks,
                    engine=self.engine,
                    gates=self._list_gates(),
                    command_sha256=self._hash_command(),
                )
            )
            if cleared and (cleared.open_findings or cleared.rejection):
                journal.publish(CarriedOver(open_findings=cleared.open_findings, rejection=cleared.rejection))
            if url := stack.enter_context(observed(journal, self.settings)):
                self.console.say(f"Live page: {url}/   Metrics: {url}/metrics")
            for message in notices:
                journal.publish(Notice(message=message))
            with writing_to(folder.path):
                self._after_launch(journal)
            yield None if journal.state.ending else journal

    def _must_start_afresh(self) -> bool:
        return False

    def _has_work_left(self, previous: RunState) -> bool:
        """A script always runs: its finished guards restore their weights, and the rest of it may have work to do."""
        return True

    def _before_launch(self, previous: RunState) -> list[str]:
        """Write what the ranks need, and return notices for the user."""
        if self.command and previous.trained_command not in (None, self._hash_command()):
            return [
                f"{self.folder.path} was trained by another command line. The script's guards go on from its "
                "checkpoints, and do not repeat finished training. For a new model, pass another --run-dir."
            ]
        return []

    def _hash_command(self) -> str | None:
        return hashlib.sha256(json.dumps(list(self.command)).encode()).hexdigest() if self.command else None

    def _after_launch(self, journal: Journal) -> None:
        """Publish what precedes training. Publishing an ending means that no ranks start."""

    def _list_gates(self) -> list[PendingGate]:
        return []

    def _finalize_ending(self, ending: Ended, state: RunState) -> Ended:
        return ending

    def _refuse_foreign_folder(self) -> None:
        """Refuse a folder that holds the other kind of run, or files of the user's that a run would overwrite."""
        folder, problem = self.folder, None
        holds_job, is_job = exists(folder.identity), self.engine != SCRIPT_ENGINE
        if is_job and not holds_job and exists(copy := copy_path(folder.identity)) and _has_journal(folder):
            raise InputError(f"{folder.identity} is missing. To resume the run, copy {copy} there.")
        if holds_job or _has_journal(folder):
            if holds_job != is_job:
                problem = f"holds the run of a {'job file' if holds_job else 'script'}"
        elif taken := next(filter(exists, self._output_paths()), None):
            problem = f"is not a run folder, and a run would overwrite {taken}"
        if problem:
            raise InputError(f"{folder.path} {problem}. Choose another run folder.")

    def _output_paths(self) -> list[Path]:
        folder = self.folder
        of_script = [*folder.results, folder.snapshot, folder.history, folder.recovery_state, folder.events]
        return [*of_script, folder.guards] if self.engine == SCRIPT_ENGINE else folder.own_files

    def _clear_untrained_run(self) -> RunState | None:
        """A run that failed before its first step starts afresh, so that the user can fix it and run it again.

        If the folder was cleared, this returns the state that it had.
        """
        state = read_snapshot(self.folder).state
        was_invalid = state.ending and (state.ending.state == "diverged" or state.ending.is_input_error)
        if not (self._must_start_afresh() or was_invalid) or has_trained(self.folder):
            return None
        for path in (*self._output_paths(), self.folder.identity):
            repeat(path, partial(_remove, path))
        return state


def _has_journal(folder: RunFolder) -> bool:
    """Tell a run's journal, which a full disk may have left empty, from a user's file of the same name."""
    path = folder.events
    return exists(path) and with_retries(
        path, lambda: path.is_file() and (not path.stat().st_size or any(read_events(path)))
    )


def _remove(path: Path) -> None:
    copy_path(path).unlink(missing_ok=True)
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _repair(folder: RunFolder) -> list[str]:
    """Remove the half-written files of a killed writer, restore damaged files, and return a notice of each."""
    own_names = {path.name for path in vars(folder).values() if isinstance(path, Path)}
    for name in list_names(folder.path):
        if (match := re.fullmatch(r"\.+(.+?)(\.copy)?\.\d+\.partial", name)) and match[1] in own_names:
            with suppress(OSError):
                (folder.path / name).unlink()
    folders = [folder.path, folder.inherited, folder.features]
    for parent in folders:
        folders += [parent / name for name in list_names(parent) if re.fullmatch(r"(guard|stage)-\d+", name)]
    return [notice for own in folders for notice in repair_from_copies(own)]


def _add_missing_copies(folder: RunFolder) -> None:
    """Copy the records that a resume does not write again."""
    records = [folder.recovery_state, folder.excluded, folder.guards, folder.stages]
    for path in (*records, folder.features / "features.json", folder.inherited / "parent.json"):
        add_missing_copy(path)


def has_trained(folder: RunFolder) -> bool:
    return bool(read_snapshot(folder).state.examples or any(CheckpointDirectory(folder.checkpoints).steps()))


def is_complete(state: RunState, last_step: int | None = None) -> bool:
    """Return whether training is over, accepted or not. A run goes on if `last_step` makes it longer."""
    ending = state.ending
    if ending is None or ending.state not in ("finished", "rejected"):
        return False
    return ending.stopped_early or (last_step or 0) <= max(state.step, state.last_step or 0)


def describe_ending(folder: RunFolder, state: RunState) -> str:
    """Say when and how a complete run ended."""
    assert state.ending
    when = f"on {datetime.fromtimestamp(state.ending.time).astimezone():%Y-%m-%d at %H:%M %Z}, at step {state.step}"
    if state.state == "rejected":
        return f"{folder.path} was rejected {when}: {state.ending.message}."
    return f"{folder.path} finished {when}."


def read_exit_status(folder: RunFolder, journal: Journal | None = None) -> int:
    """Return the exit status of a run that has ended. An open journal knows it even if the disk is full."""
    ending = (journal.state if journal else read_snapshot(folder).state).ending
    return ending.exit_status if ending else EXIT_STATUS["failed"]


def _reset_recovery_budgets(folder: RunFolder, previous: RunState) -> list[str]:
    if previous.state != "diverged":
        return []
    folder = RunFolder(folder.path, previous.guard)
    recovery = RecoveryState.load(folder.recovery_state)
    recovery.rollbacks_spent = recovery.retries_spent = 0
    recovery.hardware_restarts = []
    recovery.save(folder.recovery_state)
    return ["The run had stopped on a fault. Its budgets of rollbacks and retries are full again."]
