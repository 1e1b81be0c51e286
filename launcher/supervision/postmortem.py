"""Works out from a failed attempt which rank failed, how, and what may help."""

import os
import re
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from evenkeel.jobs.gpus import GpuMemoryError
from evenkeel.launcher.cluster.mpirun import LOOKUP_FAILURE
from evenkeel.launcher.cluster.processes import first_lines
from evenkeel.launcher.supervision.attempt import AttemptResult
from evenkeel.launcher.supervision.watchdog import LIMIT_OF_PHASE, Hang
from evenkeel.monitor.common.errors import EXIT_BAD_INPUT, EXIT_STATUS
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import Crashed, Ended, Heartbeat
from evenkeel.monitor.journal.heartbeats import OUTSIDE_GUARD

INTERFACE_HINT = (
    "If the hosts have several networks (docker0, veth, a VPN), name the one that joins them: "
    "--set cluster.interface=eth0. `evenkeel doctor` tests each host."
)
_OOM_HINT = (
    "Lower train.batch_size (in a new run) or spread it over more hosts, run fewer ranks a host, "
    "or ask for more memory."
)
_GPU_OOM_HINT = (
    "Spread the batch over more GPUs, lower train.batch_size (in a new run), or run no more ranks a host than it "
    "has GPUs. nvidia-smi shows whether another process holds the memory."
)
# Outside a compiled function, such as while the weights are made, the error is TensorFlow's own.
_GPU_MEMORY = re.compile(rf"{GpuMemoryError.__name__}:|by allocator GPU_\d")
_OPEN_MPI_SIGNAL = re.compile(r"process rank (\d+) with PID \d+ on node \S+ exited on signal (\d+)")
_OPEN_MPI_EXIT = re.compile(r"Process name: \[\S+,(\d+)\] Exit code: (\d+)")
_OPEN_MPI_NO_FINALIZE = re.compile(r"due to process rank (\d+) with PID \d+ on node \S+ exiting")
_MPICH_END = re.compile(r"PID \d+ RUNNING AT (\S+) = EXIT CODE: (\d+)")
_MPICH_STATUSES = re.compile(r"Exit codes:((?: \[\S+\] \d[\d,]*)+)")
_LISTED_RANKS = 4


@dataclass
class Failure:
    cause: Literal["crash", "hang"]
    ranks: list[int]
    """The ranks that failed first. The list is empty if that is not known."""
    summary: str
    details: list[str] = field(default_factory=list)
    raised: Crashed | None = None
    signal: int | None = None
    status: int | None = None
    """The exit status of the rank, if it exited by itself."""
    is_at_launch: bool = False
    """The ranks never got as far as talking to each other."""
    may_have_passed: bool = False
    """The launch failed on the way to a host that can be reached now, so another start may work."""
    evidence: list[str] = field(default_factory=list)


def diagnose_failure(result: AttemptResult, ranks: int) -> Failure:
    failure = _find_failure(result, ranks)
    if result.status is not None:
        how = f"signal {-result.status}" if result.status < 0 else f"status {result.status}"
        failure.evidence.append(f"mpirun ended with {how}.")
    failure.evidence += _describe_heartbeats(failure.ranks, result.heartbeats)
    return failure


def _find_failure(result: AttemptResult, ranks: int) -> Failure:
    if hang := result.hang:
        failure = _from_hang(hang, result.heartbeats, ranks)
        missing = "heartbeat from" if hang.is_silent else "progress on"
        who = _format_ranks(hang.ranks, {})
        failure.evidence.append(f"The launcher saw no {missing} {who} for {hang.seconds:.1f} s.")
        return failure
    own = [crash for crash in result.crashes if not crash.is_lost_peer]
    if own:
        return _from_exception(own[0], result.heartbeats)
    if death := _from_mpirun_output(" ".join(" ".join(result.mpirun_messages).split()), result.heartbeats):
        return death
    if result.crashes:
        lost = _from_exception(result.crashes[0], result.heartbeats)
        return Failure("crash", [], f"a rank was lost: {lost.summary}")
    status = result.status or 0
    if status < 0:
        return Failure("crash", [], f"mpirun was killed by {_signal_name(-status)}")
    # If a job has one rank, Open MPI exits with its status and prints nothing.
    if ranks == 1 and not result.mpirun_messages:
        return _from_exit(0, status, result.heartbeats)
    summary = f"mpirun exited with status {status} before the run had ended"
    details = first_lines(result.mpirun_messages)
    return Failure("crash", [], summary, details, is_at_launch=not result.heartbeats)


