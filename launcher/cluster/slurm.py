"""A job as an `sbatch` script that saves before the time limit, queues again and resumes."""

import math
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from evenkeel.jobs.spec.cluster import SlurmSpec
from evenkeel.launcher.cluster.scheduler import Submission, poll_with_backoff, run_client, say_once
from evenkeel.launcher.cluster.secret_urls import hide_in_flags
from evenkeel.launcher.console.progress import Terminal
from evenkeel.launcher.console.status_text import format_summary
from evenkeel.monitor.common.errors import EXIT_BAD_INPUT, EXIT_STATUS, InputError, writing_to
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import Ended
from evenkeel.monitor.journal.reader import read_state
from evenkeel.monitor.open_run import is_complete

# Slurm may send its warning this much early.
_EARLY_SECONDS = 60
_RESERVED_OPTIONS = ("signal", "requeue", "no-requeue", "ntasks", "wait", "wrap", "array")
# With one of these, the user has chosen where the tasks go.
_LAYOUT_OPTIONS = {"ntasks-per-node", "ntasks-per-gpu", "distribution"}
# These options need no value, so 1 and 0 turn them on and off.
_SWITCHES = (
    "contiguous",
    "exclusive",
    "get-user-env",
    "hold",
    "ignore-pbs",
    "no-kill",
    "overcommit",
    "oversubscribe",
    "parsable",
    "propagate",
    "quiet",
    "reboot",
    "spread-job",
    "test-only",
    "use-min-nodes",
    "verbose",
)

_BODY = """\
newest_checkpoint() {{ ls {checkpoints} 2>/dev/null | tail -n 1; }}
before=$(newest_checkpoint)

# In the background, since a shell runs no trap while it waits for a command in the foreground.
{command} &
launcher=$!
warned=
trap 'warned=yes; kill -USR1 $launcher' USR1
trap 'kill -TERM $launcher' TERM
while kill -0 $launcher 2>/dev/null; do wait $launcher; done
wait $launcher
status=$?

# --requeue covers preemption and failed nodes, but not the time limit.
if [ -n "$warned" ] && [ $status -eq {stopped} ]; then
    if [ "$(newest_checkpoint)" != "$before" ]; then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "This allocation made no checkpoint, so the job does not queue again. Raise cluster.slurm.time."
    fi
fi
exit $status
"""


def render(submission: Submission) -> str:
    """Return the batch script. If the flags hold secrets, a comment names the variables that must hold them."""
    flags, secrets = hide_in_flags(submission.flags)
    job, folder, spec = submission.job, submission.folder, submission.job.cluster.slurm
    ranks = submission.ranks or (spec.nodes or 1) * (spec.gpus_per_node or 1)
    _check_settings(submission, ranks)
    directives: dict[str, object] = {
        "job-name": re.sub(r"[^\w.-]", "_", job.name),
        "partition": spec.partition,
        "account": spec.account,
        "time": spec.time,
        **_task_layout(spec, ranks),
        "cpus-per-task": spec.cpus_per_rank,
        "gpus-per-node": spec.gpus_per_node,
        "mem": spec.memory,
        "chdir": Path.cwd(),
        "output": _log_pattern(folder),
        "open-mode": "append",
        # Without B: the warning goes to job steps only, and never reaches this script.
        "signal": f"B:USR1@{spec.save_seconds}",
        "requeue": True,
        **{name: _as_switch(name, value) for name, value in spec.options.items()},
    }
    command = [sys.executable, "-P", "-m", "evenkeel.launcher", "run", str(submission.job_file.absolute())]
    command += ["--run-dir", str(folder.path.absolute()), "-n", str(ranks), *flags]
    if job.cluster.hosts or job.cluster.hostfile:
        command += ["--set", "cluster.hosts=[]", "--set", "cluster.hostfile=null"]
    body = _BODY.format(
        command=shlex.join(command),
        checkpoints=shlex.quote(str(folder.checkpoints.absolute())),
        stopped=EXIT_STATUS["stopped"],
    )
    header = [_format_directive(*item) for item in directives.items() if item[1] not in (None, False)]
    if secrets:
        header.append(
            f"# This needs {', '.join(secrets)} in its environment, which `evenkeel submit` sees to."
        )
    return "\n\n".join("\n".join(lines) for lines in (["#!/bin/bash", *header], spec.setup, [body]) if lines)


