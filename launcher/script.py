"""Launches the user's own command on every rank, and supervises it while it is inside a `ModelGuard`."""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from evenkeel.jobs import gpus
from evenkeel.jobs.spec.cluster import ClusterSpec
from evenkeel.launcher.cluster.cluster import Cluster
from evenkeel.launcher.cluster.gpu_choice import picks_own_gpu
from evenkeel.launcher.console.progress import Terminal
from evenkeel.launcher.supervision.supervisor import Supervisor
from evenkeel.monitor.common.errors import InputError, RunEnded
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import MonitorSettings, RecoverySettings
from evenkeel.monitor.integrations.event_sink import LAUNCH_VARIABLE, default_run_dir
from evenkeel.monitor.open_run import RunOpener


class ScriptSpec(MonitorSettings):
    """The settings that `--set` takes for a script."""

    ranks: int | None = Field(None, ge=1)
    gpus: Literal["auto", "one", "all"] = "auto"
    """What each rank sees of its host's GPUs. `auto` is `one`, unless the script picks by its local rank."""
    cluster: ClusterSpec = Field(default_factory=ClusterSpec)


class Script:
    def __init__(self, command: Sequence[str], spec: ScriptSpec, run_dir: Path | None) -> None:
        self._spec, self._given_command = spec, command
        name = next((word for word in command if word.endswith(".py")), command[-1])
        is_inline_code = tuple(command[-2:]) == ("-c", name)
        self.folder = RunFolder(run_dir or default_run_dir("script" if is_inline_code else name))
        self.cluster = Cluster.find(spec.cluster, spec.ranks)
        # Evenkeel's own Python has the monitor, and an mpi4py that matches mpirun.
        program = sys.executable if command[0] in ("python", "python3") else shutil.which(command[0])
        if program is None:
            raise InputError(
                f"There is no program {command[0]}. Write it as: evenkeel run -n 2 -- python train.py"
            )
        if command[1:2] == [name] and name.endswith(".py") and not Path(name).is_file():
            raise InputError(f"The script {name} does not exist.")
        self._command = [program, *command[1:]]
        sees_all_gpus = spec.gpus == "all" or (spec.gpus == "auto" and picks_own_gpu(command))
        if self.cluster.placement.ranks > 1 and not sees_all_gpus:
            self._command = [sys.executable, "-P", "-m", gpus.__name__, *self._command]

    def rank_program(self) -> list[str]:
        # The sections that can hold a secret are not passed on, since this shows in the list of processes.
        settings = self._spec.model_dump(mode="json", include={"checkpoint", "recovery"}, exclude_unset=True)
        options = {"run_dir": str(self.folder.path.absolute()), "settings": settings}
        return ["env", f"{LAUNCH_VARIABLE}={json.dumps(options)}", *self._command]

    def launch(self, terminal: Terminal) -> int:
        folder, ranks = self.folder, self.cluster.placement.ranks
        opener = RunOpener(folder, self._spec, terminal, ranks, command=self._given_command)
        try:
            with opener.open() as journal:
                assert journal
                program, recovery = self.rank_program(), self._recovery_settings()
                supervisor = Supervisor(
                    journal, self.cluster, program, recovery, is_script=True, echo=terminal.echo
                )
                return supervisor.run().exit_status
        except RunEnded as error:
            terminal.say(str(error), "red")
            return error.exit_status

    def _recovery_settings(self) -> RecoverySettings:
        """One rank of a script may load data for long while the others wait for it in the guard."""
        recovery = self._spec.recovery
        phases = recovery.phase_seconds
        if "connecting" not in phases.model_fields_set:
            phases = phases.model_copy(update={"connecting": phases.preparing})
        return recovery.model_copy(update={"phase_seconds": phases})
