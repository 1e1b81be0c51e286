"""Launches and supervises the user's own script, which guards itself with `ModelGuard`."""

import json
import shutil
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from pydantic import Field

from evenkeel.jobs.spec.cluster import ClusterSpec
from evenkeel.launcher.cluster.cluster import Cluster
from evenkeel.launcher.console.progress import Terminal, shown
from evenkeel.launcher.supervision.supervisor import Supervisor
from evenkeel.monitor.common.errors import EXIT_BAD_INPUT, InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import MonitorSettings, RecoverySettings
from evenkeel.monitor.exporters.observers import observed
from evenkeel.monitor.integrations.event_sink import LAUNCH_VARIABLE, default_run_dir
from evenkeel.monitor.journal.events import Launched
from evenkeel.monitor.journal.reader import read_snapshot
from evenkeel.monitor.journal.writer import Journal
from evenkeel.monitor.open_run import is_complete, nothing_to_do, refuse_foreign_folder

_SHOWN_LOG_LINES = 15


class ScriptSpec(MonitorSettings):
    """What `--set` may say of a script's run."""

    ranks: int | None = Field(None, ge=1)
    cluster: ClusterSpec = Field(default_factory=ClusterSpec)


class Script:
    def __init__(self, command: Sequence[str], spec: ScriptSpec, run_dir: Path | None) -> None:
        self._spec = spec
        name = next((word for word in command if word.endswith(".py")), command[-1])
        self.folder = RunFolder(run_dir or default_run_dir(name))
        self.cluster = Cluster.find(spec.cluster, spec.ranks)
        # Evenkeel's own Python has the monitor, and an mpi4py that matches mpirun.
        program = sys.executable if command[0] in ("python", "python3") else shutil.which(command[0])
        if program is None:
            raise InputError(
                f"There is no program {command[0]}. Write it as: evenkeel run -n 2 -- python train.py"
            )
        if command[1:2] == [name] and name.endswith(".py") and not Path(name).is_file():
            raise InputError(f"The script {name} does not exist.")
        # Never the sections that can hold a secret: this shows in the list of processes.
        settings = spec.model_dump(mode="json", include={"checkpoint", "recovery"}, exclude_unset=True)
        orders = json.dumps({"run_dir": str(self.folder.path.absolute()), "settings": settings})
        self.program = ["env", f"{LAUNCH_VARIABLE}={orders}", program, *command[1:]]

    def launch(self, terminal: Terminal) -> int:
        folder = self.folder
        refuse_foreign_folder(folder, for_script=True)
        with folder.held():
            before = read_snapshot(folder).state
            if is_complete(before):
                terminal.say(nothing_to_do(folder, before))
                return 0
            with closing(Journal(folder)) as journal, shown(journal, terminal):
                ranks = self.cluster.placement.ranks
                journal.publish(Launched(name=folder.path.resolve().name, ranks=ranks, engine="script"))
                with observed(journal, self._spec) as url:
                    terminal.say(
                        f"What the script prints is in {folder.logs}." + f" Live page: {url}/" * bool(url)
                    )
                    supervisor = Supervisor(
                        journal, self.cluster, self.program, self._recovery(), outlasts_ending=True
                    )
                    ending = supervisor.run()
        if ending.exit_status == EXIT_BAD_INPUT:
            raise InputError(ending.message)
        if ending.state == "failed" and not journal.state.hosts:
            terminal.say(f"The script never entered a ModelGuard.{self._last_words()}")
        return ending.exit_status

    def _recovery(self) -> RecoverySettings:
        """A script is silent until it makes its guard, and may load data for long before that."""
        recovery = self._spec.recovery
        phases = recovery.phase_seconds
        if "connecting" not in phases.model_fields_set:
            phases = phases.model_copy(update={"connecting": phases.preparing})
        return recovery.model_copy(update={"phase_seconds": phases})

    def _last_words(self) -> str:
        with suppress(OSError):
            lines = self.folder.rank_log(0).read_text(errors="replace").splitlines()[-_SHOWN_LOG_LINES:]
            return "\n  ".join([" The last lines of rank 0:", *lines])
        return ""
