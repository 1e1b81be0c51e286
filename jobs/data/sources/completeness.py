"""Checks a source's `marker` and `min_files`, so that a missing hour is an error, and says what is not read."""

from functools import cache

from evenkeel.jobs.data.files.listing import SourceListing
from evenkeel.jobs.data.files.names import partition_column
from evenkeel.jobs.data.storage.locations import Location, find_entry
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted, list_rows


def refuse_incomplete(listing: SourceListing) -> None:
    """Raise `InputError` if a marker is missing, or if the files are too few."""
    source, files = listing.source, listing.files
    patterns = ", ".join(source.files)
    if source.marker and (unmarked := _unmarked_folders(listing, source.marker)):
        heading = f"{patterns} is not complete. There is no {source.marker} in:"
        raise InputError("\n".join([heading, *list_rows(unmarked), "Run it again once the data is written."]))
    if source.min_files:
        empty = [file for file in files if not file.size]
        if len(files) - len(empty) < source.min_files:
            found = counted(len(files) - len(empty), "file")
            lines = [f"{patterns} gives {found}, and min_files asks for {source.min_files:,}."]
            raise InputError("\n".join(lines + list_rows([f"{file} is empty" for file in empty])))


def describe_listing(listing: SourceListing) -> list[str]:
    """Return notices of what a user may not expect: a table's version, ignored files, and subfolders entered."""
    notices = [f"{table} is read at version {version}." for table, version in listing.delta_versions.items()]
    if ignored := sorted(set(map(str, listing.walk.ignored))):
        heading = "These are unfinished, or lie beside a table's own files, so they are not read:"
        notices.append("\n".join([heading, *list_rows(ignored)]))
    if len(subfolders := sorted(map(str, listing.walk.subfolders))) > 1:
        notices.append(
            "\n".join(["The files of all these folders are read as one table:", *list_rows(subfolders)])
        )
    return notices


def _unmarked_folders(listing: SourceListing, marker: str) -> list[str]:
    """Spark marks only the folder that it was told to write, so that marker stands for the partitions in it."""

    @cache
    def is_marked(folder: Location) -> bool:
        is_in_partition = partition_column(folder.name) is not None
        return (is_in_partition and is_marked(folder.parent)) or find_entry(folder / marker) is not None

    # A folder with no file yet is known from the walk alone.
    folders = {file.location.parent for file in listing.files} | set(listing.walk.leaves)
    return sorted(str(folder) for folder in folders if not is_marked(folder))
