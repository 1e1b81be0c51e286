"""A run folder has one writer, and readers know of it, also where `flock` is missing or binds one host only."""

import fcntl
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from evenkeel.launcher.commands.status import stop
from evenkeel.monitor.common import leases
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.reader import read_state
from support.hosts import pretend, process_on
from support.processes import wait_until

WRITER = """
from pathlib import Path
from evenkeel.monitor.common.run_folder import RunFolder
with RunFolder(Path(sys.argv[1])).held():
    print("holding")
    sys.stdin.read()
"""


@pytest.mark.parametrize(("flock", "host"), [("missing", None), ("local", "node-b")])
def test_a_writer_is_seen_and_keeps_others_out_until_it_is_killed(tmp_path, monkeypatch, flock, host):
    pretend(monkeypatch.setattr, flock)
    folder = RunFolder(tmp_path)
    with process_on(host, flock, WRITER, tmp_path) as writer:
        assert folder.has_writer()
        with (
            pytest.raises(InputError, match=rf"in use by process {writer.pid} on {host or ''}"),
            folder.held(),
        ):
            pass
        assert folder.has_writer()
    if host is None:
        assert not folder.has_writer()
    with folder.held():
        assert len(list(tmp_path.glob("*.writer"))) == 1
    assert not folder.has_writer() and not list(tmp_path.glob("*.writer"))


@pytest.mark.parametrize("skew", [-300, 300])
def test_the_clocks_of_the_hosts_need_not_agree(tmp_path, monkeypatch, skew):
    pretend(monkeypatch.setattr, "local")
    folder, now = RunFolder(tmp_path), time.time
    monkeypatch.setattr(leases.time, "time", lambda: now() + skew)
    with process_on("node-b", "local", WRITER, tmp_path):
        assert folder.has_writer()
    wait_until(lambda: not folder.has_writer(), seconds=30)


def test_a_writer_that_was_suspended_and_replaced_ends_when_it_wakes(tmp_path, monkeypatch):
    pretend(monkeypatch.setattr, "local")
    with process_on("node-b", "local", WRITER, tmp_path) as writer:
        writer.send_signal(signal.SIGSTOP)
        with RunFolder(tmp_path).held():
            writer.send_signal(signal.SIGCONT)
            assert writer.wait(30) == 4
            assert f"taken over by process {os.getpid()}" in writer.stderr.read()
            assert RunFolder(tmp_path).has_writer()


def test_a_writer_is_replaced_also_by_one_with_its_host_name_and_process_id(tmp_path, monkeypatch):
    pretend(monkeypatch.setattr, "local")
    with process_on("node-b", "local", WRITER, tmp_path) as writer:
        writer.send_signal(signal.SIGSTOP)
        name = (tmp_path / "lock").read_text().splitlines()[0]
        with RunFolder(tmp_path).held():
            (tmp_path / "lock").write_text(f"{name}\n{next(tmp_path.glob('*.writer')).name}\n")
            writer.send_signal(signal.SIGCONT)
            assert writer.wait(30) == 4


RANK = """
import os
from pathlib import Path
import numpy as np
from evenkeel.monitor.checkpoints.manager import CheckpointManager
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import CheckpointSettings
from evenkeel.monitor.distributed.communicator import SingleProcess
os.environ[sys.argv[2]] = sys.argv[3]
manager = CheckpointManager(RunFolder(Path(sys.argv[1])), CheckpointSettings(), SingleProcess(), lambda event: None)
for step in (1, 2):
    manager.start_save(step, {"w": np.ones(2)}, {"step": step}, is_checkpoint=True, is_best=False)
    manager.finish_save(lambda fault: False)
    print(manager.write_problem())
    sys.stdin.readline()
"""


def test_a_rank_saves_nothing_once_its_launcher_has_been_replaced(tmp_path):
    folder = RunFolder(tmp_path)
    with ExitStack() as stack:
        with folder.held():
            (variable,) = folder.rank_variables().items()
            rank = stack.enter_context(process_on(None, "local", RANK, tmp_path, *variable))
        with folder.held():
            rank.stdin.close()
            assert rank.wait(30) == 4 and "taken over" in rank.stderr.read()
    assert [path.name for path in folder.checkpoints.iterdir()] == ["step-00000001"]


def test_of_many_that_start_at_once_only_one_writes_at_a_time(tmp_path, monkeypatch):
    pretend(monkeypatch.setattr, "missing")
    barrier, inside, most = threading.Barrier(6), [], []

    def contend(number):
        barrier.wait()
        try:
            with RunFolder(tmp_path).held():
                inside.append(number)
                time.sleep(0.01)
                most.append(len(inside))
                inside.remove(number)
        except InputError as error:
            assert "in use" in str(error)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(contend, range(6)))
    assert set(most) == {1}


def test_a_copy_of_a_live_run_has_no_writer_and_a_removed_lease_comes_back(tmp_path, monkeypatch):
    pretend(monkeypatch.setattr, "missing")
    folder = RunFolder(tmp_path / "run")
    with folder.held():
        assert not RunFolder(shutil.copytree(folder.path, tmp_path / "copy")).has_writer()
        next(folder.path.glob("*.writer")).unlink()
        wait_until(folder.has_writer, seconds=30)


STOPPABLE = """
import time
from pathlib import Path
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.stop_requests import StopRequests
from evenkeel.monitor.journal.events import Ended, Launched
from evenkeel.monitor.journal.writer import Journal
with (folder := RunFolder(Path(sys.argv[1]))).held():
    journal, requests = Journal(folder), StopRequests(folder)
    journal.publish(Launched(name="far", ranks=1, engine="mpi"))
    print("running")
    while not requests.is_made:
        time.sleep(0.02)
    journal.publish(Ended(state="stopped", exit_status=75))
"""


def test_stop_reaches_a_run_on_another_host_whose_flock_is_local(tmp_path, monkeypatch, capsys):
    pretend(monkeypatch.setattr, "local")
    with process_on("node-b", "local", STOPPABLE, tmp_path):
        assert read_state(RunFolder(tmp_path)).state == "running"
        stop(tmp_path)
    assert "not running" not in capsys.readouterr().out and read_state(RunFolder(tmp_path)).state == "stopped"


FORKING_WRITER = """
import os
from pathlib import Path
from evenkeel.monitor.common.run_folder import RunFolder
with RunFolder(Path(sys.argv[1])).held():
    if os.fork() == 0:
        {child}
    {parent}
print("released")
sys.stdin.read()
"""


def test_a_forked_child_that_outlives_the_writer_does_not_keep_the_folder(tmp_path):
    code = FORKING_WRITER.format(child="sys.stdin.read(); os._exit(0)", parent="pass")
    with process_on(None, "working", code, tmp_path):
        assert not RunFolder(tmp_path).has_writer()


def test_a_forked_child_that_exits_leaves_the_writers_lock_alone(tmp_path):
    code = FORKING_WRITER.format(child="sys.exit()", parent="os.wait(); print('holding'); sys.stdin.read()")
    with process_on(None, "working", code, tmp_path), (tmp_path / "lock").open() as lock:
        assert not leases.try_flock(lock.fileno(), fcntl.LOCK_SH)
        assert len(list(tmp_path.glob("*.writer"))) == 1
