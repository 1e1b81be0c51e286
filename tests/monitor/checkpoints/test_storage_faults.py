"""Each file operation of a save, a load and a prune fails in turn: once, and whenever it is tried."""

import errno
import logging
import os
import re
import resource
import secrets
import shutil
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.inference.stored_weights import StoredWeights
from evenkeel.monitor.checkpoints import state_file, stored_file
from evenkeel.monitor.checkpoints.directory import CheckpointDirectory, step_of
from evenkeel.monitor.checkpoints.format import DamagedCheckpoint
from evenkeel.monitor.checkpoints.parent import Parent, ParentFiles
from evenkeel.monitor.checkpoints.selection import SelectedCheckpoint
from evenkeel.monitor.checkpoints.stored import StoredCheckpoint
from evenkeel.monitor.checkpoints.stored_file import StoredFile
from evenkeel.monitor.common.errors import InputError, StorageError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.distributed.communicator import SingleProcess
from support import tables
from support.file_faults import FileFaults, contents, once_at
from support.guard import once, run_toy
from support.tables import TableToy, assert_stored, manager_for, run_tables, save
from support.thread_ranks import on_ranks

after_steps = cache(tables.after_steps)

KINDS = {
    "full": {"ranks": 1, "sharded": (), "incremental": False},
    "sharded": {"ranks": 2, "sharded": ("users", "items"), "incremental": False},
    "incremental": {"ranks": 1, "sharded": (), "incremental": True},
}
# Of the other kinds, only the operations on files and folders that a full checkpoint does not have.
ONLY = {"full": "", "sharded": r"\.bin|probe", "incremental": r"\.bin|/bases"}
LONG = pytest.mark.long


def with_managers(path, kind, work, keep=9):
    ranks, sharded, incremental = KINDS[kind].values()

    def on_rank(comm):
        toy = TableToy(comm, sharded)
        with manager_for(path, comm, toy, incremental=incremental, keep=keep) as manager:
            return work(manager, toy)

    return on_ranks(ranks, on_rank) if ranks > 1 else [on_rank(SingleProcess())]


def make_run(path, kind):
    """Checkpoints 0, 1 and 2, of which the last is on probation and is the best model."""

    def train(manager, toy):
        toy.reset()
        for table in toy.tables:
            table.compute_checksums()
        for step in range(3):
            if step:
                toy.change(step)
            assert save(manager, toy, step, is_best=step == 2) is None
        manager.mark_final(1)

    with FileFaults(path).active():
        with_managers(path, kind, train)
    return path


def load(manager, toy, good_up_to=None):
    step, arrays, notes = manager.load(toy.arrays(), good_up_to=good_up_to)
    toy.restore(arrays, notes)
    toy.assert_holds(after_steps(step))
    return step


def each_fault(original, lasts, act, only=""):
    """Yield a copy of the run and the result of `act(copy, start)`, for each operation after `start()` that fails."""
    copy = original.with_name("copy")
    folders, files = (
        [str(own.relative_to(original)) for own in sorted(original.rglob("*")) if own.is_dir() == is_dir]
        for is_dir in (True, False)
    )

    def attempt(fails, code=errno.EIO):
        shutil.rmtree(copy, ignore_errors=True)
        for name in ("", *folders):
            os.mkdir(f"{copy}/{name}")  # noqa: PTH102
        for name in files:
            os.link(f"{original}/{name}", f"{copy}/{name}")

        def start():
            faults.seen, faults.fails = [], fails

        with FileFaults(copy, code=code, after=not lasts).active() as faults:
            return faults, act(copy, start)

    def always(wanted):
        return lambda number, *operation: operation == wanted

    seen = attempt(lambda *ignored: False)[0].seen
    assert len(seen) > 5
    chosen = {
        number: operation
        for number, operation in enumerate(seen)
        if re.search(only, operation[1].removeprefix(str(copy)))
    }
    picks = map(always, dict.fromkeys(chosen.values())) if lasts else map(once_at, chosen)
    for number, fails in enumerate(picks):
        faults, result = attempt(fails, (errno.EIO, errno.ESTALE)[number % 2])
        assert faults.fired
        yield copy, result


@pytest.fixture(autouse=True)
def fixed_names(monkeypatch):
    monkeypatch.setattr(secrets, "token_hex", lambda size: "0" * size)
    monkeypatch.setattr(logging.getLogger("evenkeel"), "disabled", True)


