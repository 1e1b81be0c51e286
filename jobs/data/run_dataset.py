"""Reopens the dataset of an existing run."""

from pathlib import Path

from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.sources.changes import recorded_files
from evenkeel.jobs.data.sources.exclusions import Exclusions
from evenkeel.jobs.data.sources.listing import as_recorded
from evenkeel.jobs.spec.job import Job
from evenkeel.monitor.checkpoints.parent import ParentFiles
from evenkeel.monitor.common.run_folder import RunFolder


def dataset_of_run(job: Job, folder: RunFolder, inherit_from: Path | None = None) -> Dataset:
    """Return the dataset as the run's ranks had it, without files that have appeared since or were excluded."""
    if inherit_from == folder.features:
        job = _without_eviction(job)
    elif inherit_from is None and job.train.init_from:
        inherit_from = ParentFiles(folder).features
    data = Dataset(as_recorded(job, recorded_files(folder)), inherit_from=inherit_from)
    attach_to_run(data, job, folder)
    return data


def attach_to_run(data: Dataset, job: Job, folder: RunFolder) -> None:
    """Give the dataset the run's copy of its parent's features, and mask the files that the run has excluded."""
    data.parent_features = ParentFiles(folder).features if job.train.init_from else None
    Exclusions.load(folder).apply_to(data)


def _without_eviction(job: Job) -> Job:
    """Turn eviction off. It was applied to the run's features, and again it would drop ids that the model knows."""
    sections = {
        key: {
            name: feature.model_copy(update={"evict_after_runs": None}) for name, feature in features.items()
        }
        for key, features in job.model.feature_sections().items()
    }
    no_age_limit = {"max_age_runs": None} if job.model.age_limit() else {}
    return job.model_copy(update={"model": job.model.model_copy(update=sections | no_age_limit)})
