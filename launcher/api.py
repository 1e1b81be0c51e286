"""`run_job`, for notebooks and schedulers. This module imports only the standard library and the error classes.

The launcher runs in a child process. So it takes none of the caller's signals, memory or ports, and it does not fork
`mpirun` from a process that may hold TensorFlow's threads.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from codecs import getincrementaldecoder
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypedDict

from evenkeel.monitor.common.errors import Ending, InputError, RunEnded

_POLL_SECONDS = 0.2


class Summary(TypedDict):
    """A run's `summary.json`, as a dict. Later releases add keys."""

    format: int
    """The version of the summary's format."""
    name: str
    """The job's name."""
    state: Ending | Literal["running"]
    """How the run ended, or `running`."""
    status: str
    """The run's condition in a word or two, as `evenkeel status` shows it."""
    message: str
    """The reason for `status`."""
    next_steps: list[dict[str, Any]]
    """What to do next, if the run needs attention."""
    step: int
    """The step that the run has reached."""
    last_step: int | None
    """The step at which the run is planned to end, if that is known."""
    ranks: int
    """The number of ranks."""
    engine: str
    """The engine that exchanged the gradients."""
    examples_per_second: float | None
    """The training throughput of all ranks together."""
    evaluation_step: int | None
    """The step of the latest evaluation."""
    metrics: dict[str, dict[str, float | None]]
    """The latest evaluation's metrics, by validation set and then by name."""
    confusion: dict[str, dict[str, Any]]
    """The latest evaluation's confusion matrices, by validation set."""
    best: dict[str, Any] | None
    """The `step` and the `metrics` of the best model."""
    warnings: list[dict[str, str]]
    """Warnings about the quality of the model."""
    rollbacks: int
    """The number of rollbacks."""
    restarts: int
    """How often the ranks were restarted after a failure."""
    discarded_steps: int
    """The number of trained steps that recovery discarded."""
    quarantined_rows: int
    """The number of quarantined rows."""
    skipped_rows: int
    """The number of rows in skipped steps, and in files or ranges that recovery excluded."""
    learning_rate: float | None
    """The latest learning rate."""
    last_good_checkpoint_step: int | None
    """The step of the last good checkpoint."""
    weights_sha256: str | None
    """A hash of the final weights."""
    parent: dict[str, Any] | None
    """The parent run of a warm start, with its metrics."""
    gates: list[dict[str, Any]]
    """The result of each gate of the job's `accept` section."""
    data_findings: list[dict[str, str | None]]
    """What the data checks found."""
    waived_data_findings: list[dict[str, str | None]]
    """The data findings that the job waives."""
    guards: list[dict[str, Any]]
    """For a script, an entry for each `ModelGuard`."""
    rewinds: list[dict[str, Any]]
    """Each use of `--from-step` or `--exclude`."""
    incidents: list[dict[str, Any]]
    """Each incident, with its step, cause and recovery action."""


class InvalidJob(InputError):
    """The job, its data, its model's code or an argument is wrong. `evenkeel run` would exit with status 2."""

    summary: Summary | None = None
    """The run's summary if the ranks found the mistake, and None if it was found before they started."""


class RunError(RunEnded):
    """A run has not finished. `state` says how it ended, and `exit_status` is what `evenkeel run` would exit with."""

    summary: Summary | None = None
    """The run's summary. It is None only if the launcher failed or was stopped before it could end the run."""
    run_dir: Path | None = None
    """The run folder, if the launcher got as far as choosing one."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Schedulers pickle exceptions, to pass them between processes.
        return type(self), (self.state, str(self)), vars(self)


class RunDiverged(RunError):
    """No recovery action could fix a numerical fault."""


class RunFailed(RunError):
    """Ranks, hosts, the disk or the launcher failed. The same call resumes."""


class RunRejected(RunError):
    """The model or the data failed a gate of the job's `accept` section."""


class RunStopped(RunError):
    """The run was asked to stop, as by `evenkeel stop`. The same call resumes."""


_ERRORS = {"diverged": RunDiverged, "failed": RunFailed, "rejected": RunRejected, "stopped": RunStopped}