@pytest.mark.parametrize("lasts", [False, True], ids=["once", "always"])
@pytest.mark.parametrize(
    ("kind", "good_up_to", "expected"),
    [
        ("full", None, 2),
        ("full", 1, 1),
        pytest.param("sharded", None, 2, marks=LONG),
        pytest.param("incremental", 1, 1, marks=LONG),
    ],
)
def test_a_resume_or_rollback_gives_the_right_checkpoint_or_stops(
    tmp_path, kind, lasts, good_up_to, expected
):
    original, stops = make_run(tmp_path / "run", kind), 0
    needed = {
        name: own for name, own in contents(original).items() if expected == 2 or "00000002" not in name
    }

    def load_or_stop(manager, toy):
        with suppress(StorageError):
            return load(manager, toy, good_up_to)

    for copy, steps in each_fault(
        original, lasts, lambda copy, start: start() or with_managers(copy, kind, load_or_stop)
    ):
        assert set(steps) == {expected} or (lasts and set(steps) == {None})
        assert all((copy / name).read_bytes() == own for name, own in needed.items())
        assert not list(copy.glob("*/damaged-*"))
        stops += steps[0] is None
    assert bool(stops) == lasts


@LONG
@pytest.mark.parametrize(
    ("kind", "lasts"), [("full", False), ("full", True), ("incremental", False), ("sharded", True)]
)
def test_a_save_and_its_prune_are_done_or_reported_and_lose_nothing(tmp_path, kind, lasts):
    original, problems = make_run(tmp_path / "run", kind), []

    def act(copy, start):
        def train_on(manager, toy):
            load(manager, toy)
            toy.change(3)
            # This makes the ranks wait for each other.
            manager.write_problem()
            start()
            manager.write_problem()
            return save(manager, toy, 3, is_best=True) or manager.mark_final(3)

        return with_managers(copy, kind, train_on, keep=1)[0]

    for copy, problem in each_fault(original, lasts, act, ONLY[kind]):
        checkpoints, bests = (CheckpointDirectory(copy / name) for name in ("checkpoints", "best"))
        newest, best = checkpoints.steps()[-1], bests.steps()[-1]
        good = max(filter(checkpoints.is_good, checkpoints.steps()))
        if problem:
            problems.append(problem)
            assert "damaged" not in problem and good >= 1 and min(newest, best) >= 2
        else:
            assert good == newest == best == 3
        for folder in {checkpoints.path(good), checkpoints.path(newest), bests.path(best)}:
            toy = TableToy()
            StoredCheckpoint(folder).read_into(toy.arrays())
            toy.assert_holds(after_steps(step_of(folder)))
    # Only the failed sync of a shard file is not repeated.
    assert problems if lasts else len(problems) == (kind != "full")


@LONG
@pytest.mark.parametrize(("kind", "lasts"), [("full", False), ("incremental", True)])
def test_a_warm_start_and_inference_read_all_or_stop(tmp_path, kind, lasts):
    original = make_run(tmp_path / "run", kind)
    (original / "features").mkdir()
    (original / "features" / "features.json").write_text("{}")
    (original / "child").mkdir()
    before = contents(original)

    def inherit(copy, start):
        files = ParentFiles(RunFolder(copy / "child"))
        parent = Parent(run=str(copy), named_as="", step=2, taken="", digest="", updates=2)
        start()
        try:
            files.take(parent, copy / "checkpoints" / "step-00000002")
            assert files.parent() == parent
            return StoredCheckpoint(files.checkpoint).table("users").weights(np.arange(331))
        except OSError:
            assert lasts

    for copy, weights in each_fault(original, lasts, inherit, ONLY[kind]):
        assert all((copy / name).read_bytes() == own for name, own in before.items())
        if weights is not None:
            np.testing.assert_array_equal(weights, after_steps(2)["weights/table/users"])
            assert (copy / "child" / "inherited" / "features" / "features.json").exists()


def test_a_rollback_that_cannot_read_stops_and_the_next_launch_finishes(tmp_path):
    fault = once(38, lambda toy, guard, health: health._replace(loss=np.nan))
    faults = FileFaults(tmp_path, lambda number, operation, path: fault.fired and operation == "preadv")
    with (
        faults.active(),
        pytest.raises(StorageError, match=r"state.safetensors cannot be read: Input/output"),
    ):
        run_toy(tmp_path, ranks=2, steps=50, mode="rollback", meddle=fault)
    assert faults.fired and CheckpointDirectory(tmp_path / "checkpoints").steps() == [10, 20, 30]
    resumed = run_toy(tmp_path, ranks=2, steps=50)
    assert resumed.ended is None and not [
        own for own in resumed.events if getattr(own, "status", "") == "damaged"
    ]


def test_a_run_whose_last_checkpoint_cannot_be_marked_good_does_not_finish(tmp_path):
    with FileFaults(tmp_path, lambda number, operation, path: path.endswith("step-00000020/good")).active():
        run = run_toy(tmp_path, steps=20)
    assert run.ended.exit_status == 4 and "could not be marked as good" in str(run.ended)
    assert run_toy(tmp_path, steps=20).ended is None
    assert CheckpointDirectory(tmp_path / "checkpoints").is_good(20)


