"""How a run ends when its script exits outside any guard: without having entered one, or after training."""

from collections.abc import Sequence

from evenkeel.launcher.supervision.attempt import AttemptResult
from evenkeel.launcher.supervision.postmortem import Failure
from evenkeel.monitor.common.errors import EXIT_STATUS
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import Ended

UNGUARDED = "the script ran unguarded"
UNGUARDED_NOTICE = "The script ran unguarded: it entered no ModelGuard, so no step was checked."

_MAX_ERROR_CHARACTERS = 300
_SHELL_SIGNAL_BASE = 128


def ending_for_failed_script(failure: Failure, result: AttemptResult, folder: RunFolder) -> Ended:
    """Name the rank, its exit status and its error. A script with no guard passes its own status on."""
    rank = failure.ranks[0]
    if failure.signal:
        summary, status = failure.summary, _SHELL_SIGNAL_BASE + failure.signal
    elif failure.status:
        summary, status = f"the script exited with status {failure.status} on rank {rank}", failure.status
        if error := _find_error(result.error_lines.get(rank, ())):
            summary += f": {error[:_MAX_ERROR_CHARACTERS]}"
    else:
        summary, status = f"rank {rank} started MPI and exited without finalizing it", EXIT_STATUS["failed"]
    if result.ending:
        summary, status = f"after training, {summary}", EXIT_STATUS["failed"]
    log = folder.rank_log(rank)
    return Ended(
        state="failed",
        exit_status=status,
        message=f"{summary}; see {log}" if log.exists() else summary,
        is_script_status=not result.ending,
    )


def _find_error(lines: Sequence[str]) -> str:
    """Return the exception of the last Python traceback, or else the last line."""
    lines = [line for line in lines if line.strip()]
    frames = [number for number, line in enumerate(lines) if line.startswith('  File "')]
    after = lines[frames[-1] :] if frames else lines[-1:]
    return next((line for line in after if not line.startswith(" ")), "")
