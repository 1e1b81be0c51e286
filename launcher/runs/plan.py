"""Plans a launch before any data is prepared: which files it reads, and which parent it starts from."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from evenkeel.jobs.data.files import expand_glob
from evenkeel.jobs.data.sources.changes import recorded_files
from evenkeel.jobs.data.sources.completeness import refuse_incomplete
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.data.sources.listing import Listing, listing_of, paths_in, unrecorded, with_listed_files
from evenkeel.jobs.spec.data import expand_home
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.loading import legacy_source_options
from evenkeel.launcher.runs.fingerprint import refuse_changes
from evenkeel.launcher.runs.warm_start import diff_parent, resolve_parent
from evenkeel.monitor.checkpoints.parent import Parent
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.open_run import has_trained


@dataclass(frozen=True)
class RewindOptions:
    """The values of `--from-step` and `--exclude`."""

    from_step: int | None = None
    exclude: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Plan:
    job: Job
    """The job, with its globs replaced by lists of files."""
    inherits_from: Path | None = None
    """The folder whose `features` the data is fitted on top of."""
    parent: tuple[Parent, Path] | None = None
    """The parent of a new run, and the checkpoint to start from."""
    from_step: int | None = None
    unread: list[str] = field(default_factory=list)
    """The files that were excluded before the run began, and are never read."""
    to_mask: set[Path] = field(default_factory=set)
    """The files that `--exclude` matches in a run that has begun. They are read, and their rows are masked."""
    new_files: list[Path] = field(default_factory=list)
    """The files that have appeared since the run began."""


def plan_run(job: Job, folder: RunFolder | None, rewind: RewindOptions | None = None) -> Plan:
    """Plan a new run or a resume, and write nothing. Without a folder, the plan is for a new run."""
    is_resume = folder and folder.identity.exists() and has_trained(folder)
    if folder and is_resume:
        job = job.with_source_defaults(legacy_source_options(folder))
    rewind, listing = rewind or RewindOptions(), listing_of(job)
    matched = {path for pattern in rewind.exclude for path in _match_pattern(pattern, listing)}
    if folder and is_resume:
        return _plan_resume(job, folder, listing, rewind.from_step, matched)
    unread = Exclusions.load(folder).unread if folder and folder.identity.exists() else []
    if rewind.from_step:
        raise InputError(
            f"--from-step {rewind.from_step}: {folder and folder.path} holds no run that has taken a step. "
            "Pass the run's folder as --run-dir."
        )
    for sources in listing.values():
        for source, paths in sources:
            refuse_incomplete(source, paths)
    left_out = matched | set(map(Path, unread))
    refuse_empty_tables({table: paths_in(listing, table) for table in listing}, left_out)
    parent = resolve_parent(job) if job.train.init_from else None
    return Plan(
        job=with_listed_files(job, listing, lambda table, path: path in left_out),
        inherits_from=Path(parent[0].run) if parent else None,
        parent=parent,
        unread=sorted(map(str, left_out)),
    )


def refuse_empty_tables(files: dict[str, list[Path]], left_out: set[Path]) -> None:
    for table, paths in files.items():
        if left_out.issuperset(paths):
            what = "to train on" if table == "train" else f"in the {table}"
            raise InputError(f"--exclude leaves no file {what}.")


def _plan_resume(
    job: Job, folder: RunFolder, listing: Listing, from_step: int | None, matched: set[Path]
) -> Plan:
    refuse_changes(folder, diff_parent(job, folder))
    unread, others = Exclusions.load(folder).unread, unrecorded(listing, recorded_files(folder))
    excluded, new_files = matched | set(map(Path, unread)), []
    for table, sources in listing.items():
        for source, paths in sources:
            new = [path for path in paths if path in others[table] and path not in excluded]
            # A file that the job names explicitly stays in, so that the resume is refused.
            named = set(paths if len(new) == len(paths) else map(Path, source.files))
            others[table] -= named.intersection(new)
            new_files += [path for path in new if path not in named]
    return Plan(
        job=with_listed_files(job, listing, lambda table, path: path in others[table]),
        inherits_from=folder.inherited.absolute() if job.train.init_from else None,
        from_step=from_step,
        unread=unread,
        to_mask=matched,
        new_files=new_files,
    )


def _match_pattern(pattern: str, listing: Listing) -> list[Path]:
    """Match a path, folder or glob from the working directory. Without a slash, it also matches a file's name."""
    paths = [path for table in listing if not table.startswith("join") for path in paths_in(listing, table)]
    named = {found.resolve() for found in expand_glob(expand_home(pattern).absolute())} if pattern else set()

    def matches(path: Path) -> bool:
        is_by_name = os.sep not in pattern and (path.name == pattern or fnmatchcase(path.name, pattern))
        return is_by_name or any(place.resolve() in named for place in (path, *path.parents))

    if found := list(filter(matches, paths)):
        return found
    raise InputError(
        f"--exclude {pattern} matches no training or validation file. One of them is {paths[0]}."
    )
