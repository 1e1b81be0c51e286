"""`evenkeel watch` and `evenkeel report`, without a browser."""

import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from benchmarks.simulated_journal import SimulatedRun
from evenkeel.launcher.commands.page import report, watch
from evenkeel.monitor.common.errors import InputError


@pytest.fixture
def run(tmp_path):
    return SimulatedRun(steps=200).write(tmp_path / "clicks").path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_watch_serves_on_loopback_writes_nothing_and_ends_on_ctrl_c(run):
    before = contents(run)
    program = (
        "import signal, typer; from evenkeel.launcher.commands.page import watch;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); typer.run(watch)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, run], **pipes) as watcher:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", watcher.stdout.readline())[0]
            view = json.load(build_opener(ProxyHandler({})).open(f"{url}view.json"))
        finally:
            watcher.send_signal(signal.SIGINT)
        assert watcher.communicate(timeout=30) == ("", "")
    assert (watcher.returncode, view["state"]) == (0, "finished")
    assert contents(run) == before


def test_watch_names_a_port_that_is_taken(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=f"port {port}: Address already in use"):
            watch(run, port=port)


@pytest.mark.parametrize("command", [watch, report])
def test_a_folder_without_a_journal_is_refused(tmp_path, command):
    with pytest.raises(InputError, match="not a run folder"):
        command(tmp_path)


def test_report_lands_in_the_working_directory_and_leaves_the_run_alone(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = contents(run)
    report(run)
    assert "Confusion matrix" in Path("clicks-report.html").read_text()
    assert contents(run) == before


@pytest.mark.parametrize(
    ("output", "message"),
    [("logs", "is a folder"), ("events.jsonl", "run's own files"), ("no/such.html", "cannot be written")],
)
def test_report_refuses_a_bad_output(run, output, message):
    with pytest.raises(InputError, match=message):
        report(run, run / output)


def test_a_report_holds_bokehjs_and_imports_none_of_its_python(run, tmp_path):
    output = tmp_path / "report.html"
    program = (
        "import sys, pathlib; from evenkeel.launcher.commands.page import report;"
        "report(*map(pathlib.Path, sys.argv[1:])); sys.exit('bokeh' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, run, output], check=True)
    assert "Bokeh Contributors" in output.read_text()
    assert "unsafe-eval" not in re.search(r'Content-Security-Policy" content="([^"]+)', output.read_text())[1]
