"""Stand-in launches, and hosts made of namespaces. Nothing outside their folder is changed."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

from evenkeel.jobs.job_file import load_job
from evenkeel.launcher.cluster.scheduler import Submission
from evenkeel.launcher.runs.open import choose_run_folder
from support.common import evenkeel, events_of, small_job, summary_of
from support.processes import finish, is_gone, program, running, wait_until

STAND_IN = Path(__file__).parent / "stand_in.py"
INTERFACE = "cluster0"
ROLLBACK = ("--set", "recovery.mode=rollback")


def need_root():
    if os.geteuid() != 0:
        pytest.skip("hosts made of namespaces, and Slurm, need root")


def submission(job_file, run=None, *overrides):
    job, flags = load_job(job_file, overrides), [word for text in overrides for word in ("--set", text)]
    return Submission(job, job_file, choose_run_folder(job, run), job.ranks, flags)


def stand_in_for(name, script, folder, monkeypatch):
    (folder / name).write_text(f"#!/bin/bash\ncd {folder}\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    return str(folder / name)


def stand_ins(run, *faults, under=(), env=None, **settings):
    command = [*under, sys.executable, STAND_IN, "supervise", run, json.dumps(settings), *faults]
    return running(command, env=os.environ | (env or {}))


def supervised(run, *faults, status=0, **settings):
    with stand_ins(run, *faults, **settings) as launcher:
        output = finish(launcher, status)
    for fault in faults:
        assert (run / f"fired-{fault}").exists(), f"{fault} never fired\n{output}"
    return output


def rank_process(run, rank):
    """The latest one, from its log."""
    return psutil.Process(int(re.findall(r"process (\d+)", (run / f"logs/rank-{rank}.log").read_text())[-1]))


def processes_of(run):
    """The launcher, mpirun and the ranks all have the run folder on their command line."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if str(run) in process.cmdline() and not is_gone(process):
                found.append(process)
    return found


class Hosts:
    """Each has its own name, network and mounts. The only network is a bridge on the first, so nothing leaves."""

    def __init__(self, folder, names, stack):
        self.folder, self.names, self._stack, self._init_processes = folder, names, stack, {}
        addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
        lines = ["127.0.0.1 localhost", *(f"{ip} {name}.pods.test {name}" for name, ip in addresses.items())]
        (folder / "hosts").write_text("\n".join(lines) + "\n")
        for name in names:
            self._boot(name)
            if name == names[0]:
                self.run(name, f"ip link add {INTERFACE} address 02:00:00:00:00:01 type bridge")
            else:
                peer = f"peer name {INTERFACE} netns {self._init_processes[name].pid}"
                self.run(names[0], f"ip link add to-{name} type veth {peer}")
                self.run(names[0], f"ip link set to-{name} master {INTERFACE} up")
            self.run(name, f"ip addr add {addresses[name]}/24 dev {INTERFACE}; ip link set {INTERFACE} up")
        self.agent = self._write_agent()

    def on(self, name):
        """What to put before a command."""
        return [
            program("nsenter"),
            "-t",
            str(self._init_processes[name].pid),
            "-n",
            "-u",
            "-m",
            f"--wd={self.folder}",
        ]

    def run(self, name, script):
        subprocess.run([*self.on(name), "sh", "-ec", f"PATH=$PATH:/usr/sbin:/sbin; {script}"], check=True)

    def hide(self, name, folder):
        """The host gets an empty folder of its own in that place."""
        self.run(name, f"mkdir -p '{folder}'; mount -t tmpfs none '{folder}'")

    def cut_off(self, name):
        (self.folder / f"{name}.pid").unlink()
        self.run(self.names[0], f"ip link set to-{name} down")

    def serve_ssh(self, name):
        """Starts a real sshd there, and returns the command that logs in to it."""
        key, config = self.folder / "key", self.folder / "ssh_config"
        if not key.exists():
            subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
            (self.folder / "known").write_text(f"* {key.with_suffix('.pub').read_text()}")
            config.write_text(f"IdentityFile {key}\nUserKnownHostsFile {self.folder}/known\nBatchMode yes\n")
        self.run(name, "mount -t tmpfs none /run; mkdir -m 755 /run/sshd")
        settings = [f"AuthorizedKeysFile={key}.pub", "StrictModes=no", f"PidFile={self.folder}/{name}.sshd"]
        # A home of its own, so that the start-up files of this machine's root stay out of it.
        settings += [f"SetEnv=HOME={self.folder}"]
        sshd = [
            program("sshd"),
            "-D",
            "-f",
            "/dev/null",
            "-h",
            key,
            *(f"-o{setting}" for setting in settings),
        ]
        self._stack.enter_context(running([*self.on(name), *sshd], stdout=subprocess.DEVNULL))
        wait_until((self.folder / f"{name}.sshd").exists)
        return f"{program('ssh')} -F {config}"

    def _boot(self, name):
        script = (
            f"hostname {name}; {program('ip')} link set lo up; mount --bind {self.folder}/hosts /etc/hosts; "
            "mount -t tmpfs none /dev/shm; echo up; exec sleep 3600"
        )
        init_process = self._stack.enter_context(
            running([program("unshare"), "-n", "-u", "-m", "sh", "-ec", script])
        )
        if (output := init_process.stdout.readline()) != "up\n":
            pytest.skip(f"no namespaces here: {output}")
        self._init_processes[name] = init_process
        self._stack.callback(_power_off, init_process)
        (self.folder / f"{name}.pid").write_text(str(init_process.pid))

    def _write_agent(self):
        """Like ssh, it passes on no variable, and fails if the host is cut off."""
        agent = self.folder / "agent"
        agent.write_text(
            f'#!/bin/sh\nhost=$1; shift\npid=$(cat "{self.folder}/$host.pid" 2>/dev/null) || '
            '{ echo "agent: no route to $host" >&2; exit 255; }\n'
            f'exec {program("nsenter")} -t "$pid" -n -u -m env -i PATH=/usr/bin:/bin HOME={self.folder} sh -c "$*"\n'
        )
        agent.chmod(0o755)
        return str(agent)


def _power_off(init_process):
    """Ends what was started on that host, such as the ranks that were cut off there."""
    network = Path(f"/proc/{init_process.pid}/ns/net").readlink()
    assert network != Path("/proc/self/ns/net").readlink()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if Path(f"/proc/{process.pid}/ns/net").readlink() == network:
                process.kill()


@contextmanager
def hosts_named(folder, *names):
    need_root()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        yield Hosts(folder, names, stack)


@cache
def undisturbed(base):
    """The summary of the small job on two ranks, run once for all tests."""
    job = small_job(base / "undisturbed")
    evenkeel("run", job, "-n", 2, "--run-dir", job.parent / "run", *ROLLBACK)
    return summary_of(job.parent / "run")


def has_fired(run, injection):
    with suppress(FileNotFoundError):
        return injection in (run / "injected.json").read_text()
    return False


def blamed(run):
    return [(found.cause, found.rank, found.action) for found in events_of(run, "incident")]
