"""Resolves a job's globs into lists of files, so that a run reads the same files for as long as it lasts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from evenkeel.jobs.data.cache.parts import content_of, hash_file
from evenkeel.jobs.data.files import DataFile
from evenkeel.jobs.data.files.listing import SourceListing, list_source
from evenkeel.jobs.data.sources.changes import FileRecord
from evenkeel.jobs.spec.data import Files
from evenkeel.jobs.spec.job import Job

# For each table, each of its sources with the files that it matches.
Listing = dict[str, list[SourceListing]]


def listing_of(job: Job) -> Listing:
    data = job.data
    sets = {f"set {name}": sources for name, sources in data.validation.sets.items()}
    joins = {f"join {n}": [join] for n, join in enumerate(data.join)}
    tables: dict[str, Sequence[Files]] = {"train": data.train, **sets, **joins}
    listing: Listing = {table: [] for table in tables}
    for table, sources in tables.items():
        for source in sources:
            # Sources of one Delta table read one version of it, also if it changes between their listings.
            versions = delta_versions(listing) | dict(source.frozen.delta_versions)
            frozen = replace(source.frozen, delta_versions=versions)
            listing[table].append(list_source(source.with_frozen_listing(frozen)))
    return listing


def paths_in(listing: Listing, table: str) -> list[DataFile]:
    return [file for source in listing[table] for file in source.files]


def delta_versions(listing: Listing) -> dict[str, int]:
    """Return the version of each Delta table for which no source names one."""
    unpinned = [own for sources in listing.values() for own in sources if own.source.version is None]
    return {table: version for own in unpinned for table, version in own.delta_versions.items()}


def unrecorded(listing: Listing, record: FileRecord) -> dict[str, set[DataFile]]:
    """Return each table's files that the run did not begin with.

    A table that has lost a recorded file gets none, so that the check for changes reports all of its differences.
    """
    found = {}
    for table in listing:
        files, recorded = {str(file): file for file in paths_in(listing, table)}, record.get(table, [])
        new = files.keys() - {path for path, _ in recorded}
        others = {files[path] for path in new}
        moved = [content_of(fingerprint) for path, fingerprint in recorded if path not in files]
        for path in (file for name, file in files.items() if name in new):
            if moved and (content := hash_file(path)) in moved:
                moved.remove(content)
                others.remove(path)
        found[table] = others if recorded and not moved else set()
    return found


def with_listed_files(job: Job, listing: Listing, is_dropped: Callable[[str, DataFile], bool]) -> Job:
    """Return the job with every file listed. A source with no file left is dropped; each table must keep one."""

    def sources(table: str) -> list[Files]:
        kept = ((own.source, [f for f in own.files if not is_dropped(table, f)]) for own in listing[table])
        return [source.with_files(files) for source, files in kept if files]

    data = job.data
    sets = {name: sources(f"set {name}") for name in data.validation.sets}
    update = {
        "train": sources("train"),
        "join": [sources(f"join {n}")[0] for n in range(len(data.join))],
        "validation": data.validation.model_copy(update={"sets": sets}),
    }
    return job.model_copy(update={"data": data.model_copy(update=update)})


def as_recorded(job: Job, record: FileRecord) -> Job:
    """Return the job without the files that the run did not begin with."""
    listing = listing_of(job)
    others = unrecorded(listing, record)
    return with_listed_files(job, listing, lambda table, path: path in others[table])
