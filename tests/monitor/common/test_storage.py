"""The one atomic write, for files and for folders."""

from pathlib import Path

import pytest

from evenkeel.monitor.common.storage import atomic_write


def write_folder(path, **files):
    with atomic_write(path, durable=True) as partial:
        partial.mkdir()
        for name, text in files.items():
            (partial / name).write_text(text)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_is_replaced_whole(tmp_path):
    write_folder(tmp_path / "model", a="old", b="old")
    write_folder(tmp_path / "model", a="new")
    assert contents(tmp_path) == {"model/a": "new"}


def test_a_writer_that_raises_changes_nothing(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write(tmp_path / "file") as partial:
        partial.write_text("new")
        raise ZeroDivisionError
    assert contents(tmp_path) == {"file": "old"}


def test_the_old_folder_comes_back_if_the_last_rename_fails(tmp_path, monkeypatch):
    def fail(self, target):
        raise OSError("no space left")

    write_folder(tmp_path / "model", a="old")
    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(OSError, match="no space"):
        write_folder(tmp_path / "model", a="new")
    assert contents(tmp_path) == {"model/a": "old"}


def test_what_a_killed_writer_left_at_a_fixed_partial_path_is_removed(tmp_path):
    write_folder(tmp_path / "entry.partial", stale="half")
    with atomic_write(tmp_path / "entry", partial=tmp_path / "entry.partial") as partial:
        partial.mkdir()
        (partial / "a").write_text("new")
    assert contents(tmp_path) == {"entry/a": "new"}
