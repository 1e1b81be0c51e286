"""From the evidence of a shift that broke off to who failed, how, and what may help."""

import os
import re
import signal
from dataclasses import dataclass, field
from typing import Literal

from evenkeel.launcher.cluster.processes import gist
from evenkeel.launcher.supervision.attempt import Outcome
from evenkeel.launcher.supervision.watchdog import Hang
from evenkeel.monitor.common.errors import EXIT_BAD_INPUT, EXIT_STATUS
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import Crashed, Ended, Heartbeat

INTERFACE_HINT = (
    "If the hosts have several networks (docker0, veth, a VPN), name the one that joins them: "
    "--set cluster.interface=eth0. `evenkeel doctor` tests each host."
)
_MEMORY_ADVICE = (
    "Lower train.batch_size (in a new run) or spread it over more hosts, run fewer ranks a host, "
    "or ask for more memory."
)
_OPEN_MPI_SIGNAL = re.compile(r"process rank (\d+) with PID \d+ on node \S+ exited on signal (\d+)")
_OPEN_MPI_EXIT = re.compile(r"Process name: \[\S+,(\d+)\] Exit code: (\d+)")
_OPEN_MPI_DESERTER = re.compile(r"due to process rank (\d+) with PID \d+ on node \S+ exiting")
_MPICH_END = re.compile(r"PID \d+ RUNNING AT (\S+) = EXIT CODE: (\d+)")
_MPICH_STATUSES = re.compile(r"Exit codes:((?: \[\S+\] \d[\d,]*)+)")
_NAMED_RANKS = 4


@dataclass
class Failure:
    cause: Literal["crash", "hang"]
    ranks: list[int]
    """Those to blame. Empty if that is not known."""
    what: str
    details: list[str] = field(default_factory=list)
    raised: Crashed | None = None
    signal: int | None = None
    is_at_launch: bool = False
    """The ranks never got as far as talking to each other."""


def examine(outcome: Outcome, ranks: int) -> Failure:
    if outcome.hang:
        return _hung(outcome.hang, outcome.beats, ranks)
    own = [crash for crash in outcome.crashes if not crash.is_lost_peer]
    if own:
        return _raised(own[0], outcome.beats)
    if death := _death(" ".join(" ".join(outcome.complaints).split()), outcome.beats):
        return death
    if outcome.crashes:
        lost = _raised(outcome.crashes[0], outcome.beats)
        return Failure("crash", [], f"a rank was lost: {lost.what}")
    status = outcome.status or 0
    if status < 0:
        return Failure("crash", [], f"mpirun was killed by {_signal_name(-status)}")
    # Of a job's only rank, Open MPI gives the status and says nothing.
    if ranks == 1 and outcome.beats and not outcome.complaints:
        return _exited(0, status, outcome.beats)
    what = f"mpirun exited with status {status} before the run had ended"
    return Failure("crash", [], what, gist(outcome.complaints), is_at_launch=not outcome.beats)


def note_oom_kill(failure: Failure, beat: Heartbeat, oom_kills: int | None) -> None:
    """A SIGKILL came from the kernel if the host's count has risen since the rank's last beat."""
    if failure.signal != signal.SIGKILL or oom_kills is None or beat.oom_kills is None:
        return
    if oom_kills > beat.oom_kills:
        failure.what = (
            f"{_named(failure.ranks, {beat.rank: beat})} ran out of memory, and the kernel killed it"
        )
        failure.details = [f"It held {beat.memory_bytes / 1e9:,.1f} GB shortly before. {_MEMORY_ADVICE}"]


def ending_after(crash: Crashed, folder: RunFolder) -> Ended:
    if crash.is_input_error:
        return Ended(state="failed", exit_status=EXIT_BAD_INPUT, message=crash.message)
    message = f"{_raised(crash, {}).what}; see {folder.rank_log(crash.rank)}"
    return Ended(state="failed", exit_status=EXIT_STATUS["failed"], message=message)


