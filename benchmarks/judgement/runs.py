"""Runs a case guarded, with the detectors off and as its clean twin, and stores the summaries."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.judgement import private_api
from benchmarks.judgement.cases import draw_case, kind_of
from benchmarks.judgement.jobs import SCRIPTS, Job
from benchmarks.judgement.scoring import Outcome, Summary

EVENKEEL = Path(sysconfig.get_path("scripts")) / "evenkeel"
TIMEOUT_SECONDS = 300
# Optimised code takes longer to compile than these small models take to train.
QUICK_COMPILATION = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
)


@dataclass(frozen=True)
class Options:
    results: Path | None
    rerun: str
    keep: Path | None


def start_worker() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILATION))
    private_api.use_one_thread()


def run_case(seed: int, options: Options) -> Outcome:
    started, case = time.perf_counter(), draw_case(seed)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["EVENKEEL_CACHE"] = str(Path(scratch) / "cache")
        folder = (options.keep or Path(scratch)) / f"seed-{seed}"
        shutil.rmtree(folder, ignore_errors=True)
        summaries = _load_or_run(seed, case.job, folder / "job", ("guarded", "off"), options)
        if case.clean_twin:
            summaries |= _load_or_run(seed, case.clean_twin, folder / "clean-twin", ("clean",), options)
    seconds = time.perf_counter() - started
    return Outcome(seed, kind_of(seed), case.job.describe(), case.fault, seconds=seconds, **summaries)


def _load_or_run(
    seed: int, job: Job, folder: Path, names: tuple[str, ...], options: Options
) -> dict[str, Summary]:
    """A stored summary is reused only if its job had the very same files."""
    digest, summaries = job.write(folder), {}
    for name in names:
        path = options.results / f"{seed}-{name}.json" if options.results else None
        if path and path.exists() and options.rerun not in (name, "all"):
            stored = json.loads(path.read_text())
            if stored["job_sha256"] == digest and stored["state"] != "crashed":
                summaries[name] = stored
                continue
        # The clean twin is a yardstick, so it must not depend on the detectors either.
        recovery = {} if name == "guarded" else private_api.detectors_off()
        summaries[name] = _run(job, folder, folder.parent / name, recovery) | {"job_sha256": digest}
        if path:
            path.write_text(json.dumps(summaries[name], indent=1))
    return summaries


def _run(job: Job, folder: Path, run_dir: Path, recovery: dict[str, Any]) -> Summary:
    """An exception or a time-out counts as a lost run, and does not end the benchmark."""
    overrides = [f"recovery={json.dumps(recovery)}"]
    try:
        if job.traits.family in SCRIPTS:
            return _run_script(folder, run_dir, recovery)
        if "ranks" in job.config:
            _run_on_ranks(folder / "job.yaml", run_dir, overrides[0])
        else:
            private_api.train_in_process(folder / "job.yaml", run_dir, overrides)
        return private_api.read_summary(run_dir)
    except Exception:
        return {"state": "crashed", "message": traceback.format_exc(), "metrics": {}, "incidents": []}


def _run_script(folder: Path, run_dir: Path, recovery: dict[str, Any]) -> Summary:
    from benchmarks.judgement import script

    metrics = {}
    # `ModelGuard` exits when it cannot save the run. The summary says so too.
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(SystemExit):
        metrics["validation"] = script.train(folder, run_dir, recovery)
    return private_api.read_summary(run_dir) | {"metrics": metrics}


def _run_on_ranks(job_file: Path, run_dir: Path, override: str) -> None:
    command = [EVENKEEL, "run", job_file, "-n", "2", "--run-dir", run_dir, "--set", override]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    if not (run_dir / "summary.json").exists():
        raise RuntimeError(f"evenkeel run exited with {done.returncode} and no summary: {done.stderr}")
