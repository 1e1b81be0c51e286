"""Everything around the build. The build itself takes minutes, and CI runs it once for the other tests."""

import json
import os
import sys
from importlib import metadata

import pytest

from evenkeel.launcher import horovod_build
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.distributed.engines import check_engine
from support.common import evenkeel
from support.engines import needs_horovod


def install_a_record(folder, built_for):
    (folder / "horovod-0.28.1.dist-info").mkdir()
    (folder / "horovod-0.28.1.dist-info" / "METADATA").write_text("Name: horovod\nVersion: 0.28.1\n")
    (folder / "horovod").mkdir()
    (folder / "horovod" / "metadata.json").write_text(json.dumps(built_for))


def test_without_horovod_its_engine_says_what_to_run(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    check_engine("mpi")
    with pytest.raises(InputError, match=r"not installed.\n.*`evenkeel install-horovod`"):
        check_engine("horovod")


@pytest.mark.parametrize(
    ("built_for", "message"),
    [
        ({"tensorflow": "2.9.0"}, f"for TensorFlow 2.9.0, and this is {metadata.version('tensorflow')}"),
        ({"pytorch": "2.0.0"}, "built without TensorFlow"),
    ],
)
def test_a_build_for_something_else_is_refused(monkeypatch, tmp_path, built_for, message):
    install_a_record(tmp_path, built_for)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=message):
        check_engine("horovod")


def test_all_missing_programs_are_named_before_any_download(tmp_path):
    bare = os.environ | {"PATH": str(tmp_path), "MPICXX": "no-such-mpicxx", "TMPDIR": str(tmp_path)}
    output = evenkeel("install-horovod", "--force", status=2, env=bare).stderr
    assert all(advice in output for advice in ("apt install g++", "apt install make", "set MPICXX"))
    assert not list(tmp_path.iterdir())


@needs_horovod
def test_a_build_that_fits_is_not_repeated():
    assert "already built" in evenkeel("install-horovod").stdout


def test_a_source_package_with_another_checksum_is_not_unpacked(tmp_path):
    (tmp_path / "horovod.tar.gz").write_bytes(b"something else")
    with pytest.raises(InputError, match="checksum differs"):
        horovod_build.unpack(tmp_path / "horovod.tar.gz", tmp_path)


def test_a_failed_stage_shows_its_progress_then_its_first_error_a_hint_and_the_log(tmp_path):
    lines = ["[  7%] Building a.cc", "c++: fatal error: Killed signal terminated program", *["noise"] * 50]
    reports = []
    build = horovod_build.Build(tmp_path, lambda *report: reports.append(report))
    with pytest.raises(InputError, match=r"while compiling:\n  c\+\+: fatal error") as failure:
        build.run("compiling", [sys.executable, "-c", f"print(*{lines}, sep='\\n'); exit(1)"])
    assert reports == [("compiling", None), ("compiling", 7)]
    assert "--jobs 1" in str(failure.value) and str(build.log) in str(failure.value)
    assert build.log.read_text().splitlines() == lines
