"""Launches and supervises runs, without importing TensorFlow or MPI. Only the names in `__all__` are public."""

from evenkeel.launcher.api import (
    InvalidJob,
    RunDiverged,
    RunError,
    RunFailed,
    RunRejected,
    RunStopped,
    Summary,
    run_job,
)

__all__ = [
    "InvalidJob",
    "RunDiverged",
    "RunError",
    "RunFailed",
    "RunRejected",
    "RunStopped",
    "Summary",
    "run_job",
]
