import json
import subprocess
import sys

import pytest

from evenkeel.monitor import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal import events
from evenkeel.monitor.journal.pipe import EventReceiver
from evenkeel.monitor.journal.reader import read_state
from evenkeel.monitor.journal.writer import Journal

LAUNCHED = events.Launched(name="job", ranks=2, engine="mpi")


def write(folder, *happenings):
    journal = Journal(folder)
    for event in happenings:
        journal.publish(event)
    journal.close()


def best(step, auc):
    return events.Evaluated(step=step, metrics={"validation": {"auc": auc}}, best=True)


def test_a_run_is_failed_once_its_writer_is_dead(tmp_path):
    folder = RunFolder(tmp_path)
    with folder.held():
        write(folder, LAUNCHED)
        assert read_state(folder).state == "running"
    assert read_state(folder).state == "failed"


def test_a_second_writer_is_refused_with_the_holders_name(tmp_path):
    with RunFolder(tmp_path).held(), pytest.raises(InputError, match=r"in use by process \d+ on "):
        RunFolder(tmp_path).held().__enter__()


def test_a_torn_line_and_a_damaged_snapshot_lose_nothing_else(tmp_path):
    folder = RunFolder(tmp_path)
    write(folder, LAUNCHED, best(10, 0.7))
    with folder.events.open("a") as journal:
        journal.write('{"type": "evalu')
    write(folder, best(20, 0.8))
    folder.snapshot.write_text("{")
    assert [found.step for found in read_state(folder).bests] == [10, 20]


def test_a_rollback_retires_a_later_best_model(tmp_path):
    rollback = events.Incident(step=25, cause="divergence", action="rollback", restored_step=15, message="")
    ended = events.Ended(state="finished", exit_status=0)
    write(RunFolder(tmp_path), LAUNCHED, best(10, 0.7), best(20, 0.8), rollback, ended)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["best"]["step"], summary["rollbacks"]) == (10, 1)


def test_a_listener_that_raises_stops_neither_the_run_nor_the_others(tmp_path):
    journal, heard = Journal(RunFolder(tmp_path)), []
    journal.listeners += [lambda event: 1 / 0, heard.append]
    journal.publish(LAUNCHED)
    journal.close()
    assert heard == [LAUNCHED]


def test_a_newer_journal_is_refused(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"type": "launched", "format": 99}\n')
    with pytest.raises(InputError, match="format 99"):
        read_state(RunFolder(tmp_path))


def test_a_long_event_crosses_standard_output_whatever_else_is_printed():
    program = (
        "from evenkeel.monitor.journal import events, pipe; sender = pipe.EventSender();"
        "print('stray', end='', flush=True); sender.publish(events.Notice(message='\\u00e9+$ ' * 3000))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    receiver = EventReceiver()
    *pieces, whole = (receiver.receive(b"[1,0]<stdout>: " + line) for line in done.stdout.splitlines())
    assert set(pieces) == {None}
    assert (whole.message, done.stderr) == ("é+$ " * 3000, b"stray")
