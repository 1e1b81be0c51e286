"""The stored history is only a cache of the journal."""

import json

import pytest

from benchmarks.simulated_journal import SimulatedRun
from evenkeel.monitor.page.journal_follower import HISTORY_FORMAT, JournalFollower
from support.page import start, window, write_journal


def caught_up(folder):
    follower = JournalFollower(folder)
    follower.catch_up()
    return follower


def test_a_history_stored_halfway_ends_as_one_rebuilt_from_the_journal(tmp_path):
    run_events = list(SimulatedRun(steps=9000, divergences=(4321, 8500)).events())
    folder = write_journal(tmp_path, run_events[:1000])
    caught_up(folder).save()
    write_journal(tmp_path, run_events[1000:])
    continued = caught_up(folder).history.model_dump_json()
    folder.history.unlink()
    assert continued == caught_up(folder).history.model_dump_json()


def test_events_that_the_stored_history_covers_are_not_read_again(tmp_path):
    folder = SimulatedRun().write(tmp_path)
    caught_up(folder).save()
    folder.history.write_text(folder.history.read_text().replace('"simulated"', '"from the cache"'))
    assert caught_up(folder).history.state.name == "from the cache"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: text.replace('"values":"', '"values":"AAAA', 1),
        lambda text: json.dumps(json.loads(text) | {"format": HISTORY_FORMAT + 1}),
        lambda text: json.dumps(json.loads(text) | {"offset": 10**9}),
    ],
    ids=["truncated", "bad array", "another format", "past the journal's end"],
)
def test_an_invalid_history_is_rebuilt(tmp_path, damage):
    folder = SimulatedRun(steps=100).write(tmp_path)
    caught_up(folder).save()
    folder.history.write_text(damage(folder.history.read_text().replace('"simulated"', '"stale"')))
    assert caught_up(folder).history.state.name == "simulated"


def test_a_new_run_in_the_same_folder_replaces_the_old(tmp_path):
    follower = caught_up(write_journal(tmp_path, [*start(), window(1, 5, [0.5, 0.5])]))
    follower.folder.events.write_bytes(SimulatedRun(ranks=3).write(tmp_path / "other").events.read_bytes())
    follower.catch_up()
    assert follower.history.state.name == "simulated"
    assert follower.history.loss.discarded == []


def test_a_line_counts_once_it_is_whole(tmp_path):
    follower = caught_up(write_journal(tmp_path, start()))
    line = window(1, 5, [0.5, 0.5]).model_dump_json() + "\n"
    for part, step in ((line[:40], 0), (line[40:], 5)):
        with follower.folder.events.open("a") as journal:
            journal.write(part)
        follower.catch_up()
        assert follower.history.state.step == step


def test_a_journal_can_be_read_in_slices(tmp_path):
    follower = JournalFollower(SimulatedRun(steps=50).write(tmp_path))
    shares = [follower.catch_up(seconds=-1)]
    while shares[-1] < 1:
        shares.append(follower.catch_up(seconds=-1))
    assert len(shares) == len(follower.folder.events.read_bytes().splitlines())
    assert follower.history.state.state == "finished"
