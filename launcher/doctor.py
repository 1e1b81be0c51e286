"""The checks of `evenkeel doctor`. Each that fails says what to do."""

import sys
from collections.abc import Iterator
from pathlib import Path

from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.host.consistency import SAME_SOFTWARE, diff_fingerprints
from evenkeel.jobs.host.doctor import LIBRARY_FIX, Finding
from evenkeel.jobs.host.probe import HostInfo, nearest_existing_folder
from evenkeel.jobs.host.software import MISSING, versions
from evenkeel.jobs.spec.cluster import ClusterSpec
from evenkeel.jobs.spec.job import Job
from evenkeel.launcher.cluster.cluster import Cluster, Unreachable
from evenkeel.launcher.cluster.processes import first_lines, run_with_timeout
from evenkeel.launcher.supervision.host_pool import MAX_PROBE_SECONDS
from evenkeel.launcher.supervision.postmortem import INTERFACE_HINT
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import format_bytes
from evenkeel.monitor.common.settings import PhaseSeconds, Section
from evenkeel.monitor.journal.pipe import parse_replies

_MIN_FREE_BYTES = 10**9


class DoctorSpec(Section):
    """The settings that `--set` takes without a job file."""

    cluster: ClusterSpec = ClusterSpec()


def run_checks(spec: ClusterSpec, ranks: int | None, job: Job | None, run_folder: Path) -> Iterator[Finding]:
    """Yield the result of each check, and stop after a failure that would only repeat itself."""
    yield _check_software()
    try:
        cluster = Cluster.find(spec, ranks)
    except InputError as error:
        yield Finding("mpirun", str(error), "Fix that, and try again.")
        return
    library = f", with {cluster.mpi.library}" if cluster.mpi.library else ""
    yield Finding("mpirun", f"{cluster.mpi} at {cluster.mpi.mpirun}{library}")
    limits = job.recovery.phase_seconds if job else PhaseSeconds()
    cache = Cache(job.data.cache if job else None).folder
    for check in (
        _check_hosts(cluster, cache, run_folder.absolute(), min(limits.connecting, MAX_PROBE_SECONDS)),
        _check_mpi(cluster, limits.connecting),
        _check_data(cluster, job, limits.preparing),
    ):
        findings = list(check)
        yield from findings
        if any(finding.fix and finding.is_blocking for finding in findings):
            return


def _check_software() -> Finding:
    found = versions()
    missing = [name for name, version in found.items() if version == MISSING]
    listed = ", ".join(f"{name} {version}" for name, version in found.items())
    return Finding("software", listed, f"Install {' and '.join(missing)} with pip." if missing else None)


def _check_hosts(cluster: Cluster, cache: Path, run_folder: Path, seconds: float) -> Iterator[Finding]:
    names = [host.name for host in cluster.placement.hosts] or ["localhost"]
    shared = str(nearest_existing_folder(run_folder))
    for name, answer in cluster.probe(names, [str(cache), shared], seconds).items():
        if isinstance(answer, Unreachable):
            fix = (
                f"`{cluster.spec.ssh or 'ssh'} {name} {sys.executable} -V` must work without a password or a "
                f"question, and {cluster.mpi.mpirun} must be there too. If both hold, set cluster.interface."
            )
            problem = "\n".join(["no process can be started there:", *answer.reasons])
            yield Finding(f"host {name}", problem, fix)
        elif changes := diff_fingerprints(versions(), answer.versions):
            yield Finding(f"host {name}", f"has {'; '.join(changes)}", SAME_SOFTWARE)
        elif name == names[0] and shared not in answer.existing:
            fix = "Launch from one of the hosts, or choose a --run-dir that the first host shares."
            yield Finding(f"host {name}", f"would run rank 0, but cannot see {shared}", fix)
        else:
            yield Finding(f"host {name}", "answers, with the same software")
            yield _check_disk(name, answer, "the data cache", str(cache), "set data.cache")
            if name == names[0]:
                yield _check_disk(name, answer, "the run folder", shared, "pass another --run-dir")


def _check_disk(host: str, answer: HostInfo, use: str, path: str, alternative: str) -> Finding:
    free = answer.free_bytes[path]
    fix = f"Free some space under {path}, or {alternative}." if free < _MIN_FREE_BYTES else None
    return Finding(f"disk of {host}", f"{format_bytes(free)} free for {use}", fix, is_blocking=False)


def _check_mpi(cluster: Cluster, seconds: float) -> Iterator[Finding]:
    findings, failure = _run_on_ranks(cluster, [], seconds)
    yield from findings
    if failure and not any(finding.fix for finding in findings):
        yield Finding("ranks", failure, INTERFACE_HINT if cluster.placement.remote_hosts else LIBRARY_FIX)


def _check_data(cluster: Cluster, job: Job | None, seconds: float) -> Iterator[Finding]:
    if job is None:
        return
    text = job.model_dump_json(exclude={"alerts", "metrics", "cluster"}, exclude_none=True)
    findings, failure = _run_on_ranks(cluster, [text], seconds)
    yield from findings
    if failure and not findings:
        yield Finding("data", failure, "Run `evenkeel check` on that host.")


def _run_on_ranks(cluster: Cluster, arguments: list[str], seconds: float) -> tuple[list[Finding], str | None]:
    program = [sys.executable, "-P", "-m", "evenkeel.jobs.host.doctor", *arguments]
    status, output = run_with_timeout(cluster.command(program), seconds)
    how = f"no end in {seconds:g} s" if status is None else f"mpirun exited with status {status}"
    errors = [line for line in output.splitlines() if "Error: " in line]
    failure = "\n".join([how, *first_lines(errors[:1] or output.splitlines())])
    findings = dict.fromkeys(Finding(*reply) for reply in parse_replies(output))
    return list(findings), None if status == 0 else failure
