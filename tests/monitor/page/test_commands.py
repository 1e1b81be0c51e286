"""`evenkeel watch` and `evenkeel report`, without a browser."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from benchmarks.simulated_journal import SimulatedRun
from evenkeel.launcher.commands.page import report, watch
from evenkeel.monitor.common.errors import InputError
from support.compatibility import RELEASED, unpacked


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


@pytest.fixture
def project(tmp_path):
    """A released run that reads a folder and a glob, beside another run and a script's data."""
    run = unpacked(RELEASED[-1], tmp_path) / "run"
    shutil.copytree(run, tmp_path / "other")
    job, identity = (
        yaml.safe_load((run / "job.yaml").read_text()),
        json.loads((run / "identity.json").read_text()),
    )
    job["data"]["train"][0]["files"] = [str(tmp_path / "logs"), str(tmp_path / "more/day-*")]
    identity["files"]["train"][0][0] = str(tmp_path / "corpus.html")
    (run / "job.yaml").write_text(yaml.safe_dump(job))
    (run / "identity.json").write_text(json.dumps(identity))
    for name in ("logs/dt=1/0.csv", "more/day-1", "corpus.html", "model.py", "run/guard-2/stages.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text("needed")
    (tmp_path / "link.html").symlink_to(run / "checkpoints/step-00000030/state.safetensors")
    (tmp_path / "loop.html").symlink_to(tmp_path / "loop.html")
    (tmp_path / "saves").symlink_to(run / "checkpoints")
    return tmp_path


def test_a_report_replaces_nothing_that_a_run_or_its_data_needs(project):
    before = contents(project)
    existing = [path for path in before if path.is_file() and path.parent != project]
    existing += [project / "corpus.html", project / "link.html"]
    new = ["run/stop", "run/excluded.json", "run/guard-3", "run/guard-2/a.html", "saves/step-00000099"]
    new += ["other/best/a.html", "logs/a.html", "logs/dt=1/a.html", "more/day-2.html", "loop.html"]
    assert len(existing) > 60
    for output in (*existing, *(project / name for name in new)):
        with pytest.raises(InputError, match="Give -o another"):
            report(project / "run", output)
    assert contents(project) == before


def test_a_report_replaces_only_pages_if_the_runs_data_is_unknown(project):
    for name in ("identity.json", ".identity.json.copy"):
        (project / "run" / name).write_text("{")
    with pytest.raises(InputError, match=r"may be the run's data.*identity.json"):
        report(project / "run", project / "more/day-1")
    report(project / "run", project / "new")


def test_a_report_may_replace_any_other_file_and_lie_in_the_run_folder(project):
    (project / "latest.report").write_text("old")
    (project / "old.html").write_text("<p>old")
    (project / "empty").touch()
    for name in ("old.html", "empty", "latest.report", "run/report.html", "more/a.html"):
        report(project / "run", project / name)
        assert "Bokeh" in (project / name).read_text()