def check_oom_kill(failure: Failure, heartbeat: Heartbeat, oom_kills: int | None) -> None:
    """Blame a SIGKILL on the kernel if the host's count of OOM kills has risen since the rank's last heartbeat."""
    if failure.signal != signal.SIGKILL or oom_kills is None or heartbeat.oom_kills is None:
        return
    if oom_kills > heartbeat.oom_kills:
        who = _format_ranks(failure.ranks, {heartbeat.rank: heartbeat})
        failure.summary = f"{who} ran out of memory, and the kernel killed it"
        failure.evidence.append(
            f"The host's count of out-of-memory kills rose from {heartbeat.oom_kills} to {oom_kills}."
        )
        failure.details = [f"It held {heartbeat.memory_bytes / 1e9:,.1f} GB shortly before. {_OOM_HINT}"]


def check_transient_launch_failure(failure: Failure, result: AttemptResult) -> None:
    """Decide whether a failed launch is worth repeating. Call it once a process has been started on every host."""
    # MPICH waits for ever for a host that ssh did not reach, so its failed look-up shows as a hang.
    lookups = [line for line in result.mpirun_messages if LOOKUP_FAILURE.search(line)]
    if lookups or (failure.cause == "crash" and not failure.ranks):
        failure.may_have_passed = True
        failure.evidence.append("A process could be started on every host afterwards.")
    if lookups:
        failure.ranks, failure.details = [], first_lines(lookups)
        failure.summary = "the ranks did not start, since a host's name could not be looked up"


def ending_for_crash(crash: Crashed, folder: RunFolder) -> Ended:
    if crash.is_input_error:
        return Ended(state="failed", exit_status=EXIT_BAD_INPUT, message=crash.message)
    if crash.is_storage_error:
        return Ended(state="failed", exit_status=EXIT_STATUS["failed"], message=crash.message)
    return failed_ending(_from_exception(crash, {}).summary, folder.rank_log(crash.rank))


def failed_ending(summary: str, log: Path) -> Ended:
    return Ended(state="failed", exit_status=EXIT_STATUS["failed"], message=f"{summary}; see {log}")


def format_stacks(heartbeats: dict[int, Heartbeat]) -> str:
    return "\n".join(
        f"rank {rank} ({last.host}), step {last.step}, {last.phase}, {last.collectives} collectives:\n"
        f"{last.stack or '  no stack; its log may have one'}\n"
        for rank, last in sorted(heartbeats.items())
    )


def _from_exception(crash: Crashed, heartbeats: dict[int, Heartbeat]) -> Failure:
    who = _format_ranks([crash.rank], heartbeats)
    evidence = [f"Rank {crash.rank} reported an exception of its own, with a traceback."]
    failure = Failure("crash", [crash.rank], f"{who} raised {crash.summary}", raised=crash, evidence=evidence)
    if crash.is_out_of_memory and _GPU_MEMORY.search(crash.message):
        failure.summary, failure.details = (
            f"{who} ran out of GPU memory: {crash.summary.partition(': ')[2]}",
            [_GPU_OOM_HINT],
        )
    elif crash.is_out_of_memory:
        failure.summary, failure.details = f"{who} ran out of memory: {crash.summary}", [_OOM_HINT]
    return failure


def _from_mpirun_output(output: str, heartbeats: dict[int, Heartbeat]) -> Failure | None:
    """Find the rank that died first. mpirun reports that only in its text."""
    if found := _OPEN_MPI_SIGNAL.search(output):
        return _from_signal([int(found[1])], int(found[2]), heartbeats)
    if found := _OPEN_MPI_EXIT.search(output):
        return _from_exit(int(found[1]), int(found[2]), heartbeats)
    if found := _OPEN_MPI_NO_FINALIZE.search(output):
        return _from_exit(int(found[1]), 0, heartbeats)
    listed = _MPICH_STATUSES.search(output)
    statuses = [int(word) for word in re.findall(r"\d+", re.sub(r"\[\S+\]", "", listed[1]))] if listed else []
    if killed := [rank for rank, status in enumerate(statuses) if os.WIFSIGNALED(status)]:
        return _from_signal(killed, os.WTERMSIG(statuses[killed[0]]), heartbeats)
    # The process that this names is the first of its host, which may be one that MPICH has ended itself.
    if (found := _MPICH_END.search(output)) and int(found[2]) < signal.NSIG:
        there = sorted(rank for rank, heartbeat in heartbeats.items() if heartbeat.host == found[1])
        return _from_signal(there, int(found[2]), heartbeats) if there else None
    rank = next((rank for rank, status in enumerate(statuses) if status), None)
    return None if rank is None else _from_exit(rank, os.WEXITSTATUS(statuses[rank]), heartbeats)


