"""A file in a newer format is either refused and left unchanged, or rebuilt from the journal."""

import json
import re

import pytest

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.retrieval.stored import StoredCatalogue
from evenkeel.monitor.checkpoints.format import _checksum_of, read_manifest
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.journal.events import JOURNAL_FORMAT
from evenkeel.monitor.journal.reader import SNAPSHOT_FORMAT
from evenkeel.monitor.page.journal_follower import HISTORY_FORMAT
from support.common import ROOT, evenkeel, train_here
from support.compatibility import RELEASED, unpacked

RESUME = ("run", "job.yaml", "--run-dir", "run", "--set", "train.max_steps=40")
REFUSAL = r"(?i)reads formats up to \d+[.;] upgrade Evenkeel"


@pytest.fixture
def folder(tmp_path):
    return unpacked(RELEASED[-1], tmp_path)


def make_newer(path):
    text = path.read_text()
    if path.suffix == ".yaml":
        text = "format: 99\nfrom_the_future: 1\n" + re.sub(r"(?m)^format: .*\n", "", text)
    elif path.name == "manifest.json":
        manifest = json.loads(text) | {"format": 99}
        del manifest["checksum"]
        text = json.dumps(manifest | {"checksum": _checksum_of(manifest)})
    else:
        text, count = re.subn(r'"format": ?\d+', '"format":99,"from_the_future":1', text, count=1)
        assert count
    path.write_text(text)
    return text


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("job.yaml", RESUME),
        ("run/identity.json", RESUME),
        ("run/recovery.json", RESUME),
        ("run/events.jsonl", RESUME),
        ("run/events.jsonl", ("status", "run")),
        ("run/events.jsonl", ("incidents", "run")),
        ("run/events.jsonl", ("report", "run")),
        ("run/incidents/0001/incident.json", ("replay", "run", "1")),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_a_command_refuses_it(folder, name, command):
    if name == "run/events.jsonl":
        # A reader takes these in place of the journal's start, so their versions rise with the journal's.
        make_newer(folder / "run/snapshot.json")
        make_newer(folder / "run/history.json")
    text = make_newer(folder / name)
    stderr = evenkeel(*command, status=2, cwd=folder).stderr
    assert re.search(REFUSAL, stderr) and name in stderr and "Traceback" not in stderr
    assert (folder / name).read_text() == text


@pytest.mark.parametrize("name", ["excluded.json", "inherited/parent.json"])
def test_a_resume_refuses_a_record_that_only_some_runs_have(folder, name):
    (folder / "run" / name).parent.mkdir(exist_ok=True)
    (folder / "run" / name).write_text('{"format": 99}')
    stderr = evenkeel(*RESUME, status=2, cwd=folder).stderr
    assert re.search(REFUSAL, stderr) and name in stderr and "Traceback" not in stderr


def test_a_newer_catalogue_is_refused(tmp_path):
    (tmp_path / "catalogue.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match=REFUSAL):
        StoredCatalogue.find(tmp_path)


@pytest.mark.parametrize("name", ["checkpoints/step-00000030/manifest.json", "injected.json"])
def test_a_rank_refuses_it(folder, name):
    text = make_newer(folder / "run" / name)
    with pytest.raises(InputError, match=REFUSAL):
        train_here(folder / "job.yaml", folder / "run", "train.max_steps=40", inject=["nan-gradient@35"])
    assert (folder / "run" / name).read_text() == text


def test_a_replay_refuses_a_newer_stored_job(folder):
    from evenkeel.launcher.commands.incidents import replay

    make_newer(folder / "run/job.yaml")
    with pytest.raises(InputError, match=REFUSAL):
        replay(folder / "run", 1)


def test_the_readers_of_a_model_refuse_it(folder):
    features, best = folder / "run/features/features.json", folder / "run/best/step-00000015"
    make_newer(features)
    make_newer(best / "manifest.json")
    with pytest.raises(InputError, match=REFUSAL):
        StoredFeatures(features.parent)
    with pytest.raises(InputError, match=REFUSAL):
        read_manifest(best)


def test_files_derived_from_the_journal_are_rebuilt(folder):
    before = evenkeel("status", "run", "--json", cwd=folder).stdout
    for name in ("snapshot.json", "history.json", "summary.json"):
        path = folder / "run" / name
        path.write_text(make_newer(path).replace("released", "misread"))
    assert evenkeel("status", "run", "--json", cwd=folder).stdout == before
    evenkeel("report", "run", cwd=folder)
    assert "misread" not in (folder / "run-report.html").read_text()


def test_the_snapshot_and_the_history_rise_with_the_journal():
    """An older reader that accepted either would skip the line of the journal that makes it refuse."""
    assert min(SNAPSHOT_FORMAT, HISTORY_FORMAT) >= JOURNAL_FORMAT


def test_a_resume_marks_a_released_run_with_the_present_versions(tmp_path):
    folder = unpacked(RELEASED[0], tmp_path)
    train_here(folder / "job.yaml", folder / "run", "train.max_steps=40")
    lines = map(json.loads, (folder / "run/events.jsonl").read_text().splitlines())
    versions = [event["format"] for event in lines if event["type"] == "launched"]
    assert (versions[0], versions[-1]) == (1, JOURNAL_FORMAT)
    for name, version in {"snapshot.json": SNAPSHOT_FORMAT, "history.json": HISTORY_FORMAT}.items():
        assert json.loads((folder / "run" / name).read_text())["format"] == version


def test_the_manual_lists_every_format_with_its_version():
    manual = (ROOT / "docs/reference/formats.md").read_text()
    sources = [path for part in ("launcher", "jobs", "monitor") for path in (ROOT / part).rglob("*.py")]
    formats = [
        found for path in sources for found in re.findall(r"(?m)^(\w+_FORMAT) = (\d+)$", path.read_text())
    ]
    assert sorted(re.findall(r"`(\w+_FORMAT)` \| (\d+) \|", manual)) == sorted(formats)
