"""Keeps the garbage collector from spending seconds on the objects of TensorFlow's import, which all stay."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_may_freeze = False


def allow_gc_freeze() -> None:
    """Say that this process is Evenkeel's own. In a user's process, a freeze would keep the user's objects for good."""
    global _may_freeze
    _may_freeze = True


@contextmanager
def gc_paused_for_imports() -> Iterator[None]:
    """Pause the collector in this block. If a freeze is allowed, later collections skip all that exists at its end."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if _may_freeze:
            gc.freeze()
        if was_enabled:
            gc.enable()
