"""The versions that must be the same on every host."""

import platform
from contextlib import suppress
from importlib import metadata

_PACKAGES = ("evenkeel", "tensorflow", "keras", "numpy", "numba", "pyarrow", "mpi4py")
MISSING = "not installed"


def versions() -> dict[str, str]:
    """Return the installed versions, without importing any of the packages."""
    return {"Python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}


def _version(package: str) -> str:
    for distribution in (package, f"{package}-cpu"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return MISSING
