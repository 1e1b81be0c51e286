"""The scripts of docs/examples/scripts with the real libraries, on one rank and on two."""

import difflib
import importlib.util
import json
import os
import re
import subprocess
import sys
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from support import example_scripts
from support.common import MPIRUN, ROOT, summary_of
from support.example_scripts import NAN_ROW, SCRIPTS, unguarded


class Script(NamedTuple):
    is_keras_2: bool
    good_scores: tuple[float, float]
    """An unguarded run with too high a learning rate ends outside them."""
    fits_arrays: bool = False
    is_loop: bool = False


EXPECTED = {
    "tfrs_retrieval": Script(True, (0.78, 1)),
    "tfrs_ranking": Script(True, (0, 0.45)),
    "tfrs_multitask": Script(True, (0, 0.45)),
    "deepmatch_dssm": Script(True, (0.78, 1), fits_arrays=True),
    "horovod_fit": Script(True, (0.95, 1)),
    "horovod_tape": Script(True, (0.9, 1), is_loop=True),
    "gan": Script(False, (0, 1)),
    "fine_tuning": Script(False, (0.9, 1), fits_arrays=True),
}


def count_added_lines(name):
    """Count the lines that the guard adds or changes, apart from their indentation."""
    source = (SCRIPTS / f"{name}.py").read_text()
    before, after = ([line.strip() for line in text.splitlines()] for text in (unguarded(source), source))
    return sum(line.startswith("+ ") and bool(line[2:]) for line in difflib.ndiff(before, after))


def test_the_manual_lists_every_script_with_the_lines_that_the_guard_takes():
    rows = re.findall(
        r"examples/scripts/(\w+)\.py\)[^|\n]*\| (\d+) \|", (ROOT / "docs/how-to/own-script.md").read_text()
    )
    assert {name: int(lines) for name, lines in rows} == {name: count_added_lines(name) for name in EXPECTED}
    assert {path.stem for path in SCRIPTS.glob("*.py")} == {*EXPECTED, "generated"}


class Outcome:
    def __init__(self, folder, ranks):
        for error in folder.glob("error-*.txt"):
            pytest.fail(error.read_text())
        self.run = folder / "run"
        result = json.loads((folder / "result-0.json").read_text())
        self.score, self.updates = result["score"], result["updates"]
        first, *others = (list(np.load(folder / f"weights-{rank}.npz").values()) for rank in range(ranks))
        self.weights = np.concatenate([weight.ravel() for weight in first])
        for other in others:
            np.testing.assert_array_equal(np.concatenate([weight.ravel() for weight in other]), self.weights)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Return a function that runs all cases of one Keras in one launch, since importing it takes longest."""
    if not importlib.util.find_spec("horovod"):
        pytest.skip("needs `evenkeel install-horovod`")

    @cache
    def launch(is_keras_2, ranks):
        folder = tmp_path_factory.mktemp("scripts")
        cases = ["healthy-twin", "healthy", "nan", "rate", *(["nan-twin", "rate-twin"] if ranks == 1 else [])]
        names = [name for name, script in EXPECTED.items() if script.is_keras_2 == is_keras_2]
        command = [*MPIRUN, "--bind-to", "none", "-n", str(ranks), sys.executable, example_scripts.__file__]
        variables = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1")
        variables |= {"TF_USE_LEGACY_KERAS": str(int(is_keras_2)), "OMPI_MCA_mpi_yield_when_idle": "1"}
        done = subprocess.run(
            [*command, folder, *(f"{name}:{case}" for name in names for case in cases)],
            env=os.environ | variables | {"HOROVOD_CYCLE_TIME": "0.5"},
            capture_output=True,
            text=True,
            timeout=1500,
        )
        return folder, done

    return launch


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", EXPECTED)
class TestScript:
    @pytest.fixture
    def outcome(self, launch, name, ranks):
        folder, done = launch(EXPECTED[name].is_keras_2, ranks)
        assert done.returncode == 0, done.stderr[-5000:]
        return lambda case: Outcome(folder / name / case, ranks)

    def test_healthy_weights_equal_the_unguarded_ones(self, outcome, name):
        guarded, twin = outcome("healthy"), outcome("healthy-twin")
        np.testing.assert_array_equal(guarded.weights, twin.weights)
        summary = summary_of(guarded.run)
        assert (summary["state"], summary["incidents"], guarded.updates) == ("finished", [], twin.updates)
        assert is_good(name, guarded.score)
        assert summary["metrics"] or EXPECTED[name].is_loop

    def test_a_nan_row_is_quarantined(self, outcome, name, ranks):
        if ranks == 1:
            assert np.isnan(outcome("nan-twin").weights).any()
        guarded = outcome("nan")
        summary = summary_of(guarded.run)
        incidents = summary["incidents"]
        assert {(one["cause"], one["rank"], len(one["rows"])) for one in incidents} == {
            ("data", ranks - 1, 1)
        }
        if EXPECTED[name].fits_arrays:
            assert {one["rows"][0]["line"] for one in incidents} == {NAN_ROW}
        assert (summary["state"], guarded.updates) == ("finished", outcome("healthy-twin").updates)
        assert is_good(name, guarded.score)

    def test_a_learning_rate_far_too_high_is_cut(self, outcome, name, ranks):
        if ranks == 1:
            assert not is_good(name, outcome("rate-twin").score)
        guarded = outcome("rate")
        summary = summary_of(guarded.run)
        assert {one["cause"] for one in summary["incidents"]} == {"divergence"} and summary["rollbacks"]
        # A loop goes on with its next batches.
        lost = (
            sum(one["step"] - one["restored_step"] for one in summary["incidents"])
            if EXPECTED[name].is_loop
            else 0
        )
        assert (summary["state"], guarded.updates + lost) == ("finished", outcome("healthy-twin").updates)
        assert is_good(name, guarded.score)


def is_good(name, score):
    low, high = EXPECTED[name].good_scores
    return low <= score <= high