def _from_signal(suspects: list[int], number: int, heartbeats: dict[int, Heartbeat]) -> Failure:
    who = ("one of " if len(suspects) > 1 else "") + _format_ranks(suspects, heartbeats)
    summary = f"{who} was killed by {_signal_name(number)}"
    evidence = [f"mpirun reported signal {number} for {_format_ranks(suspects, {})}."]
    return Failure("crash", suspects, summary, signal=number, evidence=evidence)


def _from_exit(rank: int, status: int, heartbeats: dict[int, Heartbeat]) -> Failure:
    summary = f"{_format_ranks([rank], heartbeats)} exited with status {status} before the run had ended"
    evidence = [f"The exit status of rank {rank} was {status}."]
    return Failure(
        "crash", [rank], summary, status=status, is_at_launch=rank not in heartbeats, evidence=evidence
    )


def _from_hang(hang: Hang, heartbeats: dict[int, Heartbeat], ranks: int) -> Failure:
    blamed = hang.ranks if len(hang.ranks) < ranks or ranks == 1 else []
    who = _format_ranks(blamed, heartbeats) if blamed else "all ranks"
    seconds = f"{hang.seconds:.0f} s"
    if hang.is_silent:
        summary = f"{who} sent no heartbeat for {seconds}: frozen, stuck in C code, or cut off"
        return Failure("hang", blamed, summary)
    if hang.phase == "connecting":
        who = who if blamed else "the ranks"
        summary = f"{who} did not connect in {seconds} (recovery.phase_seconds.connecting)"
        return Failure("hang", blamed, summary, [INTERFACE_HINT], is_at_launch=True)
    if hang.phase == OUTSIDE_GUARD:
        summary = f"{who} did not enter the guard in {seconds} (recovery.phase_seconds.connecting)"
        return Failure("hang", blamed, summary, ["Every rank must enter every guard."], is_at_launch=True)
    key = LIMIT_OF_PHASE.get(hang.phase, hang.phase)
    limit = "hang_seconds" if hang.phase == "training" else f"phase_seconds.{key}"
    summary = f"{who} made no progress for {seconds} while {hang.phase} (recovery.{limit})"
    stack = heartbeats[hang.ranks[0]].stack.splitlines()[-6:]
    return Failure("hang", blamed, summary, [f"rank {hang.ranks[0]} was at:", *stack] if stack else [])


def _describe_heartbeats(blamed: list[int], heartbeats: dict[int, Heartbeat]) -> list[str]:
    """Return a sentence on the last heartbeat of each of the first blamed ranks, and one on all the others."""
    if not heartbeats:
        return ["No rank had sent a heartbeat."]
    sentences = []
    for rank in blamed[:_LISTED_RANKS]:
        if last := heartbeats.get(rank):
            sentences.append(
                f"At its last heartbeat, rank {rank} was {last.phase} at step {last.step}, "
                f"and had entered {counted(last.collectives, 'collective')}."
            )
        else:
            sentences.append(f"Rank {rank} had sent no heartbeat.")
    if others := [last for rank, last in heartbeats.items() if rank not in blamed]:
        steps = _format_span([last.step for last in others])
        entered = _format_span([last.collectives for last in others])
        sentences.append(
            f"The last heartbeats of {counted(len(others), 'other rank' if blamed else 'rank')} "
            f"show step {steps}, and {entered} collectives entered."
        )
    return sentences


def _format_span(values: list[int]) -> str:
    return str(min(values)) if min(values) == max(values) else f"{min(values)} to {max(values)}"


def _format_ranks(ranks: list[int], heartbeats: dict[int, Heartbeat]) -> str:
    hosts = {rank: f" ({heartbeat.host})" for rank, heartbeat in heartbeats.items() if heartbeat.host}
    names = [f"{rank}{hosts.get(rank, '')}" for rank in ranks]
    more = f" and {len(ranks) - _LISTED_RANKS} more" if len(ranks) > _LISTED_RANKS else ""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(names[:_LISTED_RANKS])}{more}"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
