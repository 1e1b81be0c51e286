"""Runs an example as its user would."""

import json
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).parents[2] / "jobs" / "examples"
SEEDS = (0, 1, 2)


def run(job: Path, *settings: str, run_dir: Path | None = None) -> dict[str, Any]:
    """Train the job, and return its summary with the command's `seconds`.

    The run folder is kept only if `run_dir` is given. A clean run has no incident, so one is an error.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = run_dir or Path(scratch)
        command = [Path(sysconfig.get_path("scripts")) / "evenkeel", "run", job, "--run-dir", folder]
        started_at = time.monotonic()
        done = subprocess.run([*command, *(f"--set={s}" for s in settings)], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{job.name} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
        summary = json.loads((folder / "summary.json").read_text())
    if summary["incidents"]:
        raise SystemExit(f"{job.name} had an incident:\n{done.stdout}")
    return summary | {"seconds": time.monotonic() - started_at}


def tested(job: Path, validation: Path, test: Path, *settings: str) -> list[dict[str, float]]:
    """For each seed, the test scores of the step that did best on the validation rows."""
    sets = f"data.validation={{sets: {{validation: {json.dumps(str(validation))}, test: {json.dumps(str(test))}}}}}"
    return [run(job, sets, f"seed={seed}", *settings)["best"]["metrics"]["test"] for seed in SEEDS]
