"""Lists a source: the files of each of its paths, folders, globs and tables, in reading order."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from evenkeel.jobs.data.files import legacy, names
from evenkeel.jobs.data.files.data_file import DataFile
from evenkeel.jobs.data.files.delta import DELTA_LOG, read_snapshot
from evenkeel.jobs.data.files.stream_log import STREAM_LOG, committed_names
from evenkeel.jobs.data.files.walk import Folder, Walk, is_glob
from evenkeel.jobs.data.storage.locations import Location, find_entry, list_folder, to_location
from evenkeel.jobs.spec.data import Files
from evenkeel.jobs.spec.where import parse_where, with_date_format
from evenkeel.monitor.common.errors import InputError

_HUDI_LOG = ".hoodie"
_LOGS = (DELTA_LOG, STREAM_LOG, _HUDI_LOG)


@dataclass
class SourceListing:
    source: Files
    files: list[DataFile] = field(default_factory=list)
    delta_versions: dict[str, int] = field(default_factory=dict)
    """The version that was read of each Delta table."""
    walk: Walk = field(default_factory=Walk)


def find_files(source: Files) -> list[DataFile]:
    """Return the source's files in reading order. A file that two patterns match is listed once."""
    return list(source.listed) if source.listed else list_source(source).files


def list_source(source: Files) -> SourceListing:
    """List the source afresh. Raise `InputError` if one of its patterns matches nothing, or if no file is left."""
    listing = SourceListing(source)
    for pattern in source.files:
        ruled_out, ignored = listing.walk.ruled_out, len(listing.walk.ignored)
        try:
            files = _Lister(listing).match(to_location(pattern))
            for file in files:
                _check_readable(file)
        except OSError as error:
            raise InputError(f"{error.filename or pattern} cannot be read: {error.strerror}.") from None
        if not files and listing.walk.ruled_out == ruled_out:
            raise InputError(_describe_no_match(pattern, listing.walk.ignored[ignored:]))
        listing.files += (file for file in files if file.name != source.marker)
    patterns = ", ".join(source.files)
    if source.version is not None and not listing.delta_versions:
        raise InputError(f"{patterns} is not a Delta table, so it has no `version`.")
    if not listing.files and listing.walk.ruled_out:
        raise InputError(f"No partition of {patterns} passes `where`: {source.where}")
    if not listing.files:
        raise InputError(f"{patterns} matches no file but the marker.")
    listing.files = list(dict.fromkeys(listing.files))
    return listing


class _Lister:
    """Matches one pattern of a source."""

    def __init__(self, listing: SourceListing) -> None:
        self._listing, self._source, self._walk = listing, listing.source, listing.walk
        where = self._source.where
        self._where = with_date_format(parse_where(where), self._source.date_format) if where else None

    def match(self, pattern: Location) -> list[DataFile]:
        if self._source.frozen.is_legacy and isinstance(pattern, Path):
            return list(map(DataFile, legacy.match_files(pattern)))
        entry = find_entry(pattern)
        if entry and not entry.is_folder:
            folder = self._begin(pattern.parent)
            return [folder.file(entry)] if folder else []
        if entry and find_entry(pattern / DELTA_LOG):
            files = self._live_files(pattern)
        elif entry or is_glob(str(pattern)):
            files = self._walk_files(pattern, is_folder=bool(entry))
        else:
            return []
        # Spark writes a file of no bytes for a task without rows, which is not valid in every format.
        files = [file for file in files if not file.may_be_empty or file.size] or files
        return sorted(files, key=_reading_order)

    def _walk_files(self, pattern: Location, *, is_folder: bool) -> list[DataFile]:
        # The part of a glob that exists is taken as it is, since a folder's name may hold brackets.
        parents: Sequence[Location] = pattern.parents
        root = pattern if is_folder else next(filter(_may_begin_glob, parents), pattern.parent)
        if not (entry := find_entry(root)) or not entry.is_folder or not (folder := self._begin(root)):
            return []
        if is_folder:
            _refuse_iceberg(root)
            files = self._walk.read_folders([folder])
        else:
            files = self._walk.read_glob(folder, pattern.parts[len(root.parts) :])
        for table, log in self._find_logs(root):
            inside = [file for file in files if table in file.location.parents]
            if inside:
                files = list(set(files) - set(inside)) + self._committed(table, log, inside)
        return files

    def _begin(self, location: Location) -> Folder | None:
        folder = Folder.named(location, self._where)
        self._walk.ruled_out += folder is None
        return folder

    def _find_logs(self, root: Location) -> list[tuple[Location, str]]:
        """Return the tables with a log that the walk has passed, or whose partition it began in."""
        found = [(folder, log) for folder, own in self._walk.logs.items() for log in _LOGS if log in own]
        if depth := len(names.partition_of(root)):
            table = root.parents[depth - 1]
            # The credentials may allow no more than the partition.
            with suppress(InputError):
                found += [(table, log) for log in _LOGS if find_entry(table / log)]
        return found

    def _committed(self, table: Location, log: str, files: list[DataFile]) -> list[DataFile]:
        """Keep those of some files that the table's log counts as its data."""
        if log == _HUDI_LOG:
            raise _unreadable_table(table, "a Hudi")
        if log == STREAM_LOG:
            committed = committed_names(table)
            self._walk.ignored += [file.location for file in files if file.name not in committed]
            return [replace(file, table="folder") for file in files if file.name in committed]
        live = {file: file for file in self._live_files(table)}
        return [replace(live[file], is_by_folder=file.is_by_folder) for file in files if file in live]

    def _live_files(self, table: Location) -> list[DataFile]:
        versions, version = self._listing.delta_versions, self._source.version
        if version is None:
            version = versions.get(str(table), self._source.frozen.delta_versions.get(str(table)))
        snapshot = read_snapshot(table, version, self._where)
        versions[str(table)] = snapshot.version
        self._walk.ruled_out += snapshot.ruled_out
        return snapshot.files


def _reading_order(file: DataFile) -> list[object]:
    """A Delta table's folders may have random names, and its partitions then give the order."""
    if file.partition and file.table == "delta" and not names.partition_column(file.location.parent.name):
        return names.natural_key([*(value or "" for value in file.partition.values()), file.name])
    return names.natural_key(file.location.parts)


def _may_begin_glob(folder: Location) -> bool:
    return not is_glob(str(folder)) or find_entry(folder) is not None


def _check_readable(file: DataFile) -> None:
    if isinstance(file.location, Path):
        if file.table == "delta" and not file.exists():
            raise InputError(f"{file} is in its Delta table's log, but is gone. Has VACUUM removed it?")
        file.open().close()


def _refuse_iceberg(folder: Location) -> None:
    entry = find_entry(folder / "metadata")
    if (
        entry
        and entry.is_folder
        and any(".metadata.json" in own.name for own in list_folder(folder / "metadata"))
    ):
        raise _unreadable_table(folder, "an Iceberg")


def _unreadable_table(table: Location, kind: str) -> InputError:
    return InputError(
        f"{table} is {kind} table, which cannot be read: its files also hold replaced and deleted rows. "
        "Write it as Parquet or as a Delta table."
    )


def _describe_no_match(pattern: str, ignored: list[Location]) -> str:
    if ignored:
        return f"{pattern} matches no file but unfinished ones, such as {ignored[0]}."
    exists = is_glob(pattern) or find_entry(to_location(pattern))
    return f"{pattern} {'matches no file' if exists else 'does not exist'}."
