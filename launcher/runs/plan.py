"""Plans a launch before any data is prepared: which files it reads, and which parent it starts from."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from evenkeel.jobs.data.files import DataFile, find_files
from evenkeel.jobs.data.files.legacy import expand_glob
from evenkeel.jobs.data.files.names import partition_column
from evenkeel.jobs.data.sources.changes import recorded_files
from evenkeel.jobs.data.sources.completeness import describe_listing, refuse_incomplete
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.data.sources.listing import (
    Listing,
    delta_versions,
    listing_of,
    paths_in,
    unrecorded,
    with_listed_files,
)
from evenkeel.jobs.data.storage.locations import Location, to_location
from evenkeel.jobs.data.storage.remote import RemotePath
from evenkeel.jobs.spec.data import FrozenListing
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.loading import as_run_began, read_identity
from evenkeel.jobs.spec.paths import expand_home
from evenkeel.launcher.runs.fingerprint import refuse_changes
from evenkeel.launcher.runs.warm_start import diff_parent, resolve_parent, with_feature_order_of
from evenkeel.monitor.checkpoints.parent import Parent
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.retries import exists
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.reader import read_state
from evenkeel.monitor.open_run import has_trained


@dataclass(frozen=True)
class RewindOptions:
    """The values of `--from-step` and `--exclude`."""

    from_step: int | None = None
    exclude: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Plan:
    job: Job
    """The job, with its globs replaced by lists of files, and its features in the order of its parent's."""
    inherits_from: Path | None = None
    """The folder whose `features` the data is fitted on top of."""
    parent: tuple[Parent, Path] | None = None
    """The parent of a new run, and the checkpoint to start from."""
    from_step: int | None = None
    unread: list[str] = field(default_factory=list)
    """The files that were excluded before the run began, and are never read."""
    unread_by_table: dict[str, int] = field(default_factory=dict)
    """How many of those files belong to each table."""
    to_mask: set[DataFile] = field(default_factory=set)
    """The files that `--exclude` matches in a run that has begun. They are read, and their rows are masked."""
    new_files: list[DataFile] = field(default_factory=list)
    """The files that have appeared since the run began."""
    delta_versions: dict[str, int] = field(default_factory=dict)
    """The version of each Delta table, at which the run reads it for as long as it lasts."""
    notices: list[str] = field(default_factory=list)
    """What a new run says of its files and of its parent."""


def plan_run(job: Job, folder: RunFolder | None, rewind: RewindOptions | None = None) -> Plan:
    """Plan a new run or a resume, and write nothing. Without a folder, the plan is for a new run."""
    is_resume = folder and exists(folder.identity) and has_trained(folder)
    if folder and is_resume:
        job = as_run_began(job, read_identity(folder))
    if job.train.init_from:
        job = with_feature_order_of(
            folder if folder and is_resume else RunFolder(Path(job.train.init_from)), job
        )
    rewind, listing = rewind or RewindOptions(), listing_of(job)
    matched = {path for pattern in rewind.exclude for path in _match_pattern(pattern, listing)}
    if folder and is_resume:
        return _plan_resume(job, folder, listing, rewind.from_step, matched)
    unread = Exclusions.load(folder).unread if folder and exists(folder.identity) else []
    if rewind.from_step:
        raise InputError(
            f"--from-step {rewind.from_step}: {folder and folder.path} holds no run that has taken a step. "
            "Pass the run's folder as --run-dir."
        )
    sources = [source for own in listing.values() for source in own]
    for source in sources:
        refuse_incomplete(source)
    excluded = matched | _as_files(unread)
    refuse_empty_tables({table: paths_in(listing, table) for table in listing}, excluded)
    parent = resolve_parent(job) if job.train.init_from else None
    notices = [notice for source in sources for notice in describe_listing(source)]
    if parent:
        notices += _warn_of_parent(parent[0])
    return Plan(
        job=with_listed_files(job, listing, lambda table, path: path in excluded),
        inherits_from=Path(parent[0].run) if parent else None,
        parent=parent,
        unread=sorted(map(str, excluded)),
        unread_by_table=_count_by_table(listing, excluded),
        delta_versions=delta_versions(listing),
        notices=list(dict.fromkeys(notices)),
    )


