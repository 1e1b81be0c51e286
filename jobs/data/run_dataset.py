"""The data of a run, for commands that look at it afterwards."""

from pathlib import Path

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.sources.changes import recorded_files
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.data.sources.listing import as_recorded
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.checkpoints.parent import Inheritance
from evenkeel.monitor.common.run_folder import RunFolder


def dataset_of_run(job: Job, folder: RunFolder, inherit_from: Path | None = None) -> Dataset:
    """Of its stored job, as its ranks had it: without files that have appeared since, or that were excluded."""
    if inherit_from is None and job.train.init_from:
        inherit_from = Inheritance(folder).features
    data = Dataset(as_recorded(job, recorded_files(folder)), inherit_from=inherit_from)
    Exclusions.load(folder).apply_to(data)
    return data
