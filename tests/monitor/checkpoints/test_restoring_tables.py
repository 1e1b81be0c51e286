"""Whatever was saved comes back bit for bit, with its slots: on other ranks, from increments, and after experiments."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from evenkeel.monitor.checkpoints import chain, stored_file
from evenkeel.monitor.checkpoints.directory import CheckpointDirectory
from evenkeel.monitor.checkpoints.table_save import TableSave
from evenkeel.monitor.common import storage
from evenkeel.monitor.distributed import table
from evenkeel.monitor.recovery.weight_loader import WeightLoader
from support.tables import SHAPES, TableToy, assert_stored, manager_for, save
from support.thread_ranks import on_ranks

ACTIONS = ("checkpoint", "checkpoint", "checkpoint", "best", "both", "failed", "rollback", "experiment")
LAUNCHES = st.fixed_dictionaries(
    {
        "ranks": st.integers(1, 5),
        "sharded": st.sampled_from([tuple(SHAPES), ("users",), ()]),
        "blind": st.sets(st.integers(1, 4)),
        "incremental": st.sampled_from([True, True, True, False]),
        "keep": st.integers(1, 4),
        "actions": st.lists(
            st.tuples(st.sampled_from(ACTIONS), st.sampled_from([0.02, 0.0, 0.1, 0.6]), st.integers(0, 99)),
            min_size=3,
            max_size=9,
        ),
    }
)


def launch(path, saved, bests, *, ranks, sharded, actions, **options):
    """Run the actions on the ranks, and beside each rank on whole tables that are copied to `saved` at each save."""

    def work(comm):
        toy, whole, own_saved = TableToy(comm, sharded), TableToy(), dict(saved)
        with manager_for(path, comm, toy, **options) as manager:
            loader = WeightLoader(manager, toy)

            def load(up_to):
                if found := manager.load(toy.arrays(), good_up_to=up_to):
                    toy.restore(*found[1:])
                    whole.restore(own_saved[found[0]], {})
                    return found[0]
                loader.reset()
                whole.reset()
                assert save(manager, toy, 0) is None
                own_saved[0] = whole.copy()
                return 0

            step = load(None)
            assert step == max(own_saved)
            for action, share, number in actions:
                toy.assert_holds(whole.arrays())
                step += 1
                for own in (toy, whole):
                    own.change(number, share)
                good = loader.good_steps()
                if action == "rollback":
                    step = load(good[number % len(good)])
                    assert step == good[number % len(good)]
                    own_saved = {own: arrays for own, arrays in own_saved.items() if own <= step}
                elif action == "experiment":
                    with loader.experiments():
                        for target in (good[number % len(good)], good[-1], 0, None, good[-1]):
                            loader.load_present() if target is None else loader.load_checkpoint(target)
                            toy.assert_holds(whole.arrays() if target is None else own_saved[target])
                            toy.change(number + 1, 0.2)
                elif action == "failed":
                    if manager.tracked:
                        FULL_DISK.add((path, step, number % ranks))
                        assert "No space left" in save(manager, toy, step)
                        FULL_DISK.clear()
                        comm.all_gather_object(None)
                else:
                    is_best = action != "checkpoint"
                    assert save(manager, toy, step, is_checkpoint=action != "best", is_best=is_best) is None
                    manager.note_healthy(step - number % 2, is_final=True)
                    if action != "best":
                        own_saved[step] = whole.copy()
                    if is_best:
                        bests[step] = whole.copy()
            toy.assert_holds(whole.arrays())
        return own_saved

    return on_ranks(ranks, work)[0]


FULL_DISK = set()


@pytest.fixture(autouse=True)
def fast_disk_that_can_fill(monkeypatch):
    finish = TableSave.finish

    def finish_or_fail(self):
        finish(self)
        if any((self._step, self._comm.rank) == own[1:] for own in FULL_DISK.copy()):
            self._note_problem(OSError("No space left"))

    monkeypatch.setattr(TableSave, "finish", finish_or_fail)
    monkeypatch.setattr(storage.os, "fsync", lambda descriptor: None)


def check_history(monkeypatch, launches, has_small_buffers):
    with monkeypatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setattr(chain, "MAX_INCREMENTS", 6)
        if has_small_buffers:
            patch.setattr(table, "BLOCK_VALUES", 1024)
            patch.setattr(stored_file, "_SPAN_BYTES", 512)
            patch.setattr(stored_file, "_GAP_BYTES", 64)
        path, saved, bests = Path(folder), {}, {}
        for own in launches:
            saved = launch(path, saved, bests, **own)
        checkpoints, best = CheckpointDirectory(path / "checkpoints"), CheckpointDirectory(path / "best")
        for step in checkpoints.steps_and_bases():
            assert_stored(checkpoints.find(step), saved[step])
        shutil.rmtree(path / "checkpoints")
        for step in best.steps():
            assert_stored(best.path(step), bests[step])


@settings(max_examples=12, phases=[Phase.generate])
@given(st.lists(LAUNCHES, min_size=2, max_size=3), st.booleans())
def test_any_history_of_saves_rollbacks_and_launches_restores_exactly(
    monkeypatch, launches, has_small_buffers
):
    check_history(monkeypatch, launches, has_small_buffers)


@pytest.mark.long
@settings(max_examples=60, phases=[Phase.generate])
@given(st.lists(LAUNCHES, min_size=2, max_size=4), st.booleans())
def test_many_more_histories(monkeypatch, launches, has_small_buffers):
    check_history(monkeypatch, launches, has_small_buffers)