def submit(submission: Submission, terminal: Terminal, *, wait: bool) -> int:
    script, folder = render(submission), submission.folder
    if folder.has_writer():
        raise InputError(f"{folder.path} is in use. Stop that run, or pass another --run-dir.")
    with writing_to(folder.path):
        # Slurm makes no folder for its log, and fails without a word if there is none.
        folder.logs.mkdir(parents=True, exist_ok=True)
    before = read_state(folder).ending
    number, cluster = _queue_script(script, submission)
    log = str(submission.job.cluster.slurm.options.get("output") or folder.logs / f"slurm-{number}.log")
    print(number, flush=True)
    where = f" on the cluster {cluster}" if cluster else ""
    terminal.say(f"Submitted as Slurm job {number}{where}. Its log is {log}.")
    if others := _other_jobs(submission, number, cluster):
        terminal.say(
            f"The same run folder is used by job {', '.join(others)}, which is still in the queue. A job that starts "
            f"while another trains there fails. To withdraw this one: {shlex.join(_client('scancel', cluster, number))}"
        )
    if not wait:
        return 0
    _wait_for_job(number, cluster, terminal)
    return _report_outcome(number, cluster, folder, before, log, terminal)


def limit_seconds(time: str) -> int:
    """Slurm reads `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` and `D-H:M:S`."""
    days, dash, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _log_pattern(folder: RunFolder) -> str:
    return f"{str(folder.logs.absolute()).replace('%', '%%')}/slurm-%j.log"


def _as_switch(name: str, value: str | bool) -> str | bool:
    return value == "1" if name in _SWITCHES and value in ("0", "1") else value


def _task_layout(spec: SlurmSpec, ranks: int) -> dict[str, int]:
    """Ask for the same number of tasks on each node. Otherwise Slurm fills one node, and gives the next one task.

    If the ranks do not divide evenly, some nodes get a task more than they need, and the launcher leaves it free.
    """
    nodes = spec.nodes or (spec.gpus_per_node and math.ceil(ranks / spec.gpus_per_node))
    if "nodes" in spec.options:
        # The option overrides `spec.nodes`. For a range such as 2-4, only Slurm knows the number.
        given = str(spec.options["nodes"])
        nodes = int(given) if given.isdecimal() and int(given) <= ranks else None
    if not nodes or spec.options.keys() & _LAYOUT_OPTIONS:
        return ({"nodes": spec.nodes} if spec.nodes else {}) | {"ntasks": ranks}
    each = math.ceil(ranks / nodes)
    return {"nodes": nodes, "ntasks": nodes * each, "ntasks-per-node": each}


def _check_settings(submission: Submission, ranks: int) -> None:
    spec = submission.job.cluster.slurm
    if reserved := [name for name in spec.options if name in _RESERVED_OPTIONS]:
        raise InputError(f"cluster.slurm.options: {reserved[0]} is reserved for the batch script.")
    if spec.nodes and spec.nodes > ranks:
        raise InputError(f"cluster.slurm.nodes is {spec.nodes}, which is more than the {ranks} ranks.")
    if spec.time and 0 < limit_seconds(spec.time) <= spec.save_seconds + _EARLY_SECONDS:
        raise InputError(
            f"cluster.slurm.time {spec.time} leaves no time to train: the run stops {spec.save_seconds} s before "
            f"it, or up to {_EARLY_SECONDS} s earlier still. Raise it, or lower cluster.slurm.save_seconds."
        )


def _format_directive(name: str, value: object) -> str:
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    if not text.isprintable():
        raise InputError(f"Slurm's --{name} cannot hold {text!r}.")
    if not re.fullmatch(r"[\w@%+=:,./-]+", text):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}={text}"


