"""One file of a source, with all that its table says about it."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Literal

from evenkeel.jobs.data.files.names import is_task_output
from evenkeel.jobs.data.storage.locations import Entry, Location, find_entry
from evenkeel.jobs.data.storage.remote import RemotePath
from evenkeel.jobs.spec.data import LISTING_KEYS, Files
from evenkeel.jobs.spec.where import Condition
from evenkeel.monitor.common.errors import InputError

Partition = Mapping[str, str | None]


@dataclass(frozen=True)
class DataFile:
    """Readers open it like a `Path`. Two of these are equal if their locations are."""

    location: Location
    entry: Entry | None = field(default=None, compare=False)
    """An object's size and time, as they were listed."""
    table: Literal["folder", "delta"] | None = field(default=None, compare=False)
    """The kind of table that the file is a part of. Such a file may lack columns that others have."""
    partition: Partition = field(default_factory=dict, compare=False)
    """The columns that have one value in the whole file, and are not stored in it."""
    is_by_folder: bool = field(default=False, compare=False)
    """Whether the source names a folder above the file, and neither the file itself nor a glob of files."""
    where: Condition | None = field(default=None, compare=False)
    """What the partition leaves of the source's `where`, to be decided for each row."""
    kept_rows: bytes | None = field(default=None, compare=False, repr=False)
    """From Delta Lake's deletion vector, a bit for each row that is set unless the row was deleted."""
    stored_names: Mapping[str, str] | None = field(default=None, compare=False, repr=False)
    """Delta Lake's column mapping, from the dotted names of the table to those in the file."""
    local_copy: Path | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return str(self.location)

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def suffix(self) -> str:
        return self.location.suffix

    @property
    def suffixes(self) -> list[str]:
        return PurePath(self.name).suffixes

    @property
    def size(self) -> int:
        if isinstance(self.location, Path):
            return self.location.stat().st_size
        return (self.entry and self.entry.size) or 0

    @property
    def may_be_empty(self) -> bool:
        return self.table == "folder" and is_task_output(self.name)

    def open(self, mode: Literal["rb"] = "rb") -> io.BufferedReader:
        return (self.local_copy or self.location).open("rb")

    def exists(self) -> bool:
        """An object counts as existing, since it was listed and another request could only repeat that."""
        return self.location.is_file() if isinstance(self.location, Path) else self.entry is not None

    @contextmanager
    def fetched(self, scratch: Path) -> Iterator["DataFile"]:
        """Yield the file for reading it whole, and raise `InputError` if it changes meanwhile.

        An object is downloaded under `scratch` for that time, so that it is fetched once however often it is read.
        """
        changed = InputError(f"{self} changed while it was read. Wait until it is written whole.")
        if isinstance(self.location, Path):
            before = _identify(self)
            yield self
            if _identify(self) != before:
                raise changed
            return
        with TemporaryDirectory(dir=scratch) as folder:
            self.location.download(copy := Path(folder) / "object")
            # Delta Lake never overwrites a file, and its log has other times than the store.
            is_replaced = self.table != "delta" and find_entry(self.location) != self.entry
            if is_replaced or copy.stat().st_size != self.size:
                raise changed
            yield replace(self, local_copy=copy)


def file_key(file: DataFile, options: Files) -> list[object]:
    """Return a cache key that changes whenever the file, or the way to read it, does. It makes no request."""
    return [*_identify(file), options.model_dump(include=Files.model_fields.keys() - LISTING_KEYS)]


def _identify(file: DataFile) -> list[object]:
    if isinstance(file.location, RemotePath):
        return [str(file), file.location.endpoint, file.entry]
    try:
        status = file.location.stat()
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    return [str(file.location.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
