"""Stores a two-tower run's catalogue when it ends, and sees that a warm start has its parent's."""

from collections.abc import Callable
from pathlib import Path

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.retrieval.of_run import RunCatalogue, store_catalogue
from evenkeel.jobs.data.retrieval.stored import StoredCatalogue
from evenkeel.jobs.data.retrieval.towers import tower_features
from evenkeel.jobs.data.run_dataset import attach_to_run
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.spec.loading import load_stored_job
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.checkpoints.parent import ParentFiles
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.run_folder import RunFolder


def store_final_catalogue(job: Job, data: Dataset, folder: RunFolder, say: Callable[[str], None]) -> None:
    """A failure is only reported, since the model is sound and its catalogue can be made from the files later."""
    if not (isinstance(job.model, DssmSpec) and job.model.store_catalogue):
        return
    try:
        attach_to_run(data, job, folder)
        store_catalogue(folder, job.model, data)
    except (InputError, OSError) as error:
        say(
            f"The catalogue is not stored, so `recommend`, `export` and warm starts need the training files. {error}"
        )


def inherit_catalogue(job: Job, folder: RunFolder, parent: Path) -> list[str]:
    """Make the catalogue of a parent that has stored none from its files. Return notices on what is not inherited."""
    if not isinstance(job.model, DssmSpec):
        return []
    features, notices = ParentFiles(folder).features, list[str]()
    if not StoredCatalogue.find(features) and job.model.store_catalogue:
        run = RunFolder(parent)
        try:
            catalogue = RunCatalogue(
                run, load_stored_job(run.job), StoredFeatures(run.features), lambda text: None
            )
            catalogue.store_in(features)
            notices += [
                f"The parent's catalogue is made from its files. {own}" for own in catalogue.differences
            ]
        except InputError as error:
            return [
                f"The parent has stored no catalogue, so its items and seen items are not inherited. {error}"
            ]
    inherited = StoredCatalogue.find(features)
    for tower, key in inherited.keys.items() if inherited else ():
        if key != (own := tower_features(job.model, tower).key):
            notices.append(
                f"The parent told {tower}s apart by {', '.join(key)}, and this run does by {', '.join(own)}. "
                f"So its {tower}s and its seen items are not inherited."
            )
    return notices
