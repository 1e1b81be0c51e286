"""Run folders that released versions wrote. make_run_folder.py says what each holds."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.common import brief, evenkeel, train_here
from support.compatibility import RELEASED, unpacked

# Another processor rounds otherwise. Ten steps move the weights a hundred times as far.
ROUNDING = 1e-4


@pytest.fixture(params=RELEASED, ids=lambda release: release.name)
def folder(request, tmp_path):
    return unpacked(request.param, tmp_path)


def holds(found, stored):
    """Later versions may add keys."""
    if isinstance(stored, dict):
        return all(key in found and holds(found[key], item) for key, item in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == pytest.approx(stored) if isinstance(stored, float) else found == stored


@pytest.mark.parametrize("short_cuts", ["kept", "deleted"])
def test_it_opens(folder, short_cuts):
    run = folder / "run"
    for name in ("snapshot.json", "history.json") * (short_cuts == "deleted"):
        (run / name).unlink()
    stored = json.loads((run / "summary.json").read_text())
    del stored["format"]
    found = json.loads(evenkeel("status", run, "--json").stdout)
    assert holds(found, stored), found
    assert "training has diverged" in evenkeel("incidents", run).stdout
    evenkeel("report", run, "-o", folder / "report.html")
    assert "training has diverged" in (folder / "report.html").read_text()


def test_it_resumes_to_the_weights_that_its_own_version_reached(folder):
    before = load_file(folder / "run/checkpoints/step-00000030/state.safetensors")
    summary = train_here(folder / "job.yaml", folder / "run", "train.max_steps=40")
    assert (summary["state"], summary["step"]) == ("finished", 40)
    assert brief(summary) == [(7, "transient", "rollback"), (25, "divergence", "rollback")]
    found = load_file(folder / "run/checkpoints/step-00000040/state.safetensors")
    expected = load_file(folder / "resumed.safetensors")
    assert max(np.abs(expected[name] - before[name]).max() for name in expected) > 100 * ROUNDING
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=ROUNDING, err_msg=name)


def test_its_incident_replays(folder, capsys):
    from evenkeel.launcher.commands.incidents import replay

    replay(folder / "run", 2)
    assert "Reproduced: the loss jumped" in capsys.readouterr().out
