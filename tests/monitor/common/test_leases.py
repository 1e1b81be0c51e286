"""The garbage collector may release a lease in any thread, and in the middle of any other work."""

import subprocess
import sys
import threading

import pytest

from evenkeel.monitor.common import leases
from evenkeel.monitor.common.leases import Lease

# The collection starts at each of the first allocations of a block that sets a context variable.
COLLECT_AT_EACH_ALLOCATION = """
import contextvars, gc, sys
from pathlib import Path
import numpy as np
from evenkeel.monitor.common.leases import Lease
from evenkeel.monitor.common.retries import brief_retries

contextvars.ContextVar("of another library").set(1)
for allocations in list(range(12)) * 10:
    gc.disable()
    gc.collect(0)
    cycle = [Lease(Path(sys.argv[1]), ".lease")]
    cycle.append(cycle)
    path = cycle[0].path
    del cycle
    block = {block}
    assert path.exists()
    gc.set_threshold(gc.get_count()[0] + allocations)
    gc.enable()
    with block:
        pass
    gc.collect()
    assert not path.exists()
"""


@pytest.mark.parametrize("block", ["brief_retries()", "np.errstate(all='ignore')"])
def test_a_lease_may_be_collected_while_a_context_variable_is_being_set(tmp_path, block):
    # With `-X dev`, Python overwrites what it frees, so that a later use of it crashes for certain.
    command = [sys.executable, "-X", "dev", "-c", COLLECT_AT_EACH_ALLOCATION.format(block=block), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


# Forty lines span more than one wait and one renewal.
@pytest.mark.parametrize("line", range(40))
def test_a_lease_may_be_collected_in_the_thread_that_renews_it(tmp_path, monkeypatch, line):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.001)
    held, losses, lines = [], [], []
    is_held, is_dropped = threading.Event(), threading.Event()

    def drop_at_the_line(frame, event, argument):
        if event == "line" and (lines or frame.f_code.co_filename == leases.__file__):
            is_held.wait()
            lines.append(threading.current_thread())
            if len(lines) == line + 1:
                held.clear()
                is_dropped.set()
        return drop_at_the_line

    earlier_trace = threading.gettrace()
    threading.settrace(drop_at_the_line)
    try:
        held.append(Lease(tmp_path, ".lease", on_lost=lambda: losses.append(line)))
        is_held.set()
        assert is_dropped.wait(20), "the thread is deadlocked"
    finally:
        # A thread looks for the trace function only after `start` has returned.
        threading.settrace(earlier_trace)
    lines[0].join(20)
    assert not lines[0].is_alive()
    assert (losses, list(tmp_path.iterdir())) == ([], [])


EXIT_DURING_THE_LAST_RENEWAL = """
import os, sys, threading
from pathlib import Path
from evenkeel.monitor.common import leases

def drop_and_stall(path):
    if held:
        held.clear()
        is_dropped.set()
        threading.Event().wait(0.5)

held, is_dropped = [], threading.Event()
leases.RENEW_SECONDS, os.utime = 0.001, drop_and_stall
held.append(leases.Lease(Path(sys.argv[1]), ".lease"))
is_dropped.wait()
"""


def test_a_lease_that_its_own_thread_has_collected_is_gone_after_the_exit(tmp_path):
    subprocess.run([sys.executable, "-c", EXIT_DURING_THE_LAST_RENEWAL, tmp_path], check=True, timeout=120)
    assert not list(tmp_path.iterdir())
