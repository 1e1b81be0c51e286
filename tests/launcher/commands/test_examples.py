"""The demo, the drill and the example jobs, as a user runs them."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.common import EVENKEEL, EXAMPLES, brief, evenkeel, movielens, started, summary_of, train_here
from support.processes import wait_until


def on_a_terminal(*arguments, cwd):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "150"}
    with subprocess.Popen(
        [EVENKEEL, *arguments], stdout=terminal, stderr=terminal, cwd=cwd, env=environment
    ) as run:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(screen, 1 << 16):
                shown += chunk
    os.close(screen)
    assert run.returncode == 0, shown
    return shown.decode()


@pytest.mark.long
def test_the_demo_on_a_terminal(tmp_path):
    shown = on_a_terminal("demo", cwd=tmp_path)
    summary = summary_of(tmp_path / "runs" / "demo")
    assert brief(summary) == [(130, "transient", "rollback")]
    assert summary["metrics"]["validation"]["auc"] > 0.75
    for output in (
        "Generated a click log",
        "step 130: rank 1",
        "Rolled back to checkpoint 100",
        "demo: finished",
    ):
        assert output in shown
    assert re.search(r"loss 0\.\d+ 0\.\d+ .*rate 0\.003 .* left", shown)
    assert "cuda" not in shown.lower()


def test_movielens_survives_a_nan_and_is_scraped_in_mid_run(tmp_path):
    def losses_while_running():
        with suppress(OSError):
            (target,) = json.loads((tmp_path / "targets.json").read_text())[0]["targets"]
            with urlopen(f"http://{target}/metrics") as page:
                samples = [
                    s
                    for family in text_string_to_metric_families(page.read().decode())
                    for s in family.samples
                ]
            if any(sample.name == "evenkeel_step" and 0 < sample.value < 267 for sample in samples):
                return {s.labels["rank"]: s.value for s in samples if s.name == "evenkeel_rank_loss"}
        return None

    arguments = [
        "--run-dir",
        tmp_path,
        "--inject",
        "nan-prediction@120:1",
        "--set",
        "metrics.last_scrape_seconds=0",
    ]
    environment = os.environ | {"MOVIELENS": str(movielens())}
    with started("run", EXAMPLES / "movielens.yaml", *arguments, env=environment) as launcher:
        losses = wait_until(losses_while_running)
        assert launcher.wait() == 0
    assert sorted(losses) == ["0", "1"]
    assert all(0.4 < loss < 1 for loss in losses.values())
    summary = summary_of(tmp_path)
    assert [(found["step"], found["rank"]) for found in summary["incidents"]] == [(120, 1)]
    assert summary["best"]["metrics"]["validation"]["auc"] >= 0.785


def test_the_naive_cosine_stops_with_a_diagnosis_that_replays(tmp_path):
    job = EXAMPLES / "naive_cosine.yaml"
    stopped = evenkeel("run", job, "--run-dir", tmp_path, "--set", "recovery.mode=stop", status=3).stdout
    assert re.search(r"naive_cosine.csv, line \d+, column history = \(empty\)", stopped)
    assert "1. data, stop" in evenkeel("incidents", tmp_path).stdout
    replayed = evenkeel("replay", tmp_path, 1, env=os.environ | {"MPI4PY_LIBMPI": "no-such-library"}).stdout
    assert "Reproduced: it produced NaN or infinity in predictions." in replayed
    assert "has no incident 2" in evenkeel("replay", tmp_path, 2, status=2).stderr


def test_the_naive_cosine_finishes_by_default_and_names_just_the_empty_histories(tmp_path):
    summary = train_here(EXAMPLES / "naive_cosine.yaml", tmp_path)
    log = (EXAMPLES / "naive_cosine.csv").read_text().splitlines()
    named = [row["line"] for incident in summary["incidents"] for row in incident["rows"]]
    assert sorted(named) == [number for number, line in enumerate(log, 1) if ",," in line]
    assert summary["state"] == "finished"


def test_the_drill_scores_a_natural_fault():
    (case,) = json.loads(evenkeel("drill", "--only", "zero-price", "--json").stdout)["cases"]
    assert (case["right"], case["cause"], case["steps_to_detect"], case["steps_lost"]) == (True, "data", 0, 0)
    assert abs(case["auc_difference"]) < 0.005
