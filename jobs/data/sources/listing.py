"""Resolves a job's globs into lists of files, so that a run reads the same files for as long as it lasts."""

from collections.abc import Callable, Sequence
from pathlib import Path

from evenkeel.jobs.data.cache.parts import hash_file
from evenkeel.jobs.data.files import find_files
from evenkeel.jobs.data.sources.changes import FileRecord
from evenkeel.jobs.spec.data import Files
from evenkeel.jobs.spec.job import Job

# For each table, each of its sources with the files that it matches.
Listing = dict[str, list[tuple[Files, list[Path]]]]


def listing_of(job: Job) -> Listing:
    data = job.data
    sets = {f"set {name}": sources for name, sources in data.validation.sets.items()}
    joins = {f"join {n}": [join] for n, join in enumerate(data.join)}
    tables: dict[str, Sequence[Files]] = {"train": data.train, **sets, **joins}
    return {table: [(source, find_files(source)) for source in sources] for table, sources in tables.items()}


def paths_in(listing: Listing, table: str) -> list[Path]:
    return [path for _, paths in listing[table] for path in paths]


def unrecorded(listing: Listing, record: FileRecord) -> dict[str, set[Path]]:
    """Return each table's files that the run did not begin with.

    A table that has lost a recorded file gets none, so that the check for changes reports all of its differences.
    """
    found = {}
    for table in listing:
        paths, recorded = set(paths_in(listing, table)), record.get(table, [])
        others = paths - {Path(path) for path, _ in recorded}
        moved = [content for path, content in recorded if Path(path) not in paths]
        for path in sorted(others):
            if moved and (content := hash_file(path)) in moved:
                moved.remove(content)
                others.remove(path)
        found[table] = others if recorded and not moved else set()
    return found


def with_listed_files(job: Job, listing: Listing, is_left_out: Callable[[str, Path], bool]) -> Job:
    """Return the job with every file listed. A source with no file left is dropped; each table must keep one."""

    def sources(table: str) -> list[Files]:
        kept = (
            (source, [str(p) for p in paths if not is_left_out(table, p)]) for source, paths in listing[table]
        )
        return [source.model_copy(update={"files": files}) for source, files in kept if files]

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
