"""The cache stays under its cap, and keeps what is in use."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest

from evenkeel.jobs.data.cache.store import Cache
from evenkeel.monitor.common.errors import StorageError
from evenkeel.monitor.common.leases import Lease
from support.file_faults import FileFaults, from_on, once_at
from support.hosts import pretend, process_on

HOLDER = """
import sys
from evenkeel.jobs.data.cache.store import Cache
cache = Cache(sys.argv[1])
cache.entry("files", "held", None)
print("holding", flush=True)
sys.stdin.read()
"""


FORKED_HOLDER = """
import os
from evenkeel.jobs.data.cache.store import Cache
cache = Cache(sys.argv[1])
cache.entry("files", "idle", None)
is_used, say_used = os.pipe()
if os.fork() == 0:
    cache.entry("files", "held", None)
    os.write(say_used, b".")
else:
    os.read(is_used, 1)
    del cache
    print("only the child is holding")
sys.stdin.read()
"""


def fill(folder):
    (folder / "rows").write_bytes(bytes(10_000))
    return {}


def entries(folder, *keys):
    """Used in this order, and by nobody now."""
    paths = [Cache(str(folder)).entry("files", key, fill)[0] for key in keys]
    for moment, path in enumerate(paths):
        os.utime(path, (moment, moment))
    return paths


def test_eviction_is_least_recently_used_first_and_leaves_other_files_alone(tmp_path):
    paths = entries(tmp_path, "a", "b", "c", "d")
    (own := tmp_path / "files" / "notes").mkdir()
    Cache(str(tmp_path)).entry("files", "a", fill)
    (abandoned := paths[0].with_name(f"{'0' * 32}.partial")).mkdir()
    assert 20_000 < Cache(str(tmp_path)).trim(25_000) < 25_000
    assert [path.exists() for path in paths] == [True, False, False, True]
    assert own.exists() and not abandoned.exists()
    assert len(list((tmp_path / "files").iterdir())) == 5


def test_an_entry_stays_while_another_process_uses_it_and_goes_once_that_is_killed(tmp_path):
    held, idle = entries(tmp_path, "held", "idle")
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "holding\n"
        assert Cache(str(tmp_path)).trim(0) > 10_000
        assert held.exists() and not idle.exists()
        holder.kill()
    assert Cache(str(tmp_path)).trim(0) == 0
    assert not held.exists() and not list(tmp_path.rglob("*.lease"))


def test_an_entry_stays_while_a_forked_child_uses_it(tmp_path):
    held, idle = entries(tmp_path, "held", "idle")
    with process_on(None, "working", FORKED_HOLDER, tmp_path):
        Cache(str(tmp_path)).trim(0)
        assert held.exists() and not idle.exists()


def test_a_launch_removes_its_users_dead_leases_and_no_others(tmp_path):
    (held,) = entries(tmp_path, "held")
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "holding\n"
        (own,) = tmp_path.glob("leases/*")
        (half_built := held.with_suffix(".0a.partial")).mkdir()
        entries(tmp_path, "held")
        assert own.exists() and half_built.exists()
        holder.kill()
    with pytest.MonkeyPatch.context() as another_user:
        another_user.setattr(os, "geteuid", lambda: 4242)
        entries(tmp_path, "held")
    assert own.exists() and half_built.exists()
    entries(tmp_path, "held")
    assert not own.exists() and not half_built.exists()


@pytest.mark.parametrize(("flock", "host"), [("missing", None), ("local", "node-b")])
def test_an_entry_in_use_stays_without_a_working_flock(tmp_path, monkeypatch, flock, host):
    pretend(monkeypatch.setattr, flock)
    held, idle = entries(tmp_path, "held", "idle")
    with process_on(host, flock, HOLDER, tmp_path):
        Cache(str(tmp_path)).trim(0)
        assert held.exists() and not idle.exists()
    if host:
        os.utime(next(tmp_path.glob("leases/*")), (0, 0))
    assert Cache(str(tmp_path)).trim(0) == 0 and not list(tmp_path.glob("leases/*"))


def test_of_two_that_build_an_entry_at_once_both_use_the_first(tmp_path, monkeypatch):
    pretend(monkeypatch.setattr, "missing")
    cache, first = Cache(str(tmp_path)), []

    def build_slowly(folder):
        first.append(cache.entry("files", "a", lambda own: fill(own) | {"by": "first"}))
        first.append((first[0][0] / "rows").stat().st_ino)
        return fill(folder) | {"by": "second"}

    path, index = cache.entry("files", "a", build_slowly)
    assert [(path, index), (path / "rows").stat().st_ino] == first
    assert not list(tmp_path.glob("files/*.partial"))


def test_a_process_waits_for_an_eviction_that_has_not_seen_its_lease(tmp_path):
    (path,) = entries(tmp_path, "a")
    eviction, cache = Lease(tmp_path / "leases", ".eviction"), Cache(str(tmp_path))
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(cache.entry, "files", "a", fill)
        assert not wait([asked], 0.1).done
        shutil.rmtree(path)
        eviction.release()
    assert (asked.result()[0] / "rows").exists()


def test_an_entry_that_cannot_be_read_for_now_is_not_built_again(tmp_path):
    (path,) = entries(tmp_path, "a")
    for pick in (once_at, from_on):
        with FileFaults(path / "index.json", pick(0)).active() as faults, suppress(StorageError):
            assert Cache(str(tmp_path)).entry("files", "a", None)[0] == path and pick is once_at
        assert faults.fired and (path / "rows").exists()
