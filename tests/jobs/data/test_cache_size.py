"""The cache stays under its cap, and keeps what is in use."""

import os
import subprocess
import sys

from evenkeel.jobs.data.cache.store import Cache

HOLDER = """
import sys
from evenkeel.jobs.data.cache.store import Cache
cache = Cache(sys.argv[1])
cache.entry("files", "held", None)
print("holding", flush=True)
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
    (abandoned := paths[0].with_name(f"{'0' * 32}.partial")).mkdir()
    Cache(str(tmp_path)).entry("files", "a", fill)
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
