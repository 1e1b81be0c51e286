"""What a person should do about a run, from how it stands. The page, `evenkeel status` and the summary show it."""

import glob
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.run_facts import RunFacts

_NAMED_FILES = 5
_REPEAT = "repeat the command that launched the run"


class NextStep(NamedTuple):
    text: str
    command: str = ""
    """A command, or flags to add to one, quoted for a POSIX shell."""


def list_next_steps(run: RunFacts) -> list[NextStep]:
    """Return the steps in the order in which to take them. A run that needs nobody has none."""
    return list(_Adviser(run).advise())


class _Adviser:
    def __init__(self, run: RunFacts) -> None:
        self._run, self._folder = run, RunFolder(Path(run.folder))
        self._is_job = run.engine != events.SCRIPT_ENGINE

    def advise(self) -> Iterator[NextStep]:
        run, ending = self._run, self._run.ending
        if run.save_failure and run.state != "finished":
            yield NextStep("The latest save failed. Free disk space or quota:", _join("df", "-h", run.folder))
        if run.state == "running":
            yield from self._while_running()
        elif ending is None:
            yield NextStep("Look for a scheduler's time limit, an out-of-memory kill or a lost machine.")
            yield NextStep(f"To resume from the latest checkpoint, {_REPEAT}.")
        elif ending.state == "stopped":
            yield from self._after_stop()
        elif ending.state == "rejected":
            yield from self._after_rejection(ending)
        elif ending.state == "finished":
            if files := self._list_files_to_exclude(self._list_files_with_notices()):
                yield NextStep("The data has a notice that nothing fixed. Read it before the model ships.")
                yield self._suggest_rewind(0, files)
        else:
            yield from self._after_failure(ending)

    def _while_running(self) -> Iterator[NextStep]:
        phase = self._run.phase
        if phase.name == "silent":
            yield NextStep(
                "Check that the launcher is not suspended, and that the disk answers and has room."
            )
        elif phase.name == "stalled":
            if phase.restart_seconds is None:
                yield NextStep(f"No launcher watches these ranks. If this lasts, end them and {_REPEAT}.")
            else:
                limit = f"{phase.restart_seconds:,.0f} s"
                yield NextStep(f"Wait: after {limit} without progress, the launcher treats this as a hang.")
                yield self._read_log(next(iter(phase.ranks), 0))

    def _after_stop(self) -> Iterator[NextStep]:
        last = self._run.open_incidents[-1] if self._run.open_incidents else None
        if last and last.cause == "hardware":
            yield NextStep(f"To resume, {_REPEAT}, if possible without {last.host or 'the faulty host'}.")
        else:
            yield NextStep(f"To resume, {_REPEAT}.")

    def _after_failure(self, ending: events.Ended) -> Iterator[NextStep]:
        incident = self._run.gave_up
        if isinstance(incident, events.Incident):
            yield from self._after_incident(incident)
        elif ending.is_input_error:
            yield NextStep(f"Correct what the message names, and {_REPEAT}.")
        elif ending.stopped_early:
            yield NextStep(
                f"Once the storage works, {_REPEAT}, adding the --from-step that the message names."
            )
        elif self._run.save_failure:
            yield NextStep(f"Then {_REPEAT}.")
        else:
            if self._run.incidents:
                yield self._list_incidents()
            else:
                yield NextStep("Read the message, and the logs:", _join("ls", self._folder.logs))
            yield NextStep(f"Once the cause is fixed, {_REPEAT}.")

    def _after_incident(self, incident: events.Incident) -> Iterator[NextStep]:
        match incident.cause:
            case "model":
                yield self._replay(incident)
                yield NextStep("No rollback fixes a fault in the model. Fix it, and start a new run.")
            case "divergence" if self._is_job:
                flag = "--set train.optimizer.learning_rate=RATE"
                yield NextStep(f"To resume with a lower learning rate, {_REPEAT}, adding:", flag)
                yield from self._suggest_manual_rewind()
            case "divergence":
                yield NextStep(f"Lower the script's learning rate, and {_REPEAT}.")
            case "data":
                files = self._list_files_to_exclude([row.file for row in incident.rows])
                if files:
                    yield self._suggest_rewind(self._run.last_good_step or 0, files)
                fix = "Or correct" if files else "Correct"
                yield NextStep(f"{fix} the rows that incident {incident.number} names, and start a new run.")
                if not incident.rows:
                    yield from self._suggest_manual_rewind()
            case "crash" | "hang":
                if incident.cause == "hang":
                    stacks = self._folder.incident(incident.number) / "stacks.txt"
                    yield NextStep("See where each rank stood:", _join("cat", stacks))
                yield self._read_log(incident.rank)
                yield NextStep(f"Once the cause is fixed, {_REPEAT}.")
            case _:
                yield self._list_incidents()
                host = incident.host or "the host that the incidents share"
                yield NextStep(f"Have {host} tested, and {_REPEAT} without it.")

    def _after_rejection(self, ending: events.Ended) -> Iterator[NextStep]:
        run = self._run
        findings = [one for one in run.data_findings if not one.waived]
        suspects = [file for finding in findings for file in finding.files]
        if any(gate.name == "accept.data" and not gate.passed for gate in ending.gates):
            if files := self._list_files_to_exclude(suspects):
                yield self._suggest_rewind(0 if run.step else None, files)
            fix = "Or correct" if files else "Correct"
            yield NextStep(f"{fix} the data that the findings name, and start a new run.")
            yield NextStep(f"If the data is as intended, waive the findings in accept.waive, and {_REPEAT}.")
            return
        suspects += self._list_files_with_notices()
        # Rows that recovery quarantined or excluded did not reach the model, and explain no gate but this one.
        if any(gate.name == "accept.max_lost_share" and not gate.passed for gate in ending.gates):
            suspects += [row.file for one in run.incidents if one.cause == "data" for row in one.rows]
        yield NextStep("Do not ship this model.")
        if files := self._list_files_to_exclude(suspects):
            yield self._suggest_rewind(0, files)
        else:
            yield from self._suggest_manual_rewind()
        yield NextStep(f"If the gate is too strict, change it and {_REPEAT}. Nothing is trained again.")

    def _list_files_with_notices(self) -> list[str]:
        notices = [one for one in self._run.incidents if one.action == "notice"]
        return [row.file for one in notices if one.cause in ("data", "shift") for row in one.rows]

    def _suggest_manual_rewind(self) -> Iterator[NextStep]:
        if self._is_job:
            text = f"If the page's charts show where bad rows began, {_REPEAT}, adding:"
            yield NextStep(text, "--from-step STEP --exclude FILE")
            yield NextStep(
                "STEP is 0, or a checkpoint from before them:", _join("ls", self._folder.checkpoints)
            )

    def _list_files_to_exclude(self, suspects: Sequence[str]) -> list[str]:
        """Return the suspects that are still in use, or none if the run cannot go on without them."""
        excluded = {file for rewind in self._run.rewinds for file in rewind.excluded}
        files = [file for file in dict.fromkeys(suspects) if file not in excluded]
        available = self._run.training_files
        return files if self._is_job and (available is None or len(files) < available) else []

    def _suggest_rewind(self, step: int | None, files: list[str]) -> NextStep:
        flags = [] if step is None else ["--from-step", str(step)]
        for file in files[:_NAMED_FILES]:
            flags += ["--exclude", glob.escape(file)]
        text = f"To train without the suspect {'file' if len(files) == 1 else 'files'}, {_REPEAT}"
        if len(files) > _NAMED_FILES:
            text += f", with an --exclude for {counted(len(files) - _NAMED_FILES, 'more file')} too"
        return NextStep(f"{text}, adding:", shlex.join(flags))

    def _replay(self, incident: events.Incident) -> NextStep:
        if not self._is_job:
            return NextStep("The failing batch is kept:", _join("ls", self._folder.incident(incident.number)))
        return NextStep(
            "Run the failing step again:", _join("evenkeel", "replay", self._run.folder, incident.number)
        )

    def _read_log(self, rank: int | None) -> NextStep:
        if rank is None:
            return NextStep("Read the logs:", _join("ls", self._folder.logs))
        return NextStep(f"Read the log of rank {rank}:", _join("tail", "-n", 50, self._folder.rank_log(rank)))

    def _list_incidents(self) -> NextStep:
        return NextStep("Read the incidents:", _join("evenkeel", "incidents", self._run.folder))


def _join(*words: object) -> str:
    return shlex.join(map(str, words))
