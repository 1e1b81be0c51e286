"""The only file of this benchmark that imports Evenkeel's private modules."""

import io
from pathlib import Path
from typing import Any

from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.process import use_threads
from evenkeel.launcher.console.progress import Terminal
from evenkeel.launcher.launch import prepare
from evenkeel.launcher.runs.open import JobRunOpener
from evenkeel.launcher.runs.plan import RewindOptions, plan_run
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import DetectorSettings, RecoverySettings
from evenkeel.monitor.distributed.communicator import SingleProcess
from evenkeel.monitor.journal.reader import read_state


def use_one_thread() -> None:
    """Call this before TensorFlow is imported."""
    use_threads(1)


def detectors_off() -> dict[str, Any]:
    """Return the `recovery` section with which only a value that is not finite raises an alarm."""
    recovery: dict[str, Any] = {"detectors": dict.fromkeys(DetectorSettings.model_fields, "off")}
    if "spot_check_steps" in RecoverySettings.model_fields:
        recovery["spot_check_steps"] = 0
    return recovery


def train_in_process(job_file: Path, run_dir: Path, overrides: list[str]) -> None:
    """Train on one rank in this process, with everything but MPI and the supervisor."""
    from evenkeel.jobs.training.main import train

    job, folder, terminal = load_job(job_file, overrides), RunFolder(run_dir), Terminal(io.StringIO())
    plan = plan_run(job, folder, RewindOptions(None, ()))
    data = prepare(job, [], terminal, plan)
    with JobRunOpener(job, data, folder, terminal, plan).open() as journal:
        journal.publish(train(job, data, folder, comm=SingleProcess(), publish=journal.publish))


def read_summary(run_dir: Path) -> dict[str, Any]:
    return read_state(RunFolder(run_dir)).summary()