def refuse_empty_tables(files: dict[str, list[DataFile]], excluded: set[DataFile]) -> None:
    for table, paths in files.items():
        if excluded.issuperset(paths):
            what = "to train on" if table == "train" else f"in the {table}"
            raise InputError(f"--exclude leaves no file {what}.")


def _count_by_table(listing: Listing, files: set[DataFile]) -> dict[str, int]:
    return {table: len(files.intersection(paths_in(listing, table))) for table in listing}


def _warn_of_parent(parent: Parent) -> list[str]:
    warnings = read_state(RunFolder(Path(parent.run))).model_warnings(parent.step)
    return [f"Warning: in the parent, {parent.run}, {warning.message}" for warning in warnings]


def _plan_resume(
    job: Job, folder: RunFolder, listing: Listing, from_step: int | None, matched: set[DataFile]
) -> Plan:
    refuse_changes(folder, diff_parent(job, folder))
    unread, others = Exclusions.load(folder).unread, unrecorded(listing, recorded_files(folder))
    excluded, new_files = matched | _as_files(unread), []
    for table, sources in listing.items():
        for source in sources:
            new = [path for path in source.files if path in others[table] and path not in excluded]
            # A file that the job names explicitly stays in, so that the resume is refused.
            named = set(source.files) if len(new) == len(source.files) else _as_files(source.source.files)
            others[table] -= named.intersection(new)
            new_files += [path for path in new if path not in named]
    return Plan(
        job=with_listed_files(job, listing, lambda table, path: path in others[table]),
        inherits_from=folder.inherited.absolute() if job.train.init_from else None,
        from_step=from_step,
        unread=unread,
        unread_by_table=_count_by_table(listing, _as_files(unread)),
        to_mask=matched,
        new_files=new_files + _find_later_commits(listing),
        delta_versions=delta_versions(listing),
    )


def _find_later_commits(listing: Listing) -> list[DataFile]:
    """Return the files that Delta tables have gained since the versions that the run reads."""
    frozen = [own for sources in listing.values() for own in sources if own.delta_versions]
    found = []
    for own in frozen:
        known = set(own.files)
        # The run does not depend on the latest version, so it must go on even if that cannot be listed.
        with suppress(InputError):
            latest = find_files(own.source.with_frozen_listing(FrozenListing()))
            found += [file for file in latest if file.table == "delta" and file not in known]
    return found


def _as_files(paths: Iterable[str]) -> set[DataFile]:
    return {DataFile(to_location(path)) for path in paths}


def _match_pattern(pattern: str, listing: Listing) -> list[DataFile]:
    """Match a path, URL, folder or glob. Without a slash, it also matches the name of a file or a partition."""
    paths = [path for table in listing if not table.startswith("join") for path in paths_in(listing, table)]
    location = to_location(pattern)
    named: set[Location] = {location}
    if pattern and isinstance(location, Path):
        named = {found.resolve() for found in expand_glob(expand_home(str(location)).absolute())}

    def matches(file: DataFile) -> bool:
        places: list[Location] = [file.location, *file.location.parents]
        names = [place.name for n, place in enumerate(places) if not n or partition_column(place.name)]
        if os.sep not in pattern and any(name == pattern or fnmatchcase(name, pattern) for name in names):
            return True
        if isinstance(location, RemotePath) and any(fnmatchcase(str(own), str(location)) for own in places):
            return True
        return any(place.resolve() in named for place in places)

    if found := list(filter(matches, paths)):
        return found
    raise InputError(
        f"--exclude {pattern} matches no training or validation file. One of them is {paths[0]}."
    )
