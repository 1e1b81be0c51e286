"""What carries the collectives. A new engine is a module with an `Engine`, and a line in `_MODULES`."""

import json
from importlib import import_module, metadata
from typing import Protocol

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.distributed.communicator import Communicator

_MODULES = {"mpi": "mpi_engine", "horovod": "horovod"}


class Engine(Communicator, Protocol):
    calls: int
    """Collectives entered so far. Of ranks that stand still, the one with the fewest holds up the rest."""

    def close(self) -> None:
        """Collective."""


def check_engine(name: str) -> None:
    """Raises `InputError` if the engine cannot run here. Imports neither TensorFlow nor MPI."""
    if name == "horovod" and (problem := horovod_problem()):
        raise InputError(
            f"The horovod engine cannot run: {problem}.\n"
            "Build it with `evenkeel install-horovod`, or use `--engine mpi`, which needs no build."
        )


def start_engine(name: str) -> Engine:
    check_engine(name)
    engine: Engine = import_module(f"{__package__}.{_MODULES[name]}").start()
    return engine


def horovod_problem() -> str | None:
    """Horovod's build notes the TensorFlow that it was compiled for, and loads beside no other."""
    try:
        record = metadata.distribution("horovod").locate_file("horovod/metadata.json")
    except metadata.PackageNotFoundError:
        return "Horovod is not installed"
    try:
        built_for = json.loads(record.read_text())["tensorflow"]
    except (OSError, ValueError, KeyError):
        return "Horovod was built without TensorFlow"
    installed = _tensorflow_version()
    # Horovod spells a release candidate 2.22.0-rc0, and pip 2.22.0rc0.
    if installed and installed != built_for.replace("-", ""):
        return f"Horovod was built for TensorFlow {built_for}, and this is {installed}"
    return None


def _tensorflow_version() -> str | None:
    """None for a site's own package of another name. Horovod then checks for itself, once it is imported."""
    try:
        return metadata.version("tensorflow")
    except metadata.PackageNotFoundError:
        return None
