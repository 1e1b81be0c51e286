"""Run folders that released versions wrote. make_run_folders.py says what each holds."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.common import brief, evenkeel, train_here
from support.compatibility import (
    RELEASED,
    RELEASED_KINDS,
    ROUNDING,
    assert_resumed_weights,
    newest_weights,
    unpacked,
)


@pytest.fixture(
    params=[*(pytest.param(release, marks=pytest.mark.long) for release in RELEASED[:-2]), *RELEASED[-2:]],
    ids=lambda release: release.name,
)
def folder(request, tmp_path):
    """Holds the run of one release. The tests of all but the two newest are marked `long`."""
    return unpacked(request.param, tmp_path)


def contains(found, stored):
    """Says whether `found` has everything in `stored`. Later versions may add keys."""
    if isinstance(stored, dict):
        return all(key in found and contains(found[key], item) for key, item in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(contains, found, stored))
    return found == pytest.approx(stored) if isinstance(stored, float) else found == stored


@pytest.mark.parametrize("snapshot", ["kept", "deleted"])
def test_it_opens(folder, snapshot):
    run = folder / "run"
    if snapshot == "deleted":
        (run / "snapshot.json").unlink()
        (run / "history.json").unlink()
    stored = json.loads((run / "summary.json").read_text())
    del stored["format"]
    found = json.loads(evenkeel("status", run, "--json").stdout)
    assert contains(found, stored), found
    assert "training has diverged" in evenkeel("incidents", run).stdout
    evenkeel("report", run, "-o", folder / "report.html")
    assert "training has diverged" in (folder / "report.html").read_text()


def test_it_resumes_to_the_weights_that_its_own_version_reached(folder):
    summary = train_here(folder / "job.yaml", folder / "run", "train.max_steps=40")
    assert brief(summary) == [(7, "transient", "rollback"), (25, "divergence", "rollback")]
    assert_resumed_weights(folder, 40)


@pytest.mark.parametrize(
    "stored", RELEASED + RELEASED_KINDS, ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_a_resume_moves_the_weights_far_beyond_the_tolerance(stored):
    before = newest_weights(stored / "run")
    after = load_file(stored / "resumed.safetensors")
    weights = [name for name in after if after[name].dtype.kind == "f"]
    assert max(np.abs(after[name] - before[name]).max(initial=0) for name in weights) > 100 * ROUNDING


def test_its_incident_replays(folder, capsys):
    from evenkeel.launcher.commands.incidents import replay

    replay(folder / "run", 2)
    assert "Reproduced: the loss jumped" in capsys.readouterr().out