def run_job(
    job: str | os.PathLike[str] | Mapping[str, Any],
    run_dir: str | os.PathLike[str] | None = None,
    ranks: int | None = None,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    *,
    quiet: bool = False,
) -> Summary:
    """Train as `evenkeel run` does, and return the summary of the finished run.

    A second call with the same `run_dir` resumes the run. `run_dir` defaults to `runs/NAME`, and `ranks` to the job's.
    `job` is a job file, or its content as a dict, whose paths are then relative to the working directory.
    `overrides` maps keys such as `train.epochs` to values, or lists them as `KEY=VALUE`. Progress goes to
    `sys.stdout`, unless `quiet` is set.

    It raises `InvalidJob` for a mistake in the input, and a `RunError` for a run that does not finish. If the caller
    is interrupted, as by `KeyboardInterrupt`, the ranks save and stop before that exception propagates.
    """
    if not isinstance(job, str | os.PathLike | Mapping):
        raise InvalidJob(f"job must be the path of a job file or a dict, not {type(job).__name__}.")
    if not isinstance(run_dir, str | os.PathLike | None):
        raise InvalidJob(f"run_dir must be a path, not {type(run_dir).__name__}.")
    settings = _as_settings(overrides) + _as_settings(None if ranks is None else {"ranks": ranks})
    request = {"job": job, "run_dir": run_dir, "overrides": settings, "parent": os.getpid()}
    result = _call_launcher(_to_json(request, "job"), quiet)
    summary: Summary | None = result.get("summary")
    if summary and result["state"] == "finished":
        return summary
    error: InvalidJob | RunError
    if result["state"] == "invalid":
        error = InvalidJob(result["message"])
    else:
        error = _ERRORS[result["state"]](
            result["state"], result["message"], summary["step"] if summary else None
        )
        error.run_dir = Path(result["run_dir"]) if "run_dir" in result else None
    error.summary = summary
    raise error


def _as_settings(overrides: Mapping[str, Any] | Sequence[str] | None) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{key}={_to_json(value, str(key))}" for key, value in overrides.items()]
    settings = [overrides] if isinstance(overrides, str) else () if overrides is None else overrides
    if not isinstance(settings, Sequence) or not all(isinstance(own, str) for own in settings):
        raise InvalidJob("overrides must be a dict such as {'train.epochs': 2}, or a list of KEY=VALUE.")
    return list(settings)


def _to_json(value: Any, name: str) -> str:
    def convert(own: Any) -> Any:
        if isinstance(own, os.PathLike):
            return os.fspath(own)
        if isinstance(own, Mapping):
            return dict(own)
        if hasattr(own, "tolist"):
            return own.tolist()
        raise TypeError(f"a job file cannot hold a value of type {type(own).__name__}")

    try:
        return json.dumps(value, default=convert, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidJob(f"{name}: {error}.") from None


def _call_launcher(request: str, quiet: bool) -> dict[str, Any]:
    # Not as arguments, which every user of the host can read: a job may hold a webhook's secret.
    with tempfile.TemporaryFile() as sent, tempfile.TemporaryFile() as received:
        sent.write(request.encode(errors="surrogatepass"))
        sent.seek(0)
        # In a session of its own, the launcher gets Ctrl-C only once, from this process.
        with subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "evenkeel.launcher.job_process", str(received.fileno())],
            stdin=sent,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[received.fileno()],
            start_new_session=True,
        ) as launcher:
            _wait(launcher, quiet, [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
        received.seek(0)
        with suppress(ValueError):
            return dict(json.load(received))
    status = launcher.returncode
    how = f"was ended by {signal.strsignal(-status)!r}" if status < 0 else f"exited with status {status}"
    state = "stopped" if status in (-signal.SIGTERM, -signal.SIGINT) else "failed"
    return {"state": state, "message": f"The launcher {how}. The same call resumes the run."}


def _wait(launcher: subprocess.Popen[bytes], quiet: bool, stops: Sequence[signal.Signals]) -> None:
    """Show the launcher's output until it has exited. Each interruption sends the next of `stops`, and is raised."""
    assert launcher.stdout
    decoder, output = getincrementaldecoder("utf-8")("replace"), select.poll()
    output.register(launcher.stdout)
    try:
        while True:
            has_exited = launcher.poll() is not None
            if output.poll(1000 * _POLL_SECONDS):
                if not (block := os.read(launcher.stdout.fileno(), 1 << 16)):
                    break
                if not quiet:
                    # Output that cannot be shown must not stop training.
                    with suppress(OSError, ValueError):
                        print(decoder.decode(block), end="", flush=True)
            elif has_exited:
                break
        launcher.wait()
    except BaseException:
        if stops:
            launcher.send_signal(stops[0])
            _wait(launcher, quiet, stops[1:])
        raise
