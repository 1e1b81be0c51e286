"""A real Slurm on hosts made of namespaces. Each node declares eight cores and two GPUs, which are dummy devices."""

import os
import stat
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.processes import program, running, wait_until

_SLURM_CONF = """\
ClusterName=test
SlurmctldHost={first}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
TmpFS={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName={nodes} CPUs=8 RealMemory=8000 Gres=gpu:2 State=UNKNOWN
PartitionName=short Nodes={nodes} Default=YES MaxTime=60 State=UP
"""


@contextmanager
def slurm_on(hosts):
    """The first host has the controller too. Yields what to put before a command that uses it."""
    first, folder = hosts.names[0], hosts.folder
    for name in ("state", *(f"spool-{node}" for node in hosts.names)):
        (folder / name).mkdir()
    conf = _SLURM_CONF.format(first=first, nodes=",".join(hosts.names), folder=folder)
    (folder / "slurm.conf").write_text(conf)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    for number, device in enumerate(("/dev/null", "/dev/zero")):
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o600, Path(device).stat().st_rdev)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = [program("munged"), "-F", "--force", *(f"--{o}={folder}/munge.{e}" for o, e in files.items())]
    on = {node: [*hosts.on(node), "env", f"SLURM_CONF={folder}/slurm.conf"] for node in hosts.names}
    daemons = [[*on[first], *munged], [*on[first], program("slurmctld"), "-D"]]
    daemons += [[*on[node], program("slurmd"), "-D"] for node in hosts.names]
    with ExitStack() as stack:
        for daemon in daemons:
            stack.enter_context(running(daemon, stdout=subprocess.DEVNULL))
            wait_until((folder / "munge.socket").exists)
        stack.callback(_cancel_all, on[first])
        wait_until(lambda: slurm(on[first], "sinfo", "-hN", "-o", "%T").split() == ["idle"] * len(on))
        yield on[first]


def slurm(under, *command):
    return subprocess.run([*under, *map(str, command)], capture_output=True, text=True, timeout=120).stdout


def _cancel_all(under):
    for job in slurm(under, "squeue", "-h", "-o", "%i").split():
        slurm(under, "scancel", job)
    wait_until(lambda: not slurm(under, "squeue", "-h").strip())