def test_a_rank_whose_storage_fails_gets_its_rows_through_rank_0(tmp_path):
    run_tables(tmp_path, 10)
    (mount := tmp_path.with_name("other mount")).symlink_to(tmp_path)
    faults = FileFaults(mount, lambda number, operation, path: path.endswith(".bin"))

    def resume(comm):
        toy = TableToy(comm, ("users", "items"))
        with manager_for(mount if comm.rank else tmp_path, comm, toy) as manager:
            return load(manager, toy)

    with faults.active():
        assert on_ranks(2, resume) == [10, 10]
    assert faults.fired


def test_a_checkpoint_that_was_being_replaced_comes_back(tmp_path):
    make_run(tmp_path, "full")
    (tmp_path / "checkpoints" / "step-00000002").rename(tmp_path / "checkpoints" / ".partial-00000002.old")
    assert with_managers(tmp_path, "full", load) == [2]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loss", ["cut", "zeroed", "stale"])
def test_a_reader_whose_files_go_away_gets_an_error_and_no_wrong_rows(tmp_path, monkeypatch, kind, loss):
    monkeypatch.setattr(state_file, "_BLOCK_VALUES", 64)
    folder = make_run(tmp_path, kind) / "checkpoints" / "step-00000002"
    assert_stored(folder, after_steps(2))
    table = StoredCheckpoint(folder).table("users")
    for path in tmp_path.glob("checkpoints/*/s*"):
        if loss == "stale":
            path.unlink()
        else:
            path.write_bytes(bytes(path.stat().st_size if loss == "zeroed" else 0))
    is_stale = lambda number, operation, path: operation == "preadv" and "(deleted)" in path  # noqa: E731
    with FileFaults(tmp_path, is_stale, errno.ESTALE).active(), pytest.raises(DamagedCheckpoint):
        table.weights(np.arange(331))


def test_a_pinned_checkpoint_is_deleted_only_once_its_reader_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_file, "_allows_descriptors", lambda count: False)
    checkpoints = CheckpointDirectory(make_run(tmp_path, "incremental") / "checkpoints")
    with RunFolder(tmp_path).held():
        reader = StoredCheckpoint(checkpoints.path(2), pins=True)
        table = reader.table("users")
        checkpoints.remove_after(-1)
        assert not checkpoints.steps_and_bases()
        np.testing.assert_array_equal(table.weights(np.arange(331)), after_steps(2)["weights/table/users"])
        del reader
        checkpoints.remove_partial()
    assert not list((tmp_path / "checkpoints").iterdir())


def test_another_checkpoint_of_the_same_step_is_not_taken_for_the_one_that_was_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_file, "_allows_descriptors", lambda count: False)
    (path := tmp_path / "file").write_bytes(b"old!")
    os.utime(path, (1, 1))
    file = StoredFile([path], "the file")
    path.unlink()
    path.write_bytes(b"new!")
    with pytest.raises(DamagedCheckpoint, match="is gone"):
        file.read_into(np.empty(1, np.uint32), 0)


def test_more_files_than_the_soft_limit_allows_all_stay_readable_after_their_removal(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        files = []
        for number in range(500):
            (path := tmp_path / str(number)).write_bytes(np.uint32(number).tobytes())
            files.append(StoredFile([path], path.name))
            path.unlink()
        assert [file.take(0, 1, np.zeros(1, int)).item() for file in files] == list(range(500))
    finally:
        files.clear()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@given(st.lists(st.integers(0, 299)), st.integers(1, 9), st.integers(0, 200), st.integers(4, 2000))
def test_any_records_are_read_as_they_are_stored(tmp_path, monkeypatch, numbers, width, gap, span):
    monkeypatch.setattr(stored_file, "_GAP_BYTES", gap)
    monkeypatch.setattr(stored_file, "_SPAN_BYTES", span)
    words, numbers = np.arange(3 + 300 * width, dtype=np.uint32), np.sort(np.array(numbers, np.uint32))
    words.tofile(tmp_path / "file")
    found = StoredFile([tmp_path / "file"], "the file").take(12, width, numbers)
    np.testing.assert_array_equal(found, words[3:].reshape(-1, width)[numbers])


def test_inference_pins_its_checkpoint_and_without_a_pin_blames_no_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_file, "_allows_descriptors", lambda count: False)
    checkpoints = CheckpointDirectory(make_run(tmp_path, "sharded") / "checkpoints")
    choices, rows = [SelectedCheckpoint(checkpoints.path(step), step, "") for step in (1, 2)], np.arange(331)
    unpinned = StoredWeights(choices[0])
    with RunFolder(tmp_path).held():
        pinned = StoredWeights(choices[1])
        checkpoints.remove_after(0)
    np.testing.assert_array_equal(pinned.read_rows("users", rows), after_steps(2)["weights/table/users"])
    with pytest.raises(InputError, match=r"was removed, as a run does when it prunes"):
        unpinned.read_rows("users", rows)
