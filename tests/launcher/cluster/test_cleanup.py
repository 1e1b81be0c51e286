import os
import socket
import subprocess
import tempfile
from pathlib import Path

from evenkeel.launcher.cluster import processes
from support.common import MPIRUN


def leave_a_killed_mpiruns_folder(*ignored):
    folder = Path(tempfile.gettempdir()) / f"ompi.{os.getpid()}"
    folder.mkdir(0o700, exist_ok=True)
    (folder / f"pmix.{socket.gethostname().partition('.')[0]}.tool.{os.getpid()}").touch()


def test_mpirun_starts_with_the_process_id_of_one_that_was_killed(monkeypatch):
    command = [*MPIRUN, "-n", "1", "true"]
    assert subprocess.run(command, capture_output=True, preexec_fn=leave_a_killed_mpiruns_folder).returncode
    monkeypatch.setattr(processes, "end_with_parent", leave_a_killed_mpiruns_folder)
    with processes.start_mpirun(command) as mpirun:
        assert mpirun.wait(60) == 0