def _client(program: str, cluster: str, *arguments: str) -> list[str]:
    """Return a command for the cluster that took the job, since each cluster numbers its own jobs."""
    return [program, *(["--clusters", cluster] if cluster else []), *arguments]


def _query(program: str, cluster: str, *arguments: str) -> str:
    """Return what a client prints, or nothing if this host lacks it. The job is submitted, so that is no error."""
    return run_client(_client(program, cluster, *arguments)).stdout if shutil.which(program) else ""


def _queue_script(script: str, submission: Submission) -> tuple[str, str]:
    """Return the job's id and its cluster, which is empty for the local one. Secrets go in the job's environment."""
    command, secrets = ["sbatch", "--parsable"], hide_in_flags(submission.flags)[1]
    # A site or a job may limit which variables are passed on. The variable outranks the script's own option.
    exported = os.environ.get("SBATCH_EXPORT") or submission.job.cluster.slurm.options.get("export") or "ALL"
    names = [name for name in str(exported).split(",") if name.upper() not in ("NONE", "NIL")]
    if secrets and "ALL" not in map(str.upper, names):
        command.append(f"--export={','.join([*names, *secrets])}")
    done = run_client(command, script, secrets)
    if done.returncode:
        raise InputError(f"sbatch refused the job: {done.stderr.strip()}")
    # A site's wrapper may print a banner before the line that holds the id.
    number, _, cluster = done.stdout.strip().rpartition("\n")[2].partition(";")
    return number, cluster


def _other_jobs(submission: Submission, number: str, cluster: str) -> list[str]:
    """Return the other jobs in the queue that log to this run folder, unless this job is set to wait for some."""
    if "dependency" in submission.job.cluster.slurm.options:
        return []
    listing = _query("squeue", cluster, "--noheader", "--me", "--Format", "JobID:|,StdOut:")
    jobs = (line.partition("|") for line in listing.splitlines())
    return [other for other, _, log in jobs if other != number and log == _log_pattern(submission.folder)]


def _report_outcome(
    number: str, cluster: str, folder: RunFolder, before: Ended | None, log: str, terminal: Terminal
) -> int:
    """Say how a job that has left the queue ended, and return its exit status.

    The run folder alone cannot tell. A job that is cancelled, or refused for its input, leaves an earlier ending there.
    """
    state, status = read_state(folder), _exit_status(number, cluster)
    ending = state.ending
    # A job that finds the run complete records nothing new, and exits as that run did.
    is_repeated = ending is not None and status == ending.exit_status and is_complete(state)
    if ending and (is_repeated or (ending != before and status in (None, ending.exit_status))):
        terminal.say("\n".join(format_summary(state)))
        return ending.exit_status
    if status and status in (EXIT_BAD_INPUT, *EXIT_STATUS.values()):
        terminal.say(f"Job {number} has exited with status {status}. See {log}.")
        return status
    terminal.say(f"Job {number} has ended, and recorded no result in the run folder. See {log}.")
    return EXIT_STATUS["failed"]


def _exit_status(number: str, cluster: str) -> int | None:
    """Return the script's exit status, or None if Slurm ended the job itself or has forgotten it."""
    record = _query("scontrol", cluster, "--oneliner", "show", "job", number)
    found = re.search(r"\bJobState=(?:COMPLETED|FAILED) .*?\bExitCode=(\d+):0\b", record)
    return int(found[1]) if found else None


def _wait_for_job(number: str, cluster: str, terminal: Terminal) -> None:
    """Return once the job has left the queue. A controller that is down for a while says nothing about the job."""
    command = _client("squeue", cluster, "--noheader", "--jobs", number, "--format", "%T")
    say = say_once(terminal)
    for _ in poll_with_backoff():
        done = run_client(command)
        states = [
            line for line in done.stdout.splitlines() if line.strip() and not line.startswith("CLUSTER:")
        ]
        if "Invalid job id" in done.stderr or (done.returncode == 0 and not states):
            return
        if done.returncode:
            say(f"Still waiting, but squeue failed: {done.stderr.strip()}")
