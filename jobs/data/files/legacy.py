"""Matches local files as releases up to 0.2.0 did, so that their runs resume with the same rows in the same order."""

import glob
from pathlib import Path


def match_files(pattern: Path) -> list[Path]:
    if pattern.is_dir():
        return sorted(path for path in pattern.iterdir() if path.is_file() and path.name[0] not in "._")
    if pattern.exists():
        return [pattern]
    return [path for path in expand_glob(pattern) if path.is_file() and path.name != "_SUCCESS"]


def expand_glob(pattern: Path) -> list[Path]:
    """Return the files and folders that a path or a glob matches."""
    if pattern.exists():
        return [pattern]
    # The part that exists is taken as it is, since a folder's name may hold brackets.
    root = next(parent for parent in pattern.parents if parent.exists())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return sorted(root / name for name in names)
