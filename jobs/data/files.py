"""Finds the files that a source's paths and globs match."""

import glob
from pathlib import Path

from evenkeel.jobs.spec.data import LISTING_KEYS, Files
from evenkeel.monitor.common.errors import InputError


def find_files(options: Files) -> list[Path]:
    """Return the source's files in reading order. A file that two patterns match is listed once."""
    found: list[Path] = []
    for pattern in options.files:
        try:
            paths = _match_files(Path(pattern))
            for path in paths:
                if not path.is_file():
                    raise InputError(f"{path} is not a regular file. Save the stream to a file first.")
                path.open("rb").close()
        except OSError as error:
            raise InputError(f"{error.filename or pattern} cannot be read: {error.strerror}.") from None
        if not paths:
            is_glob = glob.escape(pattern) != pattern or Path(pattern).is_dir()
            raise InputError(f"{pattern} {'matches no file' if is_glob else 'does not exist'}.")
        found += (path for path in paths if path.name != options.marker)
    if not found:
        raise InputError(f"{', '.join(options.files)} matches no file but the marker.")
    return list(dict.fromkeys(found))


def file_key(path: Path, options: Files) -> list[object]:
    """Return a cache key that changes whenever the file, or the way to read it, does."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    reading = options.model_dump(include=Files.model_fields.keys() - LISTING_KEYS)
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, reading]


def _match_files(pattern: Path) -> list[Path]:
    if pattern.is_dir():
        # As Spark and Hadoop write a table: marker files such as _SUCCESS lie beside the shards.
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
