"""Processes that behave as on another host, or on a file system whose `flock` is missing or binds one host only."""

import errno
import fcntl
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from evenkeel.monitor.common import leases, processes

# Two and a half missed renewals can count as death, and a busy machine must not stall a process for that long.
RENEW_SECONDS, EXPIRY_SECONDS = 0.6, 2.5


def no_flock(descriptor, kind):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def local_flock(descriptor, kind):
    """No other host's lock is seen, so every request is granted."""


FLOCKS = {"working": fcntl.flock, "missing": no_flock, "local": local_flock}


def pretend(set_attribute, flock, host=None):
    set_attribute(fcntl, "flock", FLOCKS[flock])
    set_attribute(leases, "RENEW_SECONDS", RENEW_SECONDS)
    set_attribute(leases, "EXPIRY_SECONDS", EXPIRY_SECONDS)
    if host:
        set_attribute(processes.socket, "gethostname", lambda: host)


@contextmanager
def process_on(host, flock, code, *arguments):
    """Run code until it has printed a line. Then it waits, unless it is killed, for its input to be closed."""
    start = f"import sys\nfrom support.hosts import pretend\npretend(setattr, {flock!r}, {host!r})\n"
    command = [sys.executable, "-u", "-c", start + code, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            process.kill()
