import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from evenkeel.launcher.cluster import cleanup, processes
from support.common import MPIRUN
from support.processes import wait_until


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


LAUNCHER = """
import sys
from pathlib import Path
from evenkeel.launcher.cluster import cleanup, processes
from evenkeel.monitor.common.temporary import temporary_folder
cleanup._SHARED_MEMORY = shm = Path(sys.argv[1])
rank = "from mpi4py import MPI; import time; MPI.COMM_WORLD.barrier(); time.sleep(300)"
command = [*sys.argv[2:], "--mca", "btl_sm_backing_directory", shm, "-n", "2", sys.executable, "-c", rank]
with temporary_folder("rows"), processes.start_mpirun(list(map(str, command))) as mpirun:
    mpirun.wait()
"""


@pytest.mark.long
def test_the_next_launch_removes_what_a_killed_one_left_but_not_a_live_ones_or_another_users(
    tmp_path, monkeypatch
):
    shm = tmp_path / "shm"
    shm.mkdir()
    # MPI's sockets need a short path.
    with tempfile.TemporaryDirectory() as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        monkeypatch.setattr(tempfile, "tempdir", temporary)
        monkeypatch.setattr(cleanup, "_SHARED_MEMORY", shm)

        def left():
            return {path.name for folder in (shm, Path(temporary)) for path in folder.iterdir()}

        def is_recorded():
            return any(b"_segment" in record.read_bytes() for record in shm.glob("evenkeel-*"))

        with subprocess.Popen([sys.executable, "-c", LAUNCHER, shm, *MPIRUN]) as launcher:
            try:
                deadline = time.monotonic() + 120
                while not (is_recorded() and len(list(shm.glob("*_segment*"))) == 2):
                    assert launcher.poll() is None and time.monotonic() < deadline
                    time.sleep(0.05)
                before = left()
                cleanup.clean_up_after_killed_launchers()
                assert left() == before and len(before) == 5
            finally:
                everyone = [
                    psutil.Process(launcher.pid),
                    *psutil.Process(launcher.pid).children(recursive=True),
                ]
                for act in (psutil.Process.suspend, psutil.Process.kill):
                    for process in everyone:
                        with suppress(psutil.NoSuchProcess):
                            act(process)
        wait_until(lambda: not any(cleanup._is_alive(process.pid) for process in everyone))
        with monkeypatch.context() as another_user:
            another_user.setattr(os, "geteuid", lambda: 4242)
            cleanup.clean_up_after_killed_launchers()
        assert left() == before
        (shm / "sm_segment.host.0.of-another-program.0").touch()
        assert processes.run_with_timeout(["true"], 60) == (0, "")
        assert left() == {"sm_segment.host.0.of-another-program.0"}
