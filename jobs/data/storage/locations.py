"""One way to look at a local path and at a URL."""

import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

from evenkeel.jobs.data.storage.remote import RemotePath
from evenkeel.jobs.spec.paths import is_url, normalize_url
from evenkeel.monitor.common.errors import InputError

Location = Path | RemotePath


class Entry(NamedTuple):
    """A file or a folder. A listing gives the size and the time only for objects, where they cost no request."""

    name: str
    is_folder: bool
    size: int | None = None
    modified: int | None = None
    """In whole seconds, since S3 gives no more when it is asked about one object."""


def to_location(text: str) -> Location:
    """Parse a path or a URL. Raise `InputError` for a URL that cannot be used."""
    try:
        text = normalize_url(text)
    except ValueError as error:
        raise InputError(f"The URL cannot be used: {error}.") from None
    return RemotePath.parse(text) if is_url(text) else Path(text)


def find_entry(location: Location) -> Entry | None:
    """Return what is at the location, or None if nothing is. A local failure raises `OSError`."""
    if isinstance(location, RemotePath):
        return _remote_entry(location.info())
    if not location.exists():
        return None
    mode = location.stat().st_mode
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise InputError(f"{location} is not a regular file. Save the stream to a file first.")
    return Entry(location.name, stat.S_ISDIR(mode))


def list_folder(folder: Location) -> list[Entry]:
    """Return the folder's files and folders, in no order. Links are followed. A local failure raises `OSError`."""
    if isinstance(folder, RemotePath):
        return [entry for entry in map(_remote_entry, folder.list_folder()) if entry and entry.name]
    with os.scandir(folder) as entries:
        return [Entry(own.name, own.is_dir()) for own in entries if own.is_dir() or own.is_file()]


def _remote_entry(info: Any) -> Entry | None:
    if info.is_file:
        return Entry(info.base_name, False, info.size, (info.mtime_ns or 0) // 10**9)
    return Entry(info.base_name, True) if info.type.name == "Directory" else None