def _raised(crash: Crashed, beats: dict[int, Heartbeat]) -> Failure:
    who = _named([crash.rank], beats)
    if crash.is_out_of_memory:
        return Failure(
            "crash", [crash.rank], f"{who} ran out of memory: {crash.summary}", [_MEMORY_ADVICE], crash
        )
    return Failure("crash", [crash.rank], f"{who} raised {crash.summary}", raised=crash)


def _death(said: str, beats: dict[int, Heartbeat]) -> Failure | None:
    """Which rank went first, by what mpirun said."""
    if found := _OPEN_MPI_SIGNAL.search(said):
        return _killed([int(found[1])], int(found[2]), beats)
    if found := _OPEN_MPI_EXIT.search(said):
        return _exited(int(found[1]), int(found[2]), beats)
    if found := _OPEN_MPI_DESERTER.search(said):
        return _exited(int(found[1]), 0, beats)
    listed = _MPICH_STATUSES.search(said)
    statuses = [int(word) for word in re.findall(r"\d+", re.sub(r"\[\S+\]", "", listed[1]))] if listed else []
    if killed := [rank for rank, status in enumerate(statuses) if os.WIFSIGNALED(status)]:
        return _killed(killed, os.WTERMSIG(statuses[killed[0]]), beats)
    # The process that this names is the first of its host, which may be one that MPICH has ended itself.
    if (found := _MPICH_END.search(said)) and int(found[2]) < signal.NSIG:
        there = sorted(rank for rank, beat in beats.items() if beat.host == found[1])
        return _killed(there, int(found[2]), beats) if there else None
    rank = next((rank for rank, status in enumerate(statuses) if status), None)
    return None if rank is None else _exited(rank, os.WEXITSTATUS(statuses[rank]), beats)


def _killed(suspects: list[int], number: int, beats: dict[int, Heartbeat]) -> Failure:
    who = "one of " * (len(suspects) > 1) + _named(suspects, beats)
    return Failure("crash", suspects, f"{who} was killed by {_signal_name(number)}", signal=number)


def _exited(rank: int, status: int, beats: dict[int, Heartbeat]) -> Failure:
    what = f"{_named([rank], beats)} exited with status {status} before the run had ended"
    return Failure("crash", [rank], what, is_at_launch=rank not in beats)


def _hung(hang: Hang, beats: dict[int, Heartbeat], ranks: int) -> Failure:
    blamed = hang.ranks if len(hang.ranks) < ranks or ranks == 1 else []
    who = _named(blamed, beats) if blamed else "all ranks"
    seconds = f"{hang.seconds:.0f} s"
    if hang.is_silent:
        what = f"{who} gave no sign of life for {seconds}: frozen, stuck in C code, or cut off"
        return Failure("hang", blamed, what)
    if hang.phase == "connecting":
        who = who if blamed else "the ranks"
        what = f"{who} did not connect in {seconds} (recovery.phase_seconds.connecting)"
        return Failure("hang", blamed, what, [INTERFACE_HINT], is_at_launch=True)
    limit = "hang_seconds" if hang.phase == "training" else f"phase_seconds.{hang.phase}"
    what = f"{who} made no progress for {seconds} while {hang.phase} (recovery.{limit})"
    stack = beats[hang.ranks[0]].stack.splitlines()[-6:]
    return Failure("hang", blamed, what, [f"rank {hang.ranks[0]} was at:", *stack] if stack else [])


def _named(ranks: list[int], beats: dict[int, Heartbeat]) -> str:
    names = [
        f"{rank} ({beats[rank].host})" if rank in beats and beats[rank].host else str(rank) for rank in ranks
    ]
    more = f" and {len(ranks) - _NAMED_RANKS} more" * (len(ranks) > _NAMED_RANKS)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(names[:_NAMED_RANKS])}{more}"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
