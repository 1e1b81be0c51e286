"""Finds other programs, runs them in the background, and waits for them."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest


def program(*names):
    """The first of these that is installed."""
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    return found or pytest.skip(f"{names[0]} is not installed")


def free_port():
    """Returns a port that Linux gives to nobody else for a minute. A server with SO_REUSEADDR can bind it."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        # The side that closes first stays in TIME_WAIT, which keeps the port from being chosen.
        server.accept()[0].close()
        return server.getsockname()[1]


def free_ports(count):
    return [free_port() for _ in range(count)]


@contextmanager
def running(command, **options):
    """In the background, with both streams in `.stdout`."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, f"exit {process.returncode}\n{output}"
    return output


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def while_alive(process, condition):
    """Waits for the condition, and fails with the process's output if that ends first."""
    wait_until(lambda: condition() or process.poll() is not None, seconds=300)
    assert condition(), process.communicate()[0]


def wait_until_ready(is_ready, log, *servers):
    """Fails with the log as soon as one of the servers has ended, as when another process took its port."""

    def is_alive_and_ready():
        assert all(server.poll() is None for server in servers), log.read_text()
        return is_ready()

    wait_until(is_alive_and_ready)
