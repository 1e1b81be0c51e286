"""The engines that carry a job's collectives. A new one is a module with an `Engine`, and a line in `_ENGINES`."""

import json
from importlib import import_module, metadata
from typing import Protocol

from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.distributed.communicator import Communicator

# Imported by name, because the launcher imports this module and must not import MPI.
_ENGINES = {"mpi": "MpiEngine", "horovod": "HorovodEngine"}


class Engine(Communicator, Protocol):
    def close(self) -> None:
        """Shut the engine down. Collective."""


def check_engine(name: str) -> None:
    """Raises `InputError` if the engine cannot run here. Imports neither TensorFlow nor MPI."""
    if name == "horovod" and (problem := horovod_problem()):
        raise InputError(
            f"The horovod engine cannot run: {problem}.\n"
            "Build it with `evenkeel install-horovod`, or use `--engine mpi`, which needs no build."
        )


def start_engine(name: str) -> Engine:
    check_engine(name)
    engine: Engine = getattr(import_module(f"{__package__}.{name}"), _ENGINES[name])()
    return engine


def horovod_problem() -> str | None:
    """Return why Horovod cannot run, if it cannot.

    Its build records the TensorFlow that it was compiled for, and loads beside no other.
    """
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
    """Return None for a site's own package of another name. Horovod then checks for itself, once it is imported."""
    try:
        return metadata.version("tensorflow")
    except metadata.PackageNotFoundError:
        return None
