"""The checks of `evenkeel doctor`. Each that fails says what to do."""

import sys
from collections.abc import Iterator
from pathlib import Path

from evenkeel.jobs.data.cache.store import Cache
from evenkeel.jobs.host.consistency import SAME_SOFTWARE, differences
from evenkeel.jobs.host.findings import Finding, findings_in
from evenkeel.jobs.host.memory import gigabytes
from evenkeel.jobs.host.software import MISSING, versions
from evenkeel.jobs.host.survey import Survey
from evenkeel.jobs.spec.cluster import ClusterSpec
from evenkeel.jobs.spec.job import Job
from evenkeel.launcher.cluster.cluster import Cluster, Unreachable
from evenkeel.launcher.cluster.processes import gist, run_briefly
from evenkeel.launcher.supervision.postmortem import INTERFACE_HINT
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.settings import PhaseSeconds

_LEAST_FREE_BYTES = 10**9
_LONGEST_PROBE_SECONDS = 30.0
_LIBRARY_CURE = "Point MPI4PY_LIBMPI at the library of this mpirun, or leave cluster.mpirun out."


def examine(spec: ClusterSpec, ranks: int | None, job: Job | None, run_folder: Path) -> Iterator[Finding]:
    """Ends early where a failure would only repeat itself in later checks."""
    yield _software()
    try:
        cluster = Cluster.find(spec, ranks)
    except InputError as error:
        yield Finding("mpirun", str(error), "Mend that, and try again.")
        return
    library = f", with {cluster.mpi.library}" if cluster.mpi.library else ""
    yield Finding("mpirun", f"{cluster.mpi} at {cluster.mpi.mpirun}{library}")
    limits = job.recovery.phase_seconds if job else PhaseSeconds()
    cache = Cache(job.data.cache if job else None).folder
    for check in (
        _hosts(cluster, cache, run_folder.absolute(), min(limits.connecting, _LONGEST_PROBE_SECONDS)),
        _messages(cluster, limits.connecting),
        _data(cluster, job, limits.preparing),
    ):
        findings = list(check)
        yield from findings
        if any(finding.cure and not finding.subject.startswith("disk") for finding in findings):
            return


def _software() -> Finding:
    found = versions()
    missing = [name for name, version in found.items() if version == MISSING]
    listed = ", ".join(f"{name} {version}" for name, version in found.items())
    return Finding("software", listed, f"Install {' and '.join(missing)} with pip." if missing else None)


def _hosts(cluster: Cluster, cache: Path, run_folder: Path, seconds: float) -> Iterator[Finding]:
    names = [host.name for host in cluster.placement.hosts] or ["localhost"]
    shared = str(next(folder for folder in (run_folder, *run_folder.parents) if folder.exists()))
    for name, answer in cluster.probe(names, [str(cache), shared], seconds).items():
        if isinstance(answer, Unreachable):
            cure = (
                f"`{cluster.spec.ssh or 'ssh'} {name} {sys.executable} -V` must work without a password or a "
                f"question, and {cluster.mpi.mpirun} must be there too. If both hold, set cluster.interface."
            )
            yield Finding(
                f"host {name}", "\n".join(["no process can be started there:", *answer.reasons]), cure
            )
        elif changes := differences(versions(), answer.versions):
            yield Finding(f"host {name}", f"has {'; '.join(changes)}", SAME_SOFTWARE)
        elif name == names[0] and shared not in answer.existing:
            cure = "Launch from one of the hosts, or choose a --run-dir that the first host shares."
            yield Finding(f"host {name}", f"would run rank 0, but cannot see {shared}", cure)
        else:
            yield Finding(f"host {name}", "answers, with the same software")
            yield _disk(name, answer, "the data cache", str(cache), "set data.cache")
            if name == names[0]:
                yield _disk(name, answer, "the run folder", shared, "pass another --run-dir")


def _disk(host: str, answer: Survey, use: str, path: str, way_out: str) -> Finding:
    free = answer.free_bytes[path]
    cure = f"Free some space under {path}, or {way_out}." if free < _LEAST_FREE_BYTES else None
    return Finding(f"disk of {host}", f"{gigabytes(free)} free for {use}", cure)


def _messages(cluster: Cluster, seconds: float) -> Iterator[Finding]:
    findings, trouble = _checkup(cluster, [], seconds)
    if any(finding.subject == "allreduce" for finding in findings):
        yield Finding("mpi4py", "matches this mpirun")
    yield from findings
    if trouble and not any(finding.cure for finding in findings):
        is_network = cluster.placement.remote_hosts and "libmpi" not in trouble
        yield Finding("ranks", trouble, INTERFACE_HINT if is_network else _LIBRARY_CURE)


def _data(cluster: Cluster, job: Job | None, seconds: float) -> Iterator[Finding]:
    if job is None:
        return
    text = job.model_dump_json(exclude={"alerts", "metrics", "cluster"}, exclude_none=True)
    findings, trouble = _checkup(cluster, [text], seconds)
    yield from findings
    if trouble and not findings:
        yield Finding("data", trouble, "Run `evenkeel check` on that host.")


def _checkup(cluster: Cluster, arguments: list[str], seconds: float) -> tuple[list[Finding], str | None]:
    program = [sys.executable, "-P", "-m", "evenkeel.jobs.host.doctor", *arguments]
    status, said = run_briefly(cluster.command(program), seconds)
    how = f"no end in {seconds:g} s" if status is None else f"mpirun exited with status {status}"
    errors = [line for line in said.splitlines() if "Error: " in line]
    return findings_in(said), None if status == 0 else "\n".join(
        [how, *gist(errors[:1] or said.splitlines())]
    )
