"""The folder of an export, which appears whole or not at all."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from evenkeel.jobs.data.storage.locations import Location, find_entry, list_folder
from evenkeel.jobs.data.storage.remote import RemotePath, upload
from evenkeel.monitor.common.errors import InputError, writing_to
from evenkeel.monitor.common.storage import atomic_write, commit
from evenkeel.monitor.common.temporary import temporary_folder

DESCRIPTION, ITEMS, USERS, INDEX = "evenkeel.json", "items.parquet", "users.parquet", "items.faiss"
_GRAPH = "saved_model.pb"
_UPLOAD_ORDER = {DESCRIPTION: 0, _GRAPH: 2}
_EXPORT_FILES = {
    DESCRIPTION,
    ITEMS,
    USERS,
    INDEX,
    _GRAPH,
    "fingerprint.pb",
    "variables",
    "assets",
    ".DS_Store",
}


class Destination:
    """The constructor raises `InputError` if the export could not go there, so that no work is done in vain."""

    def __init__(self, to: Location, *, new_version: bool) -> None:
        """With `new_version`, the export becomes a folder in `to` whose name is the next higher number."""
        self.path = to
        """Once `writing` has ended, this is the export's own folder."""
        self._new_version = new_version
        if new_version:
            _next_version(to)
        else:
            _check_replaceable(to)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty local folder, which becomes the export unless the block raises."""
        to = self.path
        if isinstance(to, RemotePath):
            with temporary_folder("export") as scratch, writing_to(Path(scratch)):
                (folder := Path(scratch) / "export").mkdir()
                yield folder
                self.path = to = to / _next_version(to) if self._new_version else to
                _check_replaceable(to)
                _upload(folder, to)
        elif self._new_version:
            with writing_to(to):
                to.mkdir(parents=True, exist_ok=True)
                # TensorFlow Serving ignores this folder, because its name is not a number.
                with TemporaryDirectory(prefix=".export.", suffix=".partial", dir=to) as scratch:
                    (folder := Path(scratch) / "export").mkdir()
                    yield folder
                    self.path = _add_version(folder, to)
        else:
            with writing_to(to), atomic_write(to.resolve(), durable=True) as folder:
                folder.mkdir(parents=True)
                yield folder
                _check_replaceable(to)


def _add_version(folder: Path, base: Path) -> Path:
    """A rename onto a folder that has content fails, so of two exports at once each gets a number of its own."""
    commit(folder, synced := folder.with_name("synced"), durable=True)
    while True:
        try:
            return synced.rename(base / _next_version(base))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise


def _next_version(base: Location) -> str:
    advice = "With --new-version, name the folder that holds a model's versions."
    names = _list_names(base, advice)
    if names & {DESCRIPTION, _GRAPH}:
        raise InputError(f"{base} is a model itself. {advice}")
    return str(1 + max((int(name) for name in names if name.isascii() and name.isdigit()), default=0))


def _upload(folder: Path, to: RemotePath) -> None:
    """An object store has no atomic rename. Servers look for the graph, so delete it first and upload it last."""
    paths = sorted(filter(Path.is_file, folder.rglob("*")), key=lambda path: _UPLOAD_ORDER.get(path.name, 1))
    files = {to / path.relative_to(folder).as_posix(): path for path in paths}
    stale = [path for path in _remote_files(to) if path not in files]
    upload(files, [to / _GRAPH, *stale])


def _remote_files(folder: RemotePath) -> Iterator[RemotePath]:
    for entry in list_folder(folder):
        yield from _remote_files(folder / entry.name) if entry.is_folder else [folder / entry.name]


def _list_names(folder: Location, advice: str) -> set[str]:
    try:
        if not (entry := find_entry(folder)):
            return set()
        if not entry.is_folder:
            raise InputError(f"{folder} is a file. {advice}")
        return {own.name for own in list_folder(folder)}
    except OSError as error:
        raise InputError(f"{folder} cannot be used: {error.strerror}.") from None


def _check_replaceable(to: Location) -> None:
    advice = "Name a new folder, an empty one, or an earlier export."
    names = _list_names(to, advice)
    if isinstance(to, RemotePath):
        # An upload that was interrupted leaves files under hidden names.
        names = {name[1:].rsplit(".", 2)[0] if name.endswith(".partial") else name for name in names}
    if names and all(name.isdigit() for name in names):
        advice = "To add another version, pass --new-version."
    if names and DESCRIPTION not in names:
        raise InputError(f"{to} is not an export, and holds {min(names)}. {advice}")
    if others := names - _EXPORT_FILES:
        raise InputError(
            f"{to} holds {min(others)}, which is not part of an export and would be lost. {advice}"
        )
    if isinstance(to, Path) and Path.cwd().is_relative_to(to.resolve()):
        raise InputError(
            f"{to} is the working directory, and an export replaces its folder. Name a folder in it."
        )
