"""`train.tables: auto` on a host that is too small, from `check` to the end of a run."""

import pytest

from evenkeel.jobs.host import memory
from evenkeel.launcher.commands.data import check
from evenkeel.monitor import InputError
from support.common import brief, events_of, small_job, train_here


def test_a_run_that_is_resumed_on_a_smaller_host_shards_its_large_table_and_learns_the_same(
    tmp_path, monkeypatch, capsys
):
    job, run = small_job(tmp_path), tmp_path / "run"
    replicated = train_here(job, tmp_path / "replicated")
    train_here(job, run, "train.max_steps=20")
    assert not [notice for notice in events_of(run, "notice") if "sharded" in notice.message]

    # With Adam's slots, the table of the users takes 6.5 kB, and the others less.
    monkeypatch.setattr(memory, "_SMALL_TABLE_BYTES", 6400)
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**9)
    check(job, ["ranks=4"])
    assert "with user sharded over 4 ranks" in " ".join(capsys.readouterr().out.split())
    summary = train_here(job, run, inject=["embedding-drift@45"])
    (notice,) = (notice.message for notice in events_of(run, "notice") if "sharded" in notice.message)
    assert notice.startswith("The embedding table user is sharded over 1 rank (train.tables: auto).")
    assert [found[1:] for found in brief(summary)] == [("corruption", "rollback")]
    assert "row 61 of the table user" in summary["incidents"][0]["message"]
    assert summary["weights_sha256"] == replicated["weights_sha256"]

    monkeypatch.setattr(memory, "memory_limit", lambda: 15_000)
    check(job, ["train.tables=replicated"])
    assert " ".join(capsys.readouterr().out.split()).endswith("needs hosts with more memory than this one.")
    with pytest.raises(InputError, match=r"Set `train\.tables: sharded`"):
        train_here(job, tmp_path / "refused", "train.tables=replicated")
